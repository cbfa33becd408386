"""Regression losses for value functions."""

import functools
from collections.abc import Callable

import chex
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float

from rlkit._checks import check_positive
from rlkit._masking import apply_to_targets, mask_samples, mask_tree
from rlkit._precision import promote_to_float32


def value_loss(
    value: Float[Array, "*B"], target: Float[Array, "*B"], valid: Bool[Array, "*B"] | None = None
) -> Float[Array, "*B"]:
    """Compute the squared error of a value estimate, with no factor of one half.

    Only `value` receives gradients::

        loss = (value - target)^2

    Args:
        value: Predicted values, shape ``[*B]``.
        target: Regression targets, shape ``[*B]``.
        valid: Optional mask, shape ``[*B]``. Invalid samples have zero loss and gradient.

    Returns:
        The loss of each sample, shape ``[*B]``.

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit import losses
        >>> print(losses.value_loss(jnp.array([1.0, 5.0]), target=jnp.array([3.0, 4.0])))
        [4. 1.]
    """
    return _compute_regression_loss(jnp.square, value, target, valid)


def huber_loss(
    value: Float[Array, "*B"],
    target: Float[Array, "*B"],
    valid: Bool[Array, "*B"] | None = None,
    *,
    delta: float | Array = 1.0,
) -> Float[Array, "*B"]:
    """Compute the Huber loss, whose gradient is the error clipped to ``[-delta, delta]``.

    For small errors it is half of `value_loss`. Only `value` receives gradients::

        error = abs(value - target)
        loss  = error^2 / 2                    if error <= delta
                delta * (error - delta / 2)    otherwise

    Args:
        value: Predicted values, shape ``[*B]``.
        target: Regression targets, shape ``[*B]``.
        valid: Optional mask, shape ``[*B]``. Invalid samples have zero loss and gradient.
        delta: The positive error at which the loss changes from quadratic to linear.

    Returns:
        The loss of each sample, shape ``[*B]``.

    Examples:
        An error of 0.5 costs 0.5^2 / 2, and an error of 3 costs 3 - 1/2:

        >>> import jax.numpy as jnp
        >>> from rlkit import losses
        >>> print(losses.huber_loss(jnp.array([0.5, 3.0]), target=jnp.zeros(2)))
        [0.125 2.5  ]
    """
    check_positive(delta=delta)
    penalty = functools.partial(optax.huber_loss, delta=delta)
    return _compute_regression_loss(penalty, value, target, valid)


def _compute_regression_loss(
    penalty: Callable[[Array], Array], value: Array, target: Array, valid: Array | None
) -> Array:
    """Compute ``penalty(value - target)`` on the valid samples, with a constant `target`."""
    chex.assert_equal_shape([value, target])
    value = mask_samples(valid, promote_to_float32(value))
    target = mask_tree(valid, target)
    return apply_to_targets(lambda target: penalty(value - target), target)
