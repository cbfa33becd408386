"""The buffer with its frames in a NumPy array, for a device with too little memory for them.

The metadata, about 25 bytes per step, stays on the device. Call these functions outside `jax.jit`.
`add` and `set_priorities` donate their `buffer` argument: use only the buffer that they return.
"""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from rlkit._checks import check_fraction
from rlkit.replay import indexing
from rlkit.replay.allocation import allocate_zeros, check_allocation
from rlkit.replay.device import gather_observations
from rlkit.replay.state import Batch, Replay, RolloutLike

__all__ = ["add", "init", "sample", "set_priorities"]

_add_rollout = jax.jit(
    indexing.add_rollout, static_argnames="frames_shape", donate_argnames="metadata"
)
_sample_transitions = jax.jit(
    indexing.sample_transitions, static_argnames=["frames_shape", "batch_size", "n_steps"]
)
_set_priorities = jax.jit(indexing.set_priorities, donate_argnames="metadata")


def init(layout: Replay, *, max_bytes: float | None = None) -> Replay:
    """Allocate an empty buffer with its frames in host memory.

    Args:
        layout: The shapes and dtypes, from `rlkit.replay.layout`.
        max_bytes: The size limit. The default is the machine's available memory.

    Returns:
        The empty buffer.

    Raises:
        ConfigError: The buffer exceeds `max_bytes`, or its allocation fails.

    Examples:
        >>> from rlkit import replay
        >>> buffer = replay.host.init(replay.layout(100, 4, (5,), "float32"))
        >>> type(buffer.frames)
        <class 'numpy.ndarray'>
    """
    with check_allocation(layout, max_bytes, on_host=True):
        frames: Any = np.zeros(layout.frames.shape, layout.frames.dtype)
        return Replay(frames, allocate_zeros(layout.ledger))


def add(buffer: Replay, rollout: RolloutLike, discount: Float[Array, "T B"]) -> Replay:
    """Store a rollout in place, as `rlkit.replay.add` does on the device.

    Args:
        buffer: A buffer from `init`. It is donated.
        rollout: A `rlkit.Rollout` of T steps from B environments.
        discount: ``[T, B]``, each step's discount, usually ``rollout.discount(gamma)``.

    Returns:
        The buffer with the new steps.

    Raises:
        TypeError: `buffer` is not a host buffer, or the call is inside `jax.jit`.

    Examples:
        >>> from rlkit import replay, testing
        >>> rollout = testing.rollout(length=6, num_envs=4, obs_shape=(5,))
        >>> buffer = replay.host.init(replay.layout(100, 4, (5,), "float32"))
        >>> buffer = replay.host.add(buffer, rollout, rollout.discount(0.99))
        >>> int(replay.size(buffer))
        24
    """
    frames = _get_host_frames(buffer)
    metadata, writes = _add_rollout(buffer.ledger, frames.shape, rollout, discount)
    writes = jax.device_get(writes)
    env, position = writes.indices
    is_new_frame = position < frames.shape[1]
    frames[env[is_new_frame], position[is_new_frame]] = writes.frames[is_new_frame]
    return buffer._replace(ledger=metadata)


def sample(
    buffer: Replay,
    key: PRNGKeyArray,
    batch_size: int,
    *,
    n_steps: int = 1,
    beta: float | Array = 1.0,
) -> Batch:
    """Sample transitions as `rlkit.replay.sample` does, and copy them to the device.

    Args:
        buffer: A buffer from `init`.
        key: A PRNG key.
        batch_size: N, the number of transitions.
        n_steps: The most steps that a transition spans.
        beta: The exponent of the importance weights, from 0 to 1.

    Returns:
        A `rlkit.replay.Batch` of N transitions, on the device.

    Examples:
        >>> import jax
        >>> from rlkit import replay, testing
        >>> rollout = testing.rollout(num_envs=4, obs_shape=(5,))
        >>> buffer = replay.host.init(replay.layout(100, 4, (5,), "float32"))
        >>> buffer = replay.host.add(buffer, rollout, rollout.discount(0.99))
        >>> replay.host.sample(buffer, jax.random.key(0), 8).obs.shape
        (8, 5)
    """
    check_fraction(beta=beta)
    frames_shape = _get_host_frames(buffer).shape
    batch = _sample_transitions(buffer.ledger, frames_shape, key, batch_size, n_steps, beta)
    obs_indices, next_obs_indices = jax.device_get((batch.obs_indices, batch.next_obs_indices))
    obs = gather_observations(buffer, obs_indices)
    next_obs = gather_observations(buffer, next_obs_indices)
    return batch.attach_observations(jax.device_put(obs), jax.device_put(next_obs))


def set_priorities(
    buffer: Replay, slot: Int[Array, " N"], error: Float[Array, " N"], *, alpha: float | Array = 0.6
) -> Replay:
    """Set the priorities of sampled transitions, as `rlkit.replay.set_priorities` does.

    Args:
        buffer: A buffer from `init`. It is donated.
        slot: ``[N]``, the `rlkit.replay.Batch.slot` of the transitions.
        error: ``[N]``, their TD errors.
        alpha: The priority exponent, from 0 (uniform sampling) to 1.

    Returns:
        The buffer with the new priorities.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from rlkit import replay, testing
        >>> rollout = testing.rollout(num_envs=4, obs_shape=(5,))
        >>> buffer = replay.host.init(replay.layout(100, 4, (5,), "float32"))
        >>> buffer = replay.host.add(buffer, rollout, rollout.discount(0.99))
        >>> slot = replay.host.sample(buffer, jax.random.key(0), 8).slot[:1]
        >>> buffer = replay.host.set_priorities(buffer, slot, jnp.array([1e9]))
        >>> bool(replay.host.sample(buffer, jax.random.key(1), 8).slot[0] == slot[0])
        True
    """
    check_fraction(alpha=alpha)
    return buffer._replace(ledger=_set_priorities(buffer.ledger, slot, error, alpha))


def _get_host_frames(buffer: Replay) -> np.ndarray:
    frames: object = buffer.frames
    if not isinstance(frames, np.ndarray) or not frames.flags.writeable:
        raise TypeError(
            f"buffer.frames must be a writable NumPy array, got {type(frames).__name__}; create "
            "the buffer with replay.host.init, and keep it out of jit"
        )
    return frames
