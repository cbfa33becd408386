"""Data parallelism: the learner's state is replicated on every device, and batches are sharded.

With several hosts, every host must make the same calls in the same order.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from rlkit._host_messages import decode_message, encode_message
from rlkit._sharding import DATA_AXIS

__all__ = ["gather", "local", "make_mesh", "replicate", "shard", "share_out", "vmap_across_devices"]

_MAPPED_AXIS = "mapped"


def make_mesh(devices: Sequence[Any] | None = None) -> Mesh:
    """Build the one-dimensional device mesh that `Collector`, `Run` and this module take.

    Args:
        devices: The devices to use. Defaults to all devices of every host.

    Returns:
        A mesh whose devices are ordered by host.

    Examples:
        >>> import jax
        >>> from rlkit import parallel
        >>> parallel.make_mesh().size == jax.device_count()
        True
    """
    devices = sorted(devices or jax.devices(), key=lambda device: device.process_index)
    return Mesh(np.array(devices), (DATA_AXIS,))


def replicate[T](tree: T, mesh: Mesh | None) -> T:
    """Copy a pytree to every device of a mesh, as `Run.restore` does.

    Args:
        tree: A pytree of arrays, with the same values on every host.
        mesh: The mesh, or None for one device. With None, arrays on a GPU are committed to it.
            An update's outputs are committed, so its second call would otherwise recompile.

    Returns:
        The pytree, with replicated arrays of the same shapes.

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit import parallel
        >>> params = parallel.replicate({"w": jnp.ones(3)}, parallel.make_mesh())
        >>> params["w"].is_fully_replicated
        True
    """
    if mesh is None and jax.default_backend() == "gpu":
        return jax.tree.map(_commit_to_device, tree)
    return _put_on_mesh(tree, mesh, PartitionSpec())


def shard[T](tree: T, mesh: Mesh | None, axis: int = 0) -> T:
    """Split one axis of each array across the devices of a mesh.

    A collector shards its rollouts in this way, along the environment axis. `masked_mean_grad`,
    `train_epochs` and `Es.evaluate` distribute their work when their input is sharded.

    Args:
        tree: A pytree of arrays. With several hosts, each host passes its part of the axis.
        mesh: The mesh. With None, `tree` is returned unchanged.
        axis: The axis to split. Its size must be a multiple of this host's device count.

    Returns:
        The pytree of global arrays, in which `axis` concatenates the hosts' parts.

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit import parallel
        >>> mesh = parallel.make_mesh()
        >>> rewards = parallel.shard(jnp.ones((5, 2 * mesh.size)), mesh, axis=1)
        >>> rewards.addressable_shards[0].data.shape
        (5, 2)
    """
    unsharded_axes = [None] * axis
    return _put_on_mesh(tree, mesh, PartitionSpec(*unsharded_axes, DATA_AXIS))


def local[T](tree: T) -> T:
    """Convert the arrays on a mesh to single-device arrays on this host's first device.

    Args:
        tree: A pytree. A replicated array is converted without a copy, and a sharded one is
            copied. Leaves that are not on a mesh are unchanged.

    Returns:
        The pytree, with the same values.

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit import parallel
        >>> replicated = parallel.replicate(jnp.ones(3), parallel.make_mesh())
        >>> len(parallel.local(replicated).devices())
        1
    """
    return jax.tree.map(_move_to_first_device, tree)


def vmap_across_devices(
    function: Callable[..., PyTree], size: int, devices: Sequence[Any]
) -> Callable[..., PyTree]:
    """Vectorise independent computations, such as seeds, and divide them among devices.

    Args:
        function: A pure function of pytrees.
        size: The size of the mapped axis, which is the first of every argument and result.
        devices: The devices to use. Some are left idle if their number does not divide `size`.

    Returns:
        A compiled function with the results of ``jax.vmap(function)``. They are sharded, and
        `local` gathers them.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from rlkit import parallel
        >>> sum_rows = parallel.vmap_across_devices(jnp.sum, 6, jax.local_devices())
        >>> sum_rows(jnp.ones((6, 2))).tolist()
        [2.0, 2.0, 2.0, 2.0, 2.0, 2.0]
    """
    device_count = max(count for count in range(1, len(devices) + 1) if size % count == 0)
    mesh = Mesh(np.array(devices[:device_count]), (_MAPPED_AXIS,))
    spec = PartitionSpec(_MAPPED_AXIS)

    def call_on_only_row(*arguments: PyTree) -> PyTree:
        """Equal to `jax.vmap` over an axis of size 1, which XLA does not optimise as well."""
        results = function(*jax.tree.map(lambda leaf: leaf[0], arguments))
        return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, 0), results)

    mapped_function = call_on_only_row if size == device_count else jax.vmap(function)
    sharded_function = jax.shard_map(
        mapped_function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False
    )
    sharding = NamedSharding(mesh, spec)
    return jax.jit(sharded_function, in_shardings=sharding, out_shardings=sharding)


def gather[T](value: T) -> list[T]:
    """Exchange a small value between all hosts (an all-gather).

    Args:
        value: Numbers, strings, arrays, paths and enums, in built-in containers, named tuples
            and dataclasses. It is sent as data, never as a pickle.

    Returns:
        Every host's value, ordered by host index.

    Raises:
        TypeError: There are several hosts, and `value` contains any other type.

    Examples:
        >>> from rlkit import parallel
        >>> parallel.gather({"episodes": 3})  # On one host.
        [{'episodes': 3}]
    """
    if jax.process_count() == 1:
        return [value]
    message = np.frombuffer(encode_message(value), np.uint8)
    lengths = multihost_utils.process_allgather(np.int32(len(message)))
    # Each distinct length compiles a new program, so round up to a power of two.
    padded_length = 1 << int(lengths.max()).bit_length()
    padded_message = np.pad(message, (0, padded_length - len(message)))
    padded_messages = multihost_utils.process_allgather(padded_message)
    return [
        decode_message(padded[:length].tobytes())
        for padded, length in zip(padded_messages, lengths, strict=True)
    ]


def share_out[T](function: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
    """Compute ``list(map(function, *columns))``, distributing the calls round-robin over hosts.

    Args:
        function: The function to call. Its results must be values that `gather` accepts.
        *columns: One iterable for each of its arguments, of equal length and the same on all hosts.

    Returns:
        All results, in order, on every host.

    Examples:
        >>> from rlkit import parallel
        >>> parallel.share_out(pow, [2, 3, 4], [2, 2, 2])
        [4, 9, 16]
    """
    calls = list(zip(*columns, strict=True))
    host_count = jax.process_count()
    local_calls = calls[jax.process_index() :: host_count]
    results_by_host = gather([function(*arguments) for arguments in local_calls])
    return [results_by_host[index % host_count][index // host_count] for index in range(len(calls))]


def _commit_to_device(leaf: Any) -> Any:
    return jax.device_put(leaf, leaf.sharding) if isinstance(leaf, jax.Array) else leaf


def _move_to_first_device(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array) or not isinstance(leaf.sharding, NamedSharding):
        return leaf
    if leaf.is_fully_replicated:
        return leaf.addressable_data(0)
    return jax.device_put(leaf, leaf.sharding.mesh.local_devices[0])


def _put_on_mesh(tree: PyTree, mesh: Mesh | None, spec: PartitionSpec) -> PyTree:
    """Build global arrays from each host's `tree`. `spec` is empty, or shards its last axis."""
    if mesh is None:
        return tree
    tree = jax.device_put(tree, NamedSharding(mesh.local_mesh, spec))
    if not mesh.is_multi_process:
        return tree

    def make_global_array(local_array: jax.Array) -> jax.Array:
        shards = [local_shard.data for local_shard in local_array.addressable_shards]
        global_shape = list(shards[0].shape)
        if len(spec) > 0:
            global_shape[len(spec) - 1] *= mesh.size
        return jax.make_array_from_single_device_arrays(
            tuple(global_shape), NamedSharding(mesh, spec), shards
        )

    return jax.tree.map(make_global_array, tree)
