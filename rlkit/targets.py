"""Target networks: delayed copies of the online parameters."""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PyTree

from rlkit._checks import check_fraction, check_positive
from rlkit._precision import promote_to_float32

__all__ = ["Target", "hard_update", "init", "polyak_update"]


class Target(NamedTuple):
    """The state of a target network. Keep it in the learner's state, so that it is checkpointed.

    Attributes:
        params: The target network's parameters.
        step: The environment step count at the last call of `hard_update`, a float32 scalar.
        residual: The rounding error of `params`, which `polyak_update` adds to its next update.
    """

    params: PyTree
    step: Float[Array, ""]
    residual: PyTree = None


def init(online: PyTree) -> Target:
    """Create a target network from a copy of the online parameters.

    The copy has separate buffers, so both pytrees can be donated to a jitted function.

    Args:
        online: The online network's parameters.

    Returns:
        A `Target` whose `params` equal `online`, at step zero.

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit import targets
        >>> target = targets.init({"weight": jnp.array([1.0, 2.0])})
        >>> print(target.params["weight"])
        [1. 2.]
    """
    params = jax.tree.map(jnp.copy, online)
    step = jnp.zeros((), jnp.float32)
    return Target(params, step, residual=jax.tree.map(_init_residual, params))


def hard_update(
    target: Target, online: PyTree, step: ArrayLike, *, period_steps: float | Array
) -> Target:
    """Copy the online parameters once per `period_steps` environment steps.

    A copy is made if `step` has reached or passed a multiple of the period since the last call, so
    the period does not depend on the batch size or on the number of calls::

        params = online if step // period_steps > target.step // period_steps else target.params

    Args:
        target: The current target network.
        online: The online parameters, with the structure and shapes of ``target.params``.
        step: The scalar environment step count. Pass it to jitted code as a float. Above 2**24,
            float32 rounding can move a copy by one part in 2**24 of the count, but never repeats
            it.
        period_steps: The positive number of environment steps between copies.

    Returns:
        The updated `Target`.

    References:
        Mnih et al. 2015 (DQN).

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit import targets
        >>> target = targets.init(jnp.array(0.0))
        >>> for step, online in [(6, 1.0), (12, 2.0), (18, 3.0)]:
        ...     target = targets.hard_update(target, jnp.array(online), step, period_steps=10)
        ...     print(step, target.params)
        6 0.0
        12 2.0
        18 2.0
    """
    check_positive(period_steps=period_steps)
    chex.assert_trees_all_equal_shapes(target.params, online)
    step = jnp.asarray(step, jnp.float32)
    period = jnp.asarray(period_steps, jnp.float32)
    chex.assert_rank([step, period], 0)
    should_copy = step // period > target.step // period
    online = jax.tree.map(lambda old, new: new.astype(old.dtype), target.params, online)
    params = optax.tree.where(should_copy, online, target.params)
    return target._replace(params=params, step=step)


def polyak_update(target: Target, online: PyTree, *, tau: float | Array) -> Target:
    """Move the target parameters a fraction `tau` of the way to the online parameters.

    Integer leaves, such as counters, are copied. Unlike `optax.incremental_update`, this uses
    compensated summation, so updates below the precision of the parameters still accumulate::

        params = target.params + tau * (online - target.params)

    Args:
        target: The current target network.
        online: The online parameters, with the structure and shapes of ``target.params``.
        tau: The step size of each call, from 0 to 1.

    Returns:
        The updated `Target`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit import targets
        >>> target = targets.init(jnp.array(0.0))
        >>> print(targets.polyak_update(target, online=jnp.array(8.0), tau=0.25).params)
        2.0
    """
    check_fraction(tau=tau)
    chex.assert_trees_all_equal_shapes(target.params, online)
    has_residual = target.residual is not None
    residual = target.residual if has_residual else jax.tree.map(_init_residual, target.params)
    average_leaf = functools.partial(_average_leaf, tau=tau)
    tree_of_pairs = jax.tree.map(average_leaf, target.params, residual, online)
    params, residual = jax.tree.transpose(
        outer_treedef=jax.tree.structure(target.params),
        inner_treedef=jax.tree.structure((0, 0)),
        pytree_to_transpose=tree_of_pairs,
    )
    return target._replace(params=params, residual=residual if has_residual else None)


def _init_residual(leaf: Array) -> Array:
    if not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return jnp.zeros((), jnp.float32)
    return promote_to_float32(jnp.zeros_like(leaf))


def _average_leaf(
    target: Array, residual: Array, online: Array, *, tau: float | Array
) -> tuple[Array, Array]:
    """Return the Polyak average of one parameter array, and its rounding error."""
    dtype = jnp.result_type(target)
    if not jnp.issubdtype(dtype, jnp.inexact):
        return jnp.array(online, dtype), residual
    target, online, tau = (jnp.asarray(x, residual.dtype) for x in (target, online, tau))
    increment = residual + tau * (online - target - residual)
    average = jnp.where(tau == 1, online, target + increment)
    if dtype != residual.dtype:
        # Round explicitly: XLA may remove a cast to `dtype` that is followed by a cast back.
        precision = jnp.finfo(dtype)
        average = jax.lax.reduce_precision(average, precision.nexp, precision.nmant)
    return average.astype(dtype), increment - (average - target)
