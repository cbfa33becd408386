"""Allocating a buffer, with a `ConfigError` instead of a crash if memory is insufficient."""

import contextlib
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import psutil
from jaxtyping import PyTree

from rlkit.errors import ConfigError
from rlkit.replay.state import Replay


def allocate_zeros(shapes: PyTree) -> PyTree:
    """Allocate zeros on the device, and wait, so that an out-of-memory error is raised here."""
    make_zeros = jax.jit(lambda: jax.tree.map(jnp.zeros_like, shapes))
    return jax.block_until_ready(make_zeros())


@contextlib.contextmanager
def check_allocation(layout: Replay, max_bytes: float | None, *, on_host: bool) -> Iterator[None]:
    """Raise `ConfigError` if the buffer exceeds `max_bytes`, or the block fails to allocate it."""
    advice = "decrease the capacity"
    if max_bytes is None and not on_host:
        max_bytes = _get_free_device_bytes()
        if max_bytes is not None:
            advice += ", or keep the frames in host memory"
    if max_bytes is None:
        max_bytes = psutil.virtual_memory().available

    size_bytes = sum(
        math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(layout)
    )
    capacity = layout.ledger.rows.start.size
    requirement = f"a replay capacity of {capacity:,} needs {size_bytes / 1e9:,.2f} GB"
    if size_bytes > max_bytes:
        raise ConfigError(f"{requirement}, and {max_bytes / 1e9:,.2f} GB is available: {advice}")
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
        raise ConfigError(f"{requirement}, which cannot be allocated: {advice}") from error


def _get_free_device_bytes() -> float | None:
    """Return the default device's free memory, or None if it reports no limit, as a CPU does."""
    with jax.ensure_compile_time_eval():
        (device,) = jax.device_put(0).devices()
    stats = device.memory_stats() or {}
    if "bytes_limit" not in stats:
        return None
    return stats["bytes_limit"] - stats["bytes_in_use"]
