"""The losses of soft actor-critic for discrete actions, with exact expectations over actions."""

import functools
import math

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from rlkit._checks import check_count, check_fraction, check_positive
from rlkit._masking import (
    apply_to_targets,
    compute_td_target,
    gather_actions,
    mask_samples,
    mask_tree,
)
from rlkit._precision import promote_to_float32
from rlkit.errors import ConfigError
from rlkit.losses.policy import entropy
from rlkit.losses.q_learning import Distance
from rlkit.losses.value import value_loss
from rlkit.spaces import infer_action_mask

type Critics = PyTree[Float[Array, "*B A"]]


def soft_value(
    logits: Float[Array, "*B A"], q: Critics, *, temperature: float | Array
) -> Float[Array, "*B"]:
    """Compute the entropy-regularised state value of discrete soft actor-critic.

    The minimum over the critics is taken for each action. Only `logits` receives gradients::

        value = sum_a softmax(logits)[a] * min_k q[k][a] + temperature * entropy(logits)

    Args:
        logits: Policy logits, shape ``[*B, A]``. ``-inf`` or `spaces.MASKED` masks an action.
        q: Action values, shape ``[*B, A]``, or a tuple with one such array per critic.
        temperature: The non-negative scalar weight of the entropy, alpha in SAC.

    Returns:
        The soft value of each sample, shape ``[*B]``.

    Examples:
        The minima are 1 and 3, so the value is (1 + 3) / 2 + 0.5 * ln 2:

        >>> import jax.numpy as jnp
        >>> from rlkit import losses
        >>> q = jnp.array([[1.0, 4.0]]), jnp.array([[2.0, 3.0]])
        >>> print(f"{losses.soft_value(jnp.zeros((1, 2)), q, temperature=0.5)[0]:.3f}")
        2.347
    """
    check_positive(temperature=temperature, or_zero=True)
    chex.assert_rank(temperature, 0)
    min_q = _compute_min_q(logits, q)
    temperature = jax.lax.stop_gradient(temperature)
    probs = jax.nn.softmax(promote_to_float32(logits))
    min_q = jnp.where(probs == 0, 0, min_q)
    expected_q = apply_to_targets(lambda min_q: (probs * min_q).sum(-1), min_q, event_rank=1)
    return expected_q + temperature * entropy(logits)


def soft_critic_loss(
    q: Critics,
    action: Int[Array, "*B"],
    reward: Float[Array, "*B"],
    discount: Float[Array, "*B"],
    next_q: Critics,
    next_logits: Float[Array, "*B A"],
    valid: Bool[Array, "*B"] | None = None,
    *,
    temperature: float | Array,
    distance: Distance = value_loss,
) -> Float[Array, "*B"]:
    """Compute the critic loss of discrete soft actor-critic, summed over the critics.

    All critics share one target. Only `q` receives gradients::

        target = reward + discount * soft_value(next_logits, next_q, temperature)
        loss   = sum_k distance(q[k][action], target)

    Args:
        q: Action values, shape ``[*B, A]``, or a tuple with one such array per critic.
        action: Integer actions taken, shape ``[*B]``.
        reward: Rewards, shape ``[*B]``.
        discount: Gamma, or zero at a termination, shape ``[*B]``. Where it is zero, the
            ``next_*`` arguments are ignored, even if they are NaN.
        next_q: The target critics' action values of the next observation, shaped like `q`.
        next_logits: The current policy's logits at the next observation, shape ``[*B, A]``.
        valid: Optional mask, shape ``[*B]``. Invalid samples have zero loss and gradient.
        temperature: The non-negative scalar weight of the entropy.
        distance: ``distance(value, target)``, applied elementwise: `value_loss` (the squared
            error) or `huber_loss`.

    Returns:
        The loss of each sample, shape ``[*B]``.

    Examples:
        The soft value is (1 + 3) / 2, and the target is 1 + 0.5 * 2 = 2. The two critics are wrong
        by 1 and by 2:

        >>> import jax.numpy as jnp
        >>> from rlkit import losses
        >>> loss = losses.soft_critic_loss(
        ...     q=(jnp.array([[1.0, 0.0]]), jnp.array([[4.0, 0.0]])),
        ...     action=jnp.array([0]),
        ...     reward=jnp.array([1.0]),
        ...     discount=jnp.array([0.5]),
        ...     next_q=(jnp.array([[1.0, 4.0]]), jnp.array([[2.0, 3.0]])),
        ...     next_logits=jnp.zeros((1, 2)),
        ...     temperature=0.0,
        ... )
        >>> print(loss)
        [5.]
    """
    critic_qs = jax.tree.leaves(q)
    chex.assert_equal_shape([next_logits, *critic_qs])
    next_value = soft_value(next_logits, next_q, temperature=temperature)
    target = compute_td_target(reward, discount, next_value)
    values = [mask_samples(valid, gather_actions(critic_q, action)) for critic_q in critic_qs]

    def sum_distances(target: Array) -> Array:
        return functools.reduce(jnp.add, [distance(value, target) for value in values])

    return apply_to_targets(sum_distances, mask_samples(valid, target))


