"""The masked mean of per-sample losses, and its gradient."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from rlkit._independence import PROBE_BATCH_SIZE, SampleAnalysis, analyse_samples
from rlkit._masking import replace_masked_non_finite
from rlkit._microbatching import (
    choose_microbatch_size,
    divide_rounding_up,
    get_gradient_element_limit,
    get_sequence_shape,
    split_microbatches,
)
from rlkit._precision import promote_to_float32
from rlkit._sharding import get_mesh, shard_and_sum

# A batch with fewer elements is not split, which saves tracing the loss a second time.
_MIN_SPLIT_ELEMENTS = 100_000


class _Microbatch(NamedTuple):
    """The arguments of one call of the loss, or of all calls, stacked on a leading axis."""

    samples: tuple[PyTree, ...]
    valid: Array
    loss_kwargs: dict[str, PyTree]


def masked_mean(values: Float[Array, "*B"], valid: Bool[Array, "*B"]) -> Float[Array, ""]:
    """Compute the mean of the valid samples, in float32 or wider.

    `values` receives gradients at the valid samples::

        mean = sum(values[valid]) / max(count(valid), 1)

    With rlkit's losses, a NaN target in an invalid sample does not reach the gradient. For a
    custom loss, `masked_mean_grad` gives the same guarantee.

    Args:
        values: Per-sample values, shape ``[*B]``. Invalid entries may be NaN.
        valid: Mask, shape ``[*B]``.

    Returns:
        A scalar, which is zero if no sample is valid.

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit import losses
        >>> values = jnp.array([1.0, 3.0, jnp.nan])
        >>> print(losses.masked_mean(values, valid=jnp.array([True, True, False])))
        2.0
    """
    chex.assert_equal_shape([values, valid])
    total = jnp.where(valid, promote_to_float32(values), 0).sum()
    return total / jnp.maximum(jnp.count_nonzero(valid), 1)


def masked_mean_grad(
    loss: Callable[..., tuple[Array, PyTree]],
    params: PyTree,
    *batch: PyTree,
    valid: Bool[Array, "*B"],
    state: PyTree = None,
    key: PRNGKeyArray | None = None,
) -> tuple[PyTree, PyTree]:
    """Compute the gradient of a loss's masked mean, and the masked means of its metrics.

    NaN and infinite inputs of invalid samples are ignored::

        sample_losses, sample_metrics = loss(params, *batch)
        grads   = d masked_mean(sample_losses, valid) / d params
        metrics = masked_mean(sample_metrics, valid)

    On the CPU, the gradient of a large batch is accumulated over microbatches, to save time and
    memory. If `valid` is on a mesh of `rlkit.parallel`, the microbatches are distributed
    over its devices. A loss that combines samples (or, with `state`, environments) is detected
    while tracing and receives the whole batch, so the result is the same on every platform.
    Indexing with ``arange(len(x))`` counts as combining samples; `action_value` does not.

    Args:
        loss: ``loss(params, *samples)`` returns one loss per sample, and a pytree of metrics with
            one value per sample. Without `state`, the batch axes are flattened into one.
        params: The pytree to differentiate with respect to.
        *batch: Pytrees of arrays with shapes ``[*B, ...]``.
        valid: Mask, shape ``[*B]``.
        state: The recurrent state before a time-major ``[T, B]`` batch, with shapes ``[B, ...]``.
            `loss` then receives time-major samples and ``state=``. With an empty state, such as
            ``()``, the flattened samples have a time axis of length 1.
        key: If passed, `loss` receives ``key=``, with a different key for each microbatch.

    Returns:
        ``(grads, metrics)``. `grads` has the structure and dtypes of `params`, and each metric is
        a scalar.

    Examples:
        The valid errors are -1 and -3, so the gradient is 2 * (-1 - 3) / 2:

        >>> import jax.numpy as jnp
        >>> from rlkit import losses
        >>> def compute_loss(weight, target):
        ...     error = weight - target
        ...     return error**2, {"error": error}
        >>> target = jnp.array([1.0, 3.0, jnp.nan])
        >>> valid = jnp.array([True, True, False])
        >>> grads, metrics = losses.masked_mean_grad(compute_loss, 0.0, target, valid=valid)
        >>> print(grads, metrics["error"])
        -4.0 -2.0
    """
    sequence_length, sequence_count = get_sequence_shape(batch, valid, state)
    mesh = get_mesh(valid)
    device_count = 1 if mesh is None else mesh.size
    input_elements = max(leaf.size for leaf in jax.tree.leaves((valid, batch)))
    is_large_on_cpu = jax.default_backend() == "cpu" and input_elements >= _MIN_SPLIT_ELEMENTS
    microbatch_size = divide_rounding_up(sequence_count, device_count)
    if is_large_on_cpu or microbatch_size < sequence_count:
        analysis = _analyse_loss(loss, params, batch, valid, state, key)
        if not analysis.is_independent:
            mesh = None
            device_count = 1
            microbatch_size = sequence_count
        elif is_large_on_cpu:
            sequence_elements = max(input_elements // sequence_count, analysis.max_elements)
            microbatch_size = choose_microbatch_size(
                microbatch_size,
                elements_per_sample=sequence_elements,
                max_elements=get_gradient_element_limit(optax.tree.size(params)),
            )

    valid_count = jnp.maximum(jnp.count_nonzero(valid), 1)

    def compute_weighted_means(params: PyTree, microbatch: _Microbatch) -> tuple[Array, PyTree]:
        """Compute one microbatch's terms of the mean loss and of the mean metrics."""
        samples, valid, loss_kwargs = microbatch
        if sequence_length == 1 and state is not None:
            samples, valid = jax.tree.map(lambda x: x[None], (samples, valid))  # The time axis.
        weight = jnp.count_nonzero(valid) / valid_count
        samples = replace_masked_non_finite(valid, samples)
        loss_and_metrics = loss(params, *samples, **loss_kwargs)
        return jax.tree.map(lambda x: weight * masked_mean(x, valid), loss_and_metrics)

    def accumulate_gradients(params: PyTree, microbatches: _Microbatch) -> tuple[PyTree, PyTree]:
        def add_gradient(grad_sum: PyTree, microbatch: _Microbatch) -> tuple[PyTree, PyTree]:
            grads, metrics = jax.grad(compute_weighted_means, has_aux=True)(params, microbatch)
            return jax.tree.map(jnp.add, grad_sum, grads), metrics

        zero_grads = promote_to_float32(jax.tree.map(jnp.zeros_like, params))
        grads, metrics = jax.lax.scan(add_gradient, zero_grads, microbatches)
        return grads, jax.tree.map(jnp.sum, metrics)

    microbatches = _make_microbatches(batch, valid, state, key, microbatch_size, device_count)
    grads, metrics = shard_and_sum(mesh, accumulate_gradients)(params, microbatches)
    grads = jax.tree.map(lambda grad, param: grad.astype(jnp.result_type(param)), grads, params)
    return grads, metrics


