"""Converts pytrees to JSON and NumPy arrays, which can be read without their classes or pickle."""

import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from rlkit.errors import DivergedError, RunFolderError
from rlkit.runs.checkpoint_migrations import migrate_leaves

_MAX_LISTED_MISMATCHES = 4


def encode_tree(tree: PyTree) -> tuple[dict[str, Any], dict[int, np.ndarray]]:
    """Split `tree` into a JSON-serialisable description and its arrays.

    Returns:
        The description, and the non-empty arrays by leaf index. In the description, ``"tree"`` is
        the structure with an index for each leaf, and ``"leaves"`` has an entry for each index.

    Raises:
        TypeError: A leaf is not a numeric array, a number or a string.
    """
    leaves, structure = jax.tree.flatten(_convert_to_builtins(tree))
    entries = []
    arrays = {}
    for leaf_index, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array | np.ndarray | np.generic):
            entry, array = _encode_array(leaf)
            if array.size:
                arrays[leaf_index] = array
        elif isinstance(leaf, int | float | str):
            entry = {"value": leaf}
        else:
            raise TypeError(f"only arrays, numbers and strings can be saved, not {type(leaf)}")
        entries.append(entry)
    index_tree = jax.tree.unflatten(structure, range(len(leaves)))
    return {"tree": index_tree, "leaves": entries}, arrays


def decode_tree(description: dict[str, Any], read_array: Callable[[int], np.ndarray]) -> PyTree:
    """Invert `encode_tree`, with a list for each sequence and a dict for every other node.

    Args:
        description: The description that `encode_tree` returned.
        read_array: Returns the array with a given leaf index.
    """

    def decode_leaf(leaf_index: int) -> Any:
        entry = description["leaves"][leaf_index]
        if "value" in entry:
            return entry["value"]
        array = _read_verified_array(entry, leaf_index, read_array)
        if "key_impl" in entry:
            return jax.random.wrap_key_data(jnp.array(array), impl=entry["key_impl"])
        return jnp.array(array) if entry["on_device"] else array

    return jax.tree.map(decode_leaf, description["tree"])


def verify_arrays(description: dict[str, Any], read_array: Callable[[int], np.ndarray]) -> None:
    """Check each array's shape and checksum, one at a time and without a copy to the device."""
    for leaf_index, entry in enumerate(description["leaves"]):
        if "value" not in entry:
            _read_verified_array(entry, leaf_index, read_array)


def restore_structure(saved: PyTree, template: PyTree, source: str) -> PyTree:
    """Return the leaves of `saved` in the containers of `template`.

    Args:
        saved: A tree of dicts and lists, as `decode_tree` returns.
        template: A tree with the expected containers, shapes and dtypes.
        source: A description of `saved`, for the error message.

    Raises:
        RunFolderError: The paths, shapes or dtypes of the leaves differ.
    """
    template_leaves = _flatten_by_path(template)
    saved_leaves = migrate_leaves(_flatten_by_path(saved), template_leaves)
    mismatches = _find_mismatches(saved_leaves, template_leaves)
    if mismatches:
        listed = mismatches[:_MAX_LISTED_MISMATCHES]
        if len(listed) < len(mismatches):
            listed.append(f"and {len(mismatches) - len(listed)} more")
        raise RunFolderError(f"{source} does not match the expected structure: {'; '.join(listed)}")
    ordered_leaves = [saved_leaves[path] for path in template_leaves]
    return jax.tree.unflatten(jax.tree.structure(template), ordered_leaves)


def check_finite(tree: PyTree, step: int) -> None:
    """Raise `DivergedError` if a floating-point array in `tree` contains NaN or an infinity."""
    for path, leaf in _flatten_by_path(tree).items():
        is_inexact = hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)
        if is_inexact and not np.isfinite(np.asarray(leaf)).all():
            raise DivergedError(f"{path} is not finite at step {step:,}")


def _encode_array(leaf: jax.Array | np.ndarray | np.generic) -> tuple[dict[str, Any], np.ndarray]:
    entry: dict[str, Any] = {"on_device": isinstance(leaf, jax.Array)}
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        entry["key_impl"] = str(jax.random.key_impl(leaf))
        leaf = jax.random.key_data(leaf)
    array = np.asarray(leaf)
    if array.dtype.hasobject:
        raise TypeError("an array of Python objects cannot be saved")
    entry |= {"shape": array.shape, "dtype": array.dtype.name, "crc": _compute_checksum(array)}
    return entry, array


def _read_verified_array(
    entry: dict[str, Any], leaf_index: int, read_array: Callable[[int], np.ndarray]
) -> np.ndarray:
    if 0 in entry["shape"]:
        return np.empty(entry["shape"], entry["dtype"])
    array = read_array(leaf_index)
    if list(array.shape) != entry["shape"] or _compute_checksum(array) != entry["crc"]:
        raise ValueError("an array does not match its checksum")
    return array


def _compute_checksum(array: np.ndarray) -> int:
    array_bytes = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return zlib.crc32(array_bytes.data)


def _find_mismatches(saved_leaves: dict[str, Any], template_leaves: dict[str, Any]) -> list[str]:
    """Return a sentence for each leaf that is missing, unused, or of another shape or dtype."""
    mismatches = [f"{path} was not saved" for path in template_leaves if path not in saved_leaves]
    mismatches += [
        f"{path} was saved but is not used" for path in saved_leaves if path not in template_leaves
    ]
    for path, expected in template_leaves.items():
        if path in saved_leaves and not _has_same_type(saved_leaves[path], expected):
            saved_type = _format_type(saved_leaves[path])
            mismatches.append(
                f"{path} was saved as {saved_type} but is now {_format_type(expected)}"
            )
    return mismatches


def _has_same_type(saved: Any, expected: Any) -> bool:
    # A Python number in an initial state matches any dtype: the first jitted update converts it.
    if hasattr(saved, "dtype") and hasattr(expected, "dtype") and saved.dtype != expected.dtype:
        return False
    return np.shape(saved) == np.shape(expected)


def _format_type(leaf: Any) -> str:
    """Return a string such as ``float32[8, 4]``."""
    dtype = getattr(leaf, "dtype", type(leaf).__name__)
    return f"{dtype}{list(np.shape(leaf))}"


def _convert_to_builtins(node: PyTree) -> PyTree:
    """Replace each plain list or tuple with a list, and every other pytree node with a dict."""
    if node is None or jax.tree_util.all_leaves([node]):
        return node
    children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    if type(node) in (list, tuple):
        return [_convert_to_builtins(child) for _, child in children]
    return {_format_path(path): _convert_to_builtins(child) for path, child in children}


def _flatten_by_path(tree: PyTree) -> dict[str, Any]:
    return {_format_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _format_path(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
