"""Masked arithmetic in which the masked elements may be NaN or infinite.

Multiplying by zero does not remove a NaN, and masking a result leaves the NaN in the gradient. So
these functions mask with `jnp.where`, and apply it to the inputs.
"""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from rlkit._precision import promote_to_float32


def mask_tree(valid: Bool[Array, "*B"] | None, tree: PyTree) -> PyTree:
    """Zero the invalid samples of each ``[*B, ...]`` leaf. A `valid` of None masks nothing."""
    if valid is None:
        return tree

    def mask_leaf(leaf: Array) -> Array:
        chex.assert_equal_shape_prefix([valid, leaf], valid.ndim)
        return jnp.where(_append_axes(valid, leaf.ndim), leaf, jnp.zeros_like(leaf))

    return jax.tree.map(mask_leaf, tree)


def mask_samples(valid: Bool[Array, "*B"] | None, values: Float[Array, "*B"]) -> Float[Array, "*B"]:
    """Zero the invalid entries of `values`, asserting that `valid` has exactly the same shape."""
    if valid is not None:
        chex.assert_equal_shape([values, valid])
    return mask_tree(valid, values)


def replace_masked_non_finite(valid: Bool[Array, "*B"], tree: PyTree) -> PyTree:
    """Replace NaN and infinities in invalid samples with 1, which is safe to log or divide by."""

    def replace_leaf(leaf: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        should_keep = jnp.logical_or(_append_axes(valid, leaf.ndim), jnp.isfinite(leaf))
        return jnp.where(should_keep, leaf, 1)

    return jax.tree.map(replace_leaf, tree)


def apply_to_targets(
    compute_loss: Callable[..., Array], *targets: Array, event_rank: int = 0
) -> Float[Array, "*B"]:
    """Call ``compute_loss(*targets)`` with constant targets, whose NaNs a later mask can remove.

    A sample with a non-finite target has a NaN loss. Its gradient is zero if the caller weights it
    by zero, as `masked_mean` does, and is not finite otherwise.

    Args:
        compute_loss: Returns per-sample losses, shape ``[*B]``.
        *targets: Arrays of shape ``[*B, ...]``, which receive no gradients.
        event_rank: The number of trailing axes in one sample's target.
    """
    targets = jax.lax.stop_gradient(promote_to_float32(targets))
    event_axes = tuple(range(-event_rank, 0))
    finite_masks = [jnp.isfinite(target).all(event_axes) for target in targets]
    is_finite = functools.reduce(jnp.logical_and, finite_masks)
    loss = compute_loss(*mask_tree(is_finite, targets))
    return _restore_nan(loss, is_finite)


@jax.custom_jvp
def _restore_nan(loss: Array, is_finite: Array) -> Array:
    return jnp.where(is_finite, loss, jnp.nan)


@_restore_nan.defjvp
def _restore_nan_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    """Apply an infinite derivative as two finite factors, so that a zero cotangent stays zero."""
    loss, is_finite = primals
    loss_tangent, _ = tangents
    factor = jnp.where(is_finite, 1, jnp.finfo(loss.dtype).max).astype(loss.dtype)
    primal_output = _restore_nan(loss, is_finite)
    # The barrier prevents XLA from folding the two factors into one.
    return primal_output, jax.lax.optimization_barrier(loss_tangent * factor) * factor


def multiply_masked(weight: Array, value: Array) -> Array:
    """Compute ``weight * value``, which is zero wherever `weight` is, even if `value` is NaN."""
    chex.assert_equal_shape([weight, value])
    return weight * jnp.where(weight == 0, 0, value)


def compute_td_target(reward: Array, discount: Array, next_value: Array) -> Array:
    """Compute ``reward + discount * next_value``, ignoring `next_value` at a zero `discount`."""
    chex.assert_equal_shape([reward, discount])
    return reward + multiply_masked(discount, promote_to_float32(next_value))


def gather_actions(values: Float[Array, "..."], action: Int[Array, "*B"], axis: int = -1) -> Array:
    """Index `axis` of `values` with each sample's action. `exploration.DIVERGED` selects NaN."""
    chex.assert_shape(action, values.shape[:axis])
    chex.assert_type(action, int)
    return _take_along_axis(values, _append_axes(action, values.ndim), axis).squeeze(axis)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _take_along_axis(values: Array, index: Array, axis: int) -> Array:
    return jnp.take_along_axis(values, index, axis=axis)


@_take_along_axis.defjvp
def _take_along_axis_jvp(
    axis: int, primals: tuple[Array, Array], tangents: Any
) -> tuple[Array, Array]:
    """Select tangents with a one-hot mask: XLA fuses its transpose, unlike a gather's scatter."""
    values, index = primals
    values_tangent, _ = tangents
    all_indices = jax.lax.broadcasted_iota(jnp.int32, values.shape, axis % values.ndim)
    wrapped_index = jnp.where(index < 0, index.astype(jnp.int32) + values.shape[axis], index)
    is_selected = all_indices == wrapped_index
    primal_output = _take_along_axis(values, index, axis)
    return primal_output, jnp.where(is_selected, values_tangent, 0).sum(axis, keepdims=True)


def _append_axes(array: Array, rank: int) -> Array:
    """Append axes of size 1 until `array` has `rank` axes."""
    return jnp.expand_dims(array, range(array.ndim, rank))