def _make_microbatches(
    batch: tuple[PyTree, ...],
    valid: Array,
    state: PyTree,
    key: PRNGKeyArray | None,
    microbatch_size: int,
    device_count: int,
) -> _Microbatch:
    """Stack microbatches, padded with invalid samples to an equal number per device."""
    sequence_length, sequence_count = get_sequence_shape(batch, valid, state)

    def split_leading_axis(x: Array, padding: str = "edge") -> Array:
        padded = split_microbatches(x, microbatch_size * device_count, padding)
        return padded.reshape(-1, microbatch_size, *x.shape[1:])

    def split_samples(x: Array, padding: str = "edge") -> Array:
        if sequence_length > 1:
            batch_major = jnp.swapaxes(x, 0, 1)
            return split_leading_axis(batch_major, padding).swapaxes(1, 2)
        # Reshape, because swapping even an axis of size 1 makes XLA copy the whole batch.
        flattened = jnp.reshape(x, (sequence_count, *x.shape[valid.ndim :]))
        return split_leading_axis(flattened, padding)

    microbatch_valid = split_samples(valid, padding="constant")
    loss_kwargs = {}
    if key is not None:
        loss_kwargs["key"] = jax.random.split(key, len(microbatch_valid))
    if state is not None:
        loss_kwargs["state"] = jax.tree.map(split_leading_axis, state)
    return _Microbatch(jax.tree.map(split_samples, batch), microbatch_valid, loss_kwargs)


def _analyse_loss(
    loss: Callable[..., tuple[Array, PyTree]],
    params: PyTree,
    batch: PyTree,
    valid: Array,
    state: PyTree,
    key: PRNGKeyArray | None,
) -> SampleAnalysis:
    """Trace `loss` on a probe batch, in which a sample is one sequence."""
    sequence_length, _ = get_sequence_shape(batch, valid, state)
    batch_shape = (PROBE_BATCH_SIZE,) if state is None else (sequence_length, PROBE_BATCH_SIZE)

    def make_probe(tree: PyTree, leading_shape: tuple[int, ...], replaced_rank: int) -> PyTree:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(leading_shape + x.shape[replaced_rank:], x.dtype), tree
        )

    def call_loss(params: PyTree, samples: PyTree, loss_kwargs: PyTree) -> tuple[Array, PyTree]:
        return loss(params, *samples, **loss_kwargs)

    loss_kwargs = {} if key is None else {"key": key}
    if state is not None:
        loss_kwargs["state"] = make_probe(state, (PROBE_BATCH_SIZE,), replaced_rank=1)
    samples = make_probe(batch, batch_shape, replaced_rank=valid.ndim)
    return analyse_samples(call_loss, params, samples, loss_kwargs)
