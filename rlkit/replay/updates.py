"""The inner loop of an off-policy learner: store a rollout, then sample and update repeatedly."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from rlkit.errors import ConfigError
from rlkit.replay import device, host
from rlkit.replay.state import Batch, Replay, ReplayMetadata, RolloutLike

type Metrics = dict[str, Array]
type Update = Callable[[PyTree, Batch, PRNGKeyArray, Any], tuple[PyTree, Metrics, Array]]
type Updates = Callable[..., tuple[PyTree, Replay, Metrics]]


class _LoopInputs(NamedTuple):
    """The values that are constant over the updates for one rollout."""

    key: PRNGKeyArray
    update_count: int
    start_step: float
    end_step: float


class _LoopCarry(NamedTuple):
    """The values that each update changes. The frames are read-only, so they are not carried."""

    state: PyTree
    metadata: ReplayMetadata
    metrics: Metrics


def make_updates(
    update: Update,
    *,
    batch_size: int,
    n_steps: int = 1,
    alpha: float = 0.0,
    beta_schedule: Callable[[Any], float | Array] = lambda step: 1.0,
) -> Updates:
    """Build a function that stores a rollout and then calls `update` on `count` sampled batches.

    The function is equivalent to this loop. With a device buffer it is a single XLA program,
    compiled once for any `count`. With a `rlkit.replay.host` buffer it is a Python loop::

        def store_and_learn(state, buffer, rollout, discount, key, count, span):
            buffer = replay.add(buffer, rollout, discount)
            for index in range(count):
                sample_key, update_key = jax.random.split(jax.random.fold_in(key, index))
                step = span[0] + (span[1] - span[0]) * (index + 1) / count
                beta = beta_schedule(step)
                batch = replay.sample(buffer, sample_key, batch_size, n_steps=n_steps, beta=beta)
                state, metrics, error = update(state, batch, update_key, step)
                if alpha > 0:
                    buffer = replay.set_priorities(buffer, batch.slot, error, alpha=alpha)
            return state, buffer, mean_of_metrics

    Args:
        update: One gradient step, ``update(state, batch, key, step) -> (state, metrics, error)``.
            It is jitted, so it must be pure. It receives:

            - `state`: your pytree of parameters, optimiser state and target network.
            - `batch`: a `Batch` of `batch_size` transitions.
            - `key`: a new PRNG key, for dropout or noise.
            - `step`: the environment step count as a traced float, for schedules and
              `rlkit.targets.hard_update`.

            It returns the next `state`, with the same structure, shapes and dtypes; `metrics`, a
            dict of scalars; and `error`, of shape ``[batch_size]``, usually the TD error. The sign
            of `error` is ignored, and its values are unused if `alpha` is zero.
        batch_size: The number of transitions in each batch.
        n_steps: The most steps that a transition spans, as in `sample`.
        alpha: The priority exponent, as in `set_priorities`. Zero is uniform sampling.
        beta_schedule: Maps `step` to the exponent of the importance weights, as in `sample`.

    Returns:
        The function ``(state, buffer, rollout, discount, key, count, span)``, where

        - `state` and `buffer` are donated: use only the values returned.
        - `rollout` is a `rlkit.Rollout`, and `discount` is ``rollout.discount(gamma)``.
        - `key` must differ between calls. See `fold_in_step`.
        - `count` is the number of updates, a Python integer that may be 0. See `count_updates`.
        - `span` is the environment step count before and after the rollout, as two floats.

        It returns ``(state, buffer, metrics)``, with each metric averaged over the updates, or
        with no metrics if `count` is 0. It raises `TypeError` if `update` returns no `error` of
        shape ``[batch_size]``.

    Examples:
        Linear Q-learning:

        >>> import jax, jax.numpy as jnp
        >>> from rlkit import losses, replay, testing
        >>> def update(weights, batch, key, step):
        ...     target = batch.reward + batch.discount * (batch.next_obs @ weights).max(-1)
        ...     def compute_loss(weights):
        ...         value = losses.action_value(batch.obs @ weights, batch.action)
        ...         return (batch.weight * losses.value_loss(value, target)).mean(), value - target
        ...     (loss, error), grads = jax.value_and_grad(compute_loss, has_aux=True)(weights)
        ...     return weights - 0.01 * grads, {"loss": loss, "step": step}, error
        >>> store_and_learn = replay.make_updates(update, batch_size=8)
        >>> rollout = testing.rollout(num_envs=4, obs_shape=(5,), num_actions=3)
        >>> buffer = replay.init(replay.layout(100, 4, (5,), "float32"))
        >>> weights, buffer, metrics = store_and_learn(
        ...     jnp.zeros((5, 3)),
        ...     buffer,
        ...     rollout,
        ...     discount=rollout.discount(0.99),
        ...     key=jax.random.key(0),
        ...     count=2,
        ...     span=(0.0, 24.0),
        ... )
        >>> float(metrics["step"])  # The mean of 12 and 24.
        18.0
    """
    update = jax.jit(update, donate_argnums=0)

    def sample_and_update(
        backend: ModuleType, state: PyTree, buffer: Replay, inputs: _LoopInputs, index: Any
    ) -> _LoopCarry:
        sample_key, update_key = jax.random.split(jax.random.fold_in(inputs.key, index))
        rollout_steps = inputs.end_step - inputs.start_step
        step = inputs.start_step + rollout_steps * (index + 1) / inputs.update_count
        beta = beta_schedule(step)
        batch = backend.sample(buffer, sample_key, batch_size, n_steps=n_steps, beta=beta)
        results = update(state, batch, update_key, step)
        _check_update_results(results, batch_size)
        state, metrics, error = results
        if alpha:
            buffer = backend.set_priorities(buffer, batch.slot, error, alpha=alpha)
        return _LoopCarry(state, buffer.ledger, metrics)

    @functools.partial(jax.jit, donate_argnames=["state", "buffer"])
    def learn_on_device(
        state: PyTree, buffer: Replay, rollout: RolloutLike, discount: Array, inputs: _LoopInputs
    ) -> tuple[PyTree, Replay, Metrics]:
        buffer = device.add(buffer, rollout, discount)

        def run_iteration(index: Array, carry: _LoopCarry) -> _LoopCarry:
            current_buffer = buffer._replace(ledger=carry.metadata)
            result = sample_and_update(device, carry.state, current_buffer, inputs, index)
            means = _accumulate_means(carry.metrics, result.metrics, inputs.update_count)
            return result._replace(metrics=means)

        shapes = jax.eval_shape(
            functools.partial(sample_and_update, device), state, buffer, inputs, 0
        )
        zero_metrics = jax.tree.map(lambda _: jnp.zeros(()), shapes.metrics)
        carry = _LoopCarry(state, buffer.ledger, zero_metrics)
        carry = jax.lax.fori_loop(0, inputs.update_count, run_iteration, carry)
        return carry.state, buffer._replace(ledger=carry.metadata), carry.metrics

    def learn_on_host(
        state: PyTree, buffer: Replay, rollout: RolloutLike, discount: Array, inputs: _LoopInputs
    ) -> tuple[PyTree, Replay, Metrics]:
        buffer = host.add(buffer, rollout, discount)
        means: Metrics = {}
        for index in range(inputs.update_count):
            state, metadata, metrics = sample_and_update(host, state, buffer, inputs, index)
            buffer = buffer._replace(ledger=metadata)
            if index == 0:
                means = jax.tree.map(lambda _: 0.0, metrics)
            means = _accumulate_means(means, metrics, inputs.update_count)
        return state, buffer, means

    def store_and_learn(
        state: PyTree,
        buffer: Replay,
        rollout: RolloutLike,
        discount: Array,
        key: PRNGKeyArray,
        count: int,
        span: tuple[float, float],
    ) -> tuple[PyTree, Replay, Metrics]:
        learn = learn_on_host if isinstance(buffer.frames, np.ndarray) else learn_on_device
        inputs = _LoopInputs(key, count, *span)
        state, buffer, metrics = learn(state, buffer, rollout, discount, inputs)
        return state, buffer, metrics if count else {}

    return store_and_learn


def count_updates(
    start_step: int, end_step: int, *, learning_starts: int, steps_per_update: float
) -> int:
    """Count the updates that are due for the environment steps from `start_step` to `end_step`.

    One update is due for every `steps_per_update` steps after `learning_starts`. Remainders carry
    over between calls, so the total does not depend on the rollouts' sizes or on resuming.

    Args:
        start_step: The step count before a rollout, summed over environments.
        end_step: The step count after it.
        learning_starts: The number of warm-up steps, during which no update is due.
        steps_per_update: The update period, in steps. Below 1, each step has several updates.

    Returns:
        The number of updates, as a Python integer.

    Raises:
        ConfigError: `steps_per_update` is not positive.

    Examples:
        >>> from rlkit import replay
        >>> [
        ...     replay.count_updates(step, step + 10, learning_starts=10, steps_per_update=4)
        ...     for step in (0, 10, 20)
        ... ]
        [0, 2, 3]
    """
    if not steps_per_update > 0:  # This runs once per rollout, and `check_positive` is slower.
        raise ConfigError(f"steps_per_update must be positive, got {steps_per_update}")

    def count_updates_until(step: int) -> int:
        return int(max(step - learning_starts, 0) / steps_per_update)

    return count_updates_until(end_step) - count_updates_until(start_step)


def fold_in_step(key: PRNGKeyArray, step: int) -> PRNGKeyArray:
    """Derive the key for the updates at an environment step, so that no key needs checkpointing.

    Unlike with `jax.random.fold_in`, `step` may exceed 2**32, and the result is independent of
    the keys from ``jax.random.split(key)``, so the same `key` may also be split for other uses.

    Args:
        key: A PRNG key that is constant over the run, such as ``jax.random.key(seed)``.
        step: The environment step count, as a Python integer.

    Returns:
        A PRNG key that depends only on `key` and `step`.

    Examples:
        >>> import jax
        >>> from rlkit import replay
        >>> key = jax.random.key(0)
        >>> bool(replay.fold_in_step(key, 64) == replay.fold_in_step(key, 2**32 + 64))
        False
    """
    high_bits, low_bits = divmod(step, 2**30)
    derived_key: PRNGKeyArray = _fold_in_bits(key, high_bits, low_bits)
    return derived_key


@jax.jit
def _fold_in_bits(key: PRNGKeyArray, high_bits: int, low_bits: int) -> PRNGKeyArray:
    # `split(key)[i]` equals `fold_in(key, i)`, so invert the bits to avoid small values of i.
    return jax.random.fold_in(jax.random.fold_in(key, ~high_bits), low_bits)


@jax.jit
def _accumulate_means(means: Metrics, metrics: Metrics, update_count: int) -> Metrics:
    return jax.tree.map(lambda mean, value: mean + value / update_count, means, metrics)


def _check_update_results(results: tuple[Any, ...], batch_size: int) -> None:
    if len(results) != 3:
        actual = f"{len(results)} values"
    elif jnp.shape(results[2]) != (batch_size,):
        actual = f"an error of shape {jnp.shape(results[2])}"
    else:
        return
    raise TypeError(
        f"update must return (state, metrics, error), with an error of shape ({batch_size},); "
        f"got {actual}"
    )