def soft_actor_loss(
    logits: Float[Array, "*B A"],
    q: Critics,
    valid: Bool[Array, "*B"] | None = None,
    *,
    temperature: float | Array,
) -> Float[Array, "*B"]:
    """Compute the actor loss of discrete soft actor-critic.

    The policy ``softmax(min_k q[k] / temperature)`` minimises it. Only `logits` receives
    gradients::

        loss = -soft_value(logits, q, temperature)

    Args:
        logits: Policy logits, shape ``[*B, A]``. ``-inf`` or `spaces.MASKED` masks an action.
        q: Action values, shape ``[*B, A]``, or a tuple with one such array per critic.
        valid: Optional mask, shape ``[*B]``. Invalid samples have zero loss and gradient.
        temperature: The non-negative scalar weight of the entropy.

    Returns:
        The loss of each sample, shape ``[*B]``.

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit import losses
        >>> q = jnp.array([[1.0, 3.0]])
        >>> loss = losses.soft_actor_loss(jnp.zeros((1, 2)), q, temperature=1.0)
        >>> print(f"{loss[0]:.3f}")  # -((1 + 3) / 2 + ln 2)
        -2.693
    """
    logits, q = mask_tree(valid, (logits, q))
    return mask_samples(valid, -soft_value(logits, q, temperature=temperature))


def soft_forward_kl_loss(
    logits: Float[Array, "*B A"],
    q: Critics,
    valid: Bool[Array, "*B"] | None = None,
    *,
    temperature: float | Array,
) -> Float[Array, "*B"]:
    """Compute an actor loss that has the minimum of `soft_actor_loss`, and never saturates.

    The gradient of `soft_actor_loss` is proportional to the policy's probabilities, so it cannot
    restore an action whose probability is near zero. The gradient of this loss is
    ``temperature * (softmax(logits) - target)``. Only `logits` receives gradients::

        target = softmax(min_k q[k] / temperature)
        loss   = temperature * KL(target || softmax(logits))

    Args:
        logits: Policy logits, shape ``[*B, A]``. ``-inf`` or `spaces.MASKED` masks an action.
        q: Action values, shape ``[*B, A]``, or a tuple with one such array per critic.
        valid: Optional mask, shape ``[*B]``. Invalid samples have zero loss and gradient.
        temperature: The positive scalar weight of the entropy.

    Returns:
        The loss of each sample, shape ``[*B]``.

    Examples:
        The target is uniform, and the policy's log-probabilities are 0 and -40:

        >>> import jax.numpy as jnp
        >>> from rlkit import losses
        >>> logits = jnp.array([[40.0, 0.0]])
        >>> loss = losses.soft_forward_kl_loss(logits, jnp.ones((1, 2)), temperature=1.0)
        >>> print(f"{loss[0]:.3f}")  # 40 / 2 - ln 2
        19.307
    """
    check_positive(temperature=temperature)
    chex.assert_rank(temperature, 0)
    logits, q = mask_tree(valid, (logits, q))
    min_q = _compute_min_q(logits, q)
    temperature = jax.lax.stop_gradient(temperature)
    log_probs = jax.nn.log_softmax(promote_to_float32(logits))
    is_allowed = infer_action_mask(log_probs)

    def compute_divergence(min_q: Array) -> Array:
        log_target = jax.nn.log_softmax(jnp.where(is_allowed, min_q / temperature, -jnp.inf))
        log_ratio = jnp.where(is_allowed, log_target - log_probs, 0)
        return temperature * (jnp.exp(log_target) * log_ratio).sum(-1)

    min_q = jnp.where(is_allowed, min_q, 0)
    return mask_samples(valid, apply_to_targets(compute_divergence, min_q, event_rank=1))


