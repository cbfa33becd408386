"""Returns and advantages from time-major rollouts.

In shapes, ``T`` is time, ``*B`` stands for any batch axes and ``A`` is the number of actions. Only
`compute_non_episodic_returns` crosses episode boundaries. The inputs of invalid timesteps may be
NaN. These functions are differentiable: it is the losses that stop gradients through their targets.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from rlkit._checks import check_fraction, check_positive
from rlkit._masking import compute_td_target, gather_actions, mask_tree, multiply_masked
from rlkit._precision import promote_to_float32

__all__ = [
    "compute_non_episodic_returns",
    "gae",
    "lambda_returns",
    "n_step_returns",
    "q_lambda_returns",
    "successors",
    "vtrace",
]


class _Timestep(NamedTuple):
    """The inputs of one step of the backward recursion."""

    reward: Array
    discount: Array
    next_value: Array
    lambda_: Array
    continues: Array
    valid: Array


def successors(rows: Shaped[Array, "T *B"], after: Shaped[Array, "*B"]) -> Shaped[Array, "T *B"]:
    """Shift a sequence one timestep earlier, such as values to next values.

    Args:
        rows: A time-major array, shape ``[T, *B]``.
        after: The entry that follows ``rows[-1]``, shape ``[*B]``.

    Returns:
        An array of shape ``[T, *B]`` whose entry t is ``rows[t + 1]``, and whose last is `after`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit import returns
        >>> print(returns.successors(jnp.array([1, 2, 3]), after=jnp.array(4)))
        [2 3 4]
    """
    chex.assert_shape(after, rows.shape[1:])
    return jnp.concatenate([rows[1:], after[None]])


def n_step_returns(
    reward: Float[Array, "T *B"],
    discount: Float[Array, "T *B"],
    next_value: Float[Array, "T *B"],
    truncated: Bool[Array, "T *B"],
    valid: Bool[Array, "T *B"],
) -> Float[Array, "T *B"]:
    """Sum discounted rewards up to the end of the episode or rollout, and then bootstrap.

    Gradients are not stopped::

        G[t] = reward[t] + discount[t] * next_value[t]    at a truncation or the last timestep
               reward[t] + discount[t] * G[t + 1]         otherwise

    Args:
        reward: Rewards, shape ``[T, *B]``.
        discount: Gamma, or zero at a termination, shape ``[T, *B]``.
        next_value: The value of each timestep's next observation, shape ``[T, *B]``. At a
            truncation, that is the episode's final observation.
        truncated: True where a time limit ended the episode, shape ``[T, *B]``.
        valid: False on reset steps, which affect no other timestep, shape ``[T, *B]``.

    Returns:
        The returns G, shape ``[T, *B]``, with zeros at invalid timesteps.

    References:
        Mnih et al. 2016 (A3C); Clemente et al. 2017 (PAAC).

    Examples:
        The last return is 1 + 0.5 * 6 = 4, and the first is 1 + 0.5 * 4 = 3:

        >>> import jax.numpy as jnp
        >>> from rlkit import returns
        >>> target = returns.n_step_returns(
        ...     reward=jnp.array([1.0, 1.0]),
        ...     discount=jnp.array([0.5, 0.5]),
        ...     next_value=jnp.array([2.0, 6.0]),
        ...     truncated=jnp.array([False, False]),
        ...     valid=jnp.array([True, True]),
        ... )
        >>> print(target)
        [3. 4.]
    """
    return lambda_returns(reward, discount, next_value, truncated, valid, lambda_=1.0)


def lambda_returns(
    reward: Float[Array, "T *B"],
    discount: Float[Array, "T *B"],
    next_value: Float[Array, "T *B"],
    truncated: Bool[Array, "T *B"],
    valid: Bool[Array, "T *B"],
    *,
    lambda_: float | Float[Array, "..."],
) -> Float[Array, "T *B"]:
    """Compute the targets of TD(lambda).

    Gradients are not stopped. `lambda_` is taken as zero at a truncation and at the last
    timestep::

        G[t] = reward[t] + discount[t] * ((1 - lambda_) * next_value[t] + lambda_ * G[t + 1])

    Args:
        reward: Rewards, shape ``[T, *B]``.
        discount: Gamma, or zero at a termination, shape ``[T, *B]``.
        next_value: The value of each timestep's next observation, shape ``[T, *B]``. At a
            truncation, that is the episode's final observation.
        truncated: True where a time limit ended the episode, shape ``[T, *B]``.
        valid: False on reset steps, which affect no other timestep, shape ``[T, *B]``.
        lambda_: The trace decay, from 0 (one-step returns) to 1 (`n_step_returns`): a scalar, or
            shape ``[T, *B]``.

    Returns:
        The returns G, shape ``[T, *B]``, with zeros at invalid timesteps.

    Examples:
        The last return is 1 + 0.5 * 6 = 4, and the first is 1 + 0.5 * (2 + 4) / 2 = 2.5:

        >>> import jax.numpy as jnp
        >>> from rlkit import returns
        >>> target = returns.lambda_returns(
        ...     reward=jnp.array([1.0, 1.0]),
        ...     discount=jnp.array([0.5, 0.5]),
        ...     next_value=jnp.array([2.0, 6.0]),
        ...     truncated=jnp.array([False, False]),
        ...     valid=jnp.array([True, True]),
        ...     lambda_=0.5,
        ... )
        >>> print(target)
        [2.5 4. ]
    """
    chex.assert_equal_shape([reward, discount, next_value, truncated, valid])
    dtype = jnp.result_type(reward, next_value, jnp.float32)
    lambda_ = _broadcast_lambda(lambda_, valid)

    # All masking is inside the scan, so that each input is read from memory once.
    def step_backward(next_return: Array, timestep: _Timestep) -> tuple[Array, Array]:
        reward, discount, next_value, lambda_ = mask_tree(
            timestep.valid,
            (timestep.reward, timestep.discount, timestep.next_value, timestep.lambda_),
        )
        lambda_ = jnp.where(timestep.continues, lambda_, 0)
        next_value, next_return = mask_tree(discount != 0, (next_value, next_return))
        bootstrap = multiply_masked(1 - lambda_, next_value) + multiply_masked(lambda_, next_return)
        lambda_return = (reward + discount * bootstrap).astype(dtype)
        return lambda_return, lambda_return

    continues = _compute_continuation_mask(truncated, valid)
    timesteps = _Timestep(reward, discount, next_value, lambda_, continues, valid)
    final_return = jnp.zeros_like(reward[0], dtype)
    _, returns = jax.lax.scan(step_backward, final_return, timesteps, reverse=True)
    return returns


def compute_non_episodic_returns(
    reward: Float[Array, "T *B"],
    next_value: Float[Array, "T *B"],
    valid: Bool[Array, "T *B"],
    *,
    gamma: float | Array,
    lambda_: float | Array,
) -> Float[Array, "T *B"]:
    """Compute lambda-returns that continue into the next episode, as intrinsic rewards need.

    Reset steps are skipped: they add no reward and no discount, and an episode's last timestep
    bootstraps from the first observation of the next episode. The rollout's last timestep always
    bootstraps from its own `next_value`. Gradients are not stopped.

    Args:
        reward: Rewards, shape ``[T, *B]``.
        next_value: The value of each timestep's next observation, shape ``[T, *B]``. On a reset
            step, that is the first observation of the new episode.
        valid: False on reset steps, shape ``[T, *B]``.
        gamma: The scalar discount factor.
        lambda_: The scalar trace decay, from 0 (one-step returns) to 1.

    Returns:
        The returns, shape ``[T, *B]``, with zeros at invalid timesteps.

    References:
        Burda et al. 2018 (random network distillation).

    Examples:
        The last return is 2 + 0.5 * 4 = 4. Across the reset step, the first is 1 + 0.5 * 4 = 3:

        >>> import jax.numpy as jnp
        >>> from rlkit import returns
        >>> target = returns.compute_non_episodic_returns(
        ...     reward=jnp.array([1.0, 0.0, 2.0]),
        ...     next_value=jnp.array([9.0, 9.0, 4.0]),
        ...     valid=jnp.array([True, False, True]),
        ...     gamma=0.5,
        ...     lambda_=1.0,
        ... )
        >>> print(target)
        [3. 0. 4.]
    """
    check_fraction(gamma=gamma, lambda_=lambda_)
    chex.assert_rank([gamma, lambda_], 0)
    chex.assert_equal_shape([reward, next_value, valid])
    # The timestep before a reset step has a lambda of 1, so it ignores the final observation's
    # value. The reset step then mixes in the value of the next episode's first observation.
    next_valid = successors(valid, jnp.ones_like(valid[0]))
    all_timesteps = jnp.ones_like(valid)
    target = lambda_returns(
        reward=mask_tree(valid, reward),
        discount=jnp.where(valid, gamma, 1.0),
        next_value=next_value,
        truncated=~all_timesteps,
        valid=all_timesteps,
        lambda_=jnp.where(next_valid, lambda_, 1.0),
    )
    return mask_tree(valid, target)


def q_lambda_returns(
    reward: Float[Array, "T *B"],
    discount: Float[Array, "T *B"],
    next_q: Float[Array, "T *B A"],
    truncated: Bool[Array, "T *B"],
    valid: Bool[Array, "T *B"],
    *,
    lambda_: float | Float[Array, "..."],
    next_action: Int[Array, "T *B"] | None = None,
) -> Float[Array, "T *B"]:
    """Compute the targets of Peng's Q(lambda) or, with `next_action`, of Watkins's.

    Gradients are not stopped::

        G = lambda_returns(reward, discount, max_a next_q[a], truncated, valid, lambda_)

    Args:
        reward: Rewards, shape ``[T, *B]``.
        discount: Gamma, or zero at a termination, shape ``[T, *B]``.
        next_q: Action values of each timestep's next observation, shape ``[T, *B, A]``. At a
            truncation, that is the episode's final observation.
        truncated: True where a time limit ended the episode, shape ``[T, *B]``.
        valid: False on reset steps, which affect no other timestep, shape ``[T, *B]``.
        lambda_: The trace decay, from 0 to 1: a scalar, or shape ``[T, *B]``.
        next_action: The integer actions taken at the next observations, shape ``[T, *B]``. If
            passed, `lambda_` is taken as zero wherever that action is not greedy.

    Returns:
        The returns G, shape ``[T, *B]``, with zeros at invalid timesteps.

    References:
        Gallici et al. 2024 (PQN) trains on Peng's Q(lambda).

    Examples:
        The last return is 1 + 0.5 * 6 = 4, and the first is 1 + 0.5 * (2 + 4) / 2 = 2.5:

        >>> import jax.numpy as jnp
        >>> from rlkit import returns
        >>> target = returns.q_lambda_returns(
        ...     reward=jnp.array([1.0, 1.0]),
        ...     discount=jnp.array([0.5, 0.5]),
        ...     next_q=jnp.array([[2.0, 0.0], [1.0, 6.0]]),
        ...     truncated=jnp.array([False, False]),
        ...     valid=jnp.array([True, True]),
        ...     lambda_=0.5,
        ... )
        >>> print(target)
        [2.5 4. ]
    """
    chex.assert_shape(discount, next_q.shape[:-1])
    next_q = mask_tree(valid, mask_tree(discount != 0, next_q))
    next_value = jnp.max(next_q, axis=-1)
    if next_action is not None:
        is_greedy = gather_actions(next_q, next_action) == next_value
        lambda_ = multiply_masked(is_greedy, _broadcast_lambda(lambda_, valid))
    return lambda_returns(reward, discount, next_value, truncated, valid, lambda_=lambda_)


def gae(
    reward: Float[Array, "T *B"],
    discount: Float[Array, "T *B"],
    next_value: Float[Array, "T *B"],
    truncated: Bool[Array, "T *B"],
    valid: Bool[Array, "T *B"],
    *,
    value: Float[Array, "T *B"],
    lambda_: float | Float[Array, "..."],
) -> Float[Array, "T *B"]:
    """Compute generalised advantage estimates, as `lambda_returns` minus `value`.

    Gradients are not stopped. Within an episode, where ``next_value[t]`` is ``value[t + 1]``::

        td_error[t]  = reward[t] + discount[t] * next_value[t] - value[t]
        advantage[t] = td_error[t] + discount[t] * lambda_ * advantage[t + 1]

    Args:
        reward: Rewards, shape ``[T, *B]``.
        discount: Gamma, or zero at a termination, shape ``[T, *B]``.
        next_value: The value of each timestep's next observation, shape ``[T, *B]``. At a
            truncation, that is the episode's final observation.
        truncated: True where a time limit ended the episode, shape ``[T, *B]``.
        valid: False on reset steps, which affect no other timestep, shape ``[T, *B]``.
        value: The value of each timestep's observation, shape ``[T, *B]``.
        lambda_: The trace decay, from 0 to 1: a scalar, or shape ``[T, *B]``.

    Returns:
        Advantages, shape ``[T, *B]``, with zeros at invalid timesteps. Add `value` to obtain the
        critic's targets.

    References:
        Schulman et al. 2016 (GAE).

    Examples:
        The TD errors are 1 and 2, so the first advantage is 1 + 0.5 * 0.5 * 2:

        >>> import jax.numpy as jnp
        >>> from rlkit import returns
        >>> advantage = returns.gae(
        ...     reward=jnp.array([1.0, 1.0]),
        ...     discount=jnp.array([0.5, 0.5]),
        ...     next_value=jnp.array([2.0, 6.0]),
        ...     truncated=jnp.array([False, False]),
        ...     valid=jnp.array([True, True]),
        ...     value=jnp.array([1.0, 2.0]),
        ...     lambda_=0.5,
        ... )
        >>> print(advantage)
        [1.5 2. ]
    """
    chex.assert_equal_shape([value, valid])
    target = lambda_returns(reward, discount, next_value, truncated, valid, lambda_=lambda_)
    return target - mask_tree(valid, value)


def vtrace(
    reward: Float[Array, "T *B"],
    discount: Float[Array, "T *B"],
    next_value: Float[Array, "T *B"],
    truncated: Bool[Array, "T *B"],
    valid: Bool[Array, "T *B"],
    *,
    value: Float[Array, "T *B"],
    log_ratio: Float[Array, "T *B"],
    lambda_: float | Float[Array, "..."] = 1.0,
    max_rho: float | Array = 1.0,
    max_trace: float | Array = 1.0,
) -> tuple[Float[Array, "T *B"], Float[Array, "T *B"]]:
    """Compute V-trace's off-policy value targets and advantages.

    With a `log_ratio` of zero, they equal `lambda_returns` and `gae`. Gradients are not stopped.
    ``correction[t + 1]`` is taken as zero at a truncation and at the last timestep::

        rho[t]        = min(exp(log_ratio[t]), max_rho)
        c[t]          = min(exp(log_ratio[t]), max_trace)
        td_error[t]   = reward[t] + discount[t] * next_value[t] - value[t]
        correction[t] = rho[t] * td_error[t] + discount[t] * lambda_ * c[t] * correction[t + 1]
        target[t]     = value[t] + correction[t]
        advantage[t]  = rho[t] * (td_error[t] + discount[t] * lambda_ * correction[t + 1])

    Args:
        reward: Rewards, shape ``[T, *B]``.
        discount: Gamma, or zero at a termination, shape ``[T, *B]``.
        next_value: The value of each timestep's next observation, shape ``[T, *B]``. At a
            truncation, that is the episode's final observation.
        truncated: True where a time limit ended the episode, shape ``[T, *B]``.
        valid: False on reset steps, which affect no other timestep, shape ``[T, *B]``.
        value: The value of each timestep's observation, shape ``[T, *B]``.
        log_ratio: Each action's log-probability under the target policy, minus that under the
            behaviour policy, shape ``[T, *B]``.
        lambda_: The trace decay, from 0 to 1: a scalar, or shape ``[T, *B]``.
        max_rho: The positive upper bound of rho, rho-bar in the paper.
        max_trace: The positive upper bound of c, c-bar in the paper.

    Returns:
        ``(target, advantage)``, each of shape ``[T, *B]``, with zeros at invalid timesteps. The
        advantage includes its importance weight, so pass it directly to `policy_gradient_loss`.

    References:
        Espeholt et al. 2018 (IMPALA).

    Examples:
        The TD errors are 1 and 2, and rho is 1 (clipped from 4) and 0.5. So the corrections are
        1 + 0.5 * 1 = 1.5 and 0.5 * 2 = 1:

        >>> import jax.numpy as jnp
        >>> from rlkit import returns
        >>> target, advantage = returns.vtrace(
        ...     reward=jnp.array([1.0, 1.0]),
        ...     discount=jnp.array([0.5, 0.5]),
        ...     next_value=jnp.array([2.0, 6.0]),
        ...     truncated=jnp.array([False, False]),
        ...     valid=jnp.array([True, True]),
        ...     value=jnp.array([1.0, 2.0]),
        ...     log_ratio=jnp.log(jnp.array([4.0, 0.5])),
        ... )
        >>> print(target.round(2), advantage.round(2))
        [2.5 3. ] [1.5 1. ]
    """
    check_positive(max_rho=max_rho, max_trace=max_trace)
    chex.assert_equal_shape([reward, discount, next_value, truncated, valid, value, log_ratio])
    float_inputs = promote_to_float32((reward, discount, next_value, value, log_ratio))
    reward, discount, next_value, value, log_ratio = mask_tree(valid, float_inputs)

    # Clipping in log space keeps an overflowing ratio out of the gradient.
    rho = jnp.exp(jnp.minimum(log_ratio, jnp.log(max_rho)))
    trace_weight = jnp.exp(jnp.minimum(log_ratio, jnp.log(max_trace)))
    td_error = compute_td_target(reward, discount, next_value) - value
    continues = _compute_continuation_mask(truncated, valid)
    lambda_ = mask_tree(valid, _broadcast_lambda(lambda_, valid))
    decay = multiply_masked(continues, discount * lambda_)

    correction = n_step_returns(
        reward=rho * td_error,
        discount=decay * trace_weight,
        next_value=jnp.zeros_like(td_error),
        truncated=truncated,
        valid=valid,
    )
    next_correction = successors(correction, jnp.zeros_like(correction[0]))
    target = value + correction
    advantage = rho * compute_td_target(td_error, decay, next_correction)
    return target, advantage


def _compute_continuation_mask(truncated: Array, valid: Array) -> Array:
    """Return True where a return may include the next timestep's return.

    A lost life is not marked here: its zero discount ends the return.
    """
    next_valid = successors(valid, jnp.zeros_like(valid[0]))
    return jnp.logical_and(next_valid, jnp.logical_not(truncated))


def _broadcast_lambda(lambda_: float | Array, valid: Array) -> Array:
    """Validate `lambda_`, and broadcast a scalar to the shape of `valid`."""
    check_fraction(lambda_=lambda_)
    if jnp.ndim(lambda_) > 0:
        chex.assert_equal_shape([lambda_, valid])
    return jnp.broadcast_to(lambda_, valid.shape).astype(jnp.result_type(lambda_, jnp.float32))