def temperature_loss(
    log_temperature: Float[Array, ""],
    logits: Float[Array, "*B A"],
    valid: Bool[Array, "*B"] | None = None,
    *,
    target: float | Array,
) -> Float[Array, "*B"]:
    """Compute the loss that tunes SAC's temperature towards a target entropy.

    Gradient descent increases the temperature while the entropy is below `target`. Only
    `log_temperature` receives gradients::

        loss = log_temperature * (entropy(logits) - target)

    Where `logits` allows only n of the A actions, `target` is multiplied by ``ln n / ln A``, so
    that it stays the same fraction of the highest attainable entropy.

    To bound the temperature, clip `log_temperature` after each update. If it is clipped only where
    it is used, the parameter drifts past the bound and is slow to return.

    Args:
        log_temperature: The scalar logarithm of the temperature.
        logits: Policy logits, shape ``[*B, A]``.
        valid: Optional mask, shape ``[*B]``. Invalid samples have zero loss and gradient.
        target: The scalar target entropy in nats, usually from `target_entropy`.

    Returns:
        The loss of each sample, shape ``[*B]``.

    Raises:
        ConfigError: If `target` is outside ``[0, ln A]``.

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit import losses
        >>> loss = losses.temperature_loss(jnp.array(-2.0), jnp.zeros((1, 2)), target=0.5)
        >>> print(f"{loss[0]:.3f}")  # -2 * (ln 2 - 0.5)
        -0.386
    """
    chex.assert_rank([log_temperature, target], 0)
    if not isinstance(target, jax.core.Tracer):
        # A float32 array can round ln(A) upwards, out of the permitted range.
        tolerance = 1e-6 if isinstance(target, jax.Array) else 0
        target_entropy(logits.shape[-1], nats=float(target) * (1 - tolerance))
    action_count = logits.shape[-1]
    allowed_count = infer_action_mask(logits).sum(-1, dtype=jnp.float32)
    masked_target = target * jnp.log(allowed_count) / math.log(max(action_count, 2))
    sample_target = jnp.where(allowed_count == action_count, target, masked_target)
    entropy_excess = mask_samples(valid, entropy(logits) - sample_target)
    return apply_to_targets(lambda excess: log_temperature * excess, entropy_excess)


def target_entropy(
    num_actions: int, *, share: float | None = None, nats: float | None = None
) -> float:
    """Compute and validate the target entropy for `temperature_loss`.

    A discrete policy's entropy is in ``[0, ln(num_actions)]``. A target outside that range, such
    as continuous SAC's ``-num_actions``, drives the temperature to zero or to infinity.

    Args:
        num_actions: The size of the action space.
        share: The target as a fraction of the uniform policy's entropy, from 0 to 1.
        nats: The target in nats. Pass exactly one of `share` and `nats`.

    Returns:
        The target in nats: ``share * ln(num_actions)``, or `nats`.

    Raises:
        ConfigError: If the target is out of range, or both or neither of its forms are passed.

    Examples:
        >>> from rlkit import losses
        >>> print(f"{losses.target_entropy(4, share=0.5):.3f}")  # 0.5 * ln 4
        0.693
    """
    check_count(num_actions=num_actions)
    max_entropy = math.log(num_actions)
    if share is not None and nats is None:
        check_fraction(share=share)
        return share * max_entropy
    if nats is None or share is not None:
        raise ConfigError(
            f"pass exactly one of share and nats for the target entropy; got {share=}, {nats=}"
        )
    if not 0 <= nats <= max_entropy:
        raise ConfigError(
            f"with {num_actions} actions the target entropy must be from 0 to {max_entropy:.4f} "
            f"nats, got {nats}"
        )
    return nats


def _compute_min_q(logits: Array, q: Critics) -> Array:
    """Return each action's minimum over the critics, which have the shape of `logits`."""
    critic_qs = jax.lax.stop_gradient(jax.tree.leaves(q))
    chex.assert_equal_shape([logits, *critic_qs])
    min_q: Array = functools.reduce(jnp.minimum, critic_qs)
    return min_q
