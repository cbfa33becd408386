"""The properties that `check_loss` verifies. Each check yields one message per failure."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

type Inputs = dict[str, Array]

_LARGE_INPUT_SCALE = 1e4
_DIRECTION_COUNT = 4
# A large step may cross a non-differentiable point, and a small one amplifies rounding error.
_STEP_SIZES = (1e-2, 1e-3)


class LossUnderTest:
    """A loss, its arguments, and its compiled forms.

    Attributes:
        function: The loss, which takes the entries of `inputs` as keyword arguments.
        inputs: All arguments, by name.
        shared_names: The arguments without a batch axis.
        learned_names: The arguments that must receive gradients.
        batched_inputs: The entries of `inputs` that have a batch axis.
        sample_count: The length of that axis.
        call_jitted: The compiled loss, which takes one dictionary of arguments.
    """

    def __init__(
        self,
        function: Callable[..., Array],
        inputs: Inputs,
        shared_names: list[str],
        learned_names: list[str],
    ) -> None:
        self.function = function
        self.inputs = inputs
        self.shared_names = shared_names
        self.learned_names = learned_names
        self.batched_inputs = {
            name: array for name, array in inputs.items() if name not in shared_names
        }
        self.sample_count = len(next(iter(self.batched_inputs.values())))
        self.call_jitted = jax.jit(lambda inputs: function(**inputs))

        def sum_losses(float_inputs: Inputs, inputs: Inputs) -> Array:
            return self.call_jitted(inputs | float_inputs).sum()

        self._differentiate = jax.jit(jax.grad(sum_losses))

    def compute_gradients(self, inputs: Inputs) -> Inputs:
        """Differentiate the summed loss with respect to each floating-point argument."""
        return self._differentiate(select_floats(inputs), inputs)

    def is_finite_at(self, inputs: Inputs) -> bool:
        """Return whether the loss and the gradients of the learned arguments are all finite."""
        gradients = self.compute_gradients(inputs)
        learned_gradients = [gradients[name] for name in self.learned_names]
        return _are_finite([self.call_jitted(inputs), *learned_gradients])


def collect_failures(loss: LossUnderTest, *, masked_logits: bool) -> list[str]:
    """Run the checks in stages, and return the messages of the first stage that fails."""
    final_stage = [
        _check_broadcasting,
        _check_finite_differences,
        _check_stopped_gradients,
        _check_invalid_samples,
        _check_large_inputs,
    ]
    if masked_logits:
        final_stage.append(_check_masked_logits)
    # Each stage assumes that the earlier stages passed.
    stages = [[_check_output], [_check_compilation], [_check_transformations], final_stage]
    for stage in stages:
        failures = [failure for check in stage for failure in check(loss)]
        if failures:
            return failures
    return []


def _check_output(loss: LossUnderTest) -> Iterator[str]:
    """The result is one finite value per sample."""
    result = loss.function(**loss.inputs)
    actual_shape = getattr(result, "shape", type(result))
    expected_shape = (loss.sample_count,)
    if actual_shape != expected_shape:
        yield f"it must return one loss per sample, shape {expected_shape}; got {actual_shape}"
    elif not _are_finite([result]):
        yield "it is not finite on ordinary inputs; replace log(softmax(x)) with log_softmax(x)"


def _check_compilation(loss: LossUnderTest) -> Iterator[str]:
    """The loss can be traced."""
    try:
        loss.call_jitted(loss.inputs)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        cause = str(error).splitlines()[0]
        yield f"it fails under jit; use jnp.where and jax.numpy, not `if` and NumPy ({cause})"


def _check_transformations(loss: LossUnderTest) -> Iterator[str]:
    """Results agree under jit and vmap, and do not depend on the other samples."""
    result = loss.call_jitted(loss.inputs)
    if not _are_close(result, loss.function(**loss.inputs)):
        yield "it returns a different result under jit, so it reads state outside its arguments"

    # A second batch, in which every sample is a copy of sample 0.
    zero_indices = jnp.zeros(loss.sample_count, int)
    repeated_samples = {name: array[zero_indices] for name, array in loss.batched_inputs.items()}
    repeated_inputs = loss.inputs | repeated_samples
    repeated_result = loss.call_jitted(repeated_inputs)

    stacked_inputs = jax.tree.map(lambda *arrays: jnp.stack(arrays), loss.inputs, repeated_inputs)
    vmapped_results = jax.vmap(loss.call_jitted)(stacked_inputs)
    if not _are_close(vmapped_results, np.stack([result, repeated_result])):
        yield "it returns a different result under vmap"
    if not _are_close(repeated_result[0], result[0]):
        yield (
            "a sample's loss depends on the other samples; look for a (B, 1) array that broadcasts "
            "against a (B,) array"
        )


def _check_broadcasting(loss: LossUnderTest) -> Iterator[str]:
    """An argument with a batch size of 1, or with an extra axis, raises an exception."""
    if len(loss.batched_inputs) == 1:
        return
    broadcast_names = []
    for name, array in loss.batched_inputs.items():
        misshapen_arrays = [array[:1]]
        if array.ndim == 1:
            misshapen_arrays.append(array[:, None])
        if any(_can_trace(loss, {name: misshapen}) for misshapen in misshapen_arrays):
            broadcast_names.append(name)
    if broadcast_names:
        yield (
            f"it broadcasts {_format_names(broadcast_names)} silently, for a batch size of 1 or an "
            "extra axis; reject those shapes with chex.assert_shape"
        )


def _can_trace(loss: LossUnderTest, overrides: Inputs) -> bool:
    try:
        with jax.numpy_rank_promotion("allow"):
            jax.eval_shape(lambda inputs: loss.function(**inputs), loss.inputs | overrides)
    except (AssertionError, ValueError, TypeError, IndexError):
        return False
    return True


def _check_finite_differences(loss: LossUnderTest) -> Iterator[str]:
    """Each learned argument has a non-zero gradient that matches finite differences."""
    gradients = loss.compute_gradients(loss.inputs)
    for name in loss.learned_names:
        gradient = np.asarray(gradients[name])
        if not gradient.any():
            yield f"`{name}` receives no gradient"
        elif not _matches_finite_differences(loss, name, gradient):
            yield (
                f"the gradient of `{name}` does not match finite differences; if a stop_gradient "
                "causes this by design, pass the stopped value as a separate argument"
            )


def _matches_finite_differences(loss: LossUnderTest, name: str, gradient: np.ndarray) -> bool:
    """Return whether every sample's derivative matches along at least half of the directions."""
    point = np.asarray(loss.inputs[name])
    rng = np.random.default_rng(0)
    directions = rng.normal(size=(_DIRECTION_COUNT, *point.shape)).astype(point.dtype)
    # A shared argument has one derivative per direction: that of the sum over the samples.
    derivative_count = 1 if name in loss.shared_names else loss.sample_count

    def sum_per_derivative(terms: np.ndarray) -> np.ndarray:
        return terms.reshape(_DIRECTION_COUNT, derivative_count, -1).sum(-1)

    def evaluate_at_offset(step_size: float) -> np.ndarray:
        points = [point + step_size * direction for direction in directions]
        return np.array([loss.call_jitted(loss.inputs | {name: x}) for x in points])

    analytic = sum_per_derivative(directions * gradient)
    matches = np.zeros(analytic.shape, bool)
    for step_size in _STEP_SIZES:
        forward_losses = evaluate_at_offset(step_size)
        backward_losses = evaluate_at_offset(-step_size)
        numerical = sum_per_derivative(forward_losses - backward_losses) / (2 * step_size)
        rounding_error = 1e-6 * sum_per_derivative(1 + abs(forward_losses)) / step_size
        matches |= abs(numerical - analytic) <= 0.01 * abs(analytic) + rounding_error
    return bool((matches.mean(0) >= 0.5).all())


def _check_stopped_gradients(loss: LossUnderTest) -> Iterator[str]:
    """Only the learned arguments receive gradients."""
    gradients = loss.compute_gradients(loss.inputs)
    leaking_names = [
        name
        for name in select_floats(loss.inputs)
        if name not in loss.learned_names and gradients[name].any()
    ]
    if leaking_names:
        yield (
            f"gradients flow into {_format_names(leaking_names)}; use stop_gradient, or list the "
            "argument in `learned`"
        )


def _check_invalid_samples(loss: LossUnderTest) -> Iterator[str]:
    """With a `valid` argument, invalid samples have zero loss and gradient, even if NaN."""
    if "valid" not in loss.inputs:
        return
    invalid = ~np.asarray(loss.inputs["valid"])
    float_inputs = select_floats(loss.batched_inputs)
    nan_inputs = {name: array.at[invalid].set(jnp.nan) for name, array in float_inputs.items()}
    message = "samples that are not `valid` have a loss or a gradient"
    if not _ignores_invalid_samples(loss, loss.inputs, invalid):
        yield message
    elif not _ignores_invalid_samples(loss, loss.inputs | nan_inputs, invalid):
        yield f"{message} when they contain NaN; mask the inputs with jnp.where"


def _ignores_invalid_samples(loss: LossUnderTest, inputs: Inputs, invalid: np.ndarray) -> bool:
    gradients = loss.compute_gradients(inputs)
    learned_gradients = {name: gradients[name] for name in loss.learned_names}
    # Run eagerly, because XLA may or may not rewrite a product with the mask as a selection.
    sample_losses = loss.function(**inputs)
    sample_gradients = [
        gradient for name, gradient in learned_gradients.items() if name in loss.batched_inputs
    ]
    if any(result[invalid].any() for result in [sample_losses, *sample_gradients]):
        return False
    return _are_finite([sample_losses, *learned_gradients.values()])


def _check_large_inputs(loss: LossUnderTest) -> Iterator[str]:
    """The loss and its gradient stay finite for large network outputs."""
    for name, array in select_floats(loss.batched_inputs).items():
        is_action_value = name == "q" or name.endswith("_q")
        is_network_output = name in loss.learned_names or "logits" in name or is_action_value
        if not is_network_output:
            continue
        if not loss.is_finite_at(loss.inputs | {name: array * _LARGE_INPUT_SCALE}):
            yield (
                f"it or its gradient is not finite when `{name}` is near "
                f"{_LARGE_INPUT_SCALE:,.0f}; use jax.nn.log_softmax and logsumexp, not log and exp"
            )


def _check_masked_logits(loss: LossUnderTest) -> Iterator[str]:
    """The loss and its gradient stay finite when an action that was not taken is masked."""
    masked_logits = {}
    for name, logits in select_floats(loss.batched_inputs).items():
        if "logits" not in name or logits.ndim != 2 or logits.shape[1] <= 1:
            continue
        action_name = "next_action" if name.startswith("next_") else "action"
        action = loss.batched_inputs.get(action_name)
        if action is None or action.ndim != 1 or is_float(action):
            action = jnp.zeros(loss.sample_count, int)
        masked_action = (action + 1) % logits.shape[1]
        masked_logits[name] = logits.at[jnp.arange(loss.sample_count), masked_action].set(-jnp.inf)
    if masked_logits and not loss.is_finite_at(loss.inputs | masked_logits):
        yield (
            f"it or its gradient is not finite when an entry of {_format_names(masked_logits)} is "
            "-inf, which masks an action; write p * jnp.where(p == 0, 0, log_p), or pass "
            "masked_logits=False"
        )


def select_floats(inputs: Inputs) -> Inputs:
    return {name: array for name, array in inputs.items() if is_float(array)}


def is_float(value: Any) -> bool:
    if hasattr(value, "dtype"):
        return jnp.issubdtype(value.dtype, jnp.floating)
    return isinstance(value, float)


def _are_finite(arrays: Iterable[ArrayLike]) -> bool:
    return all(np.isfinite(np.asarray(array)).all() for array in arrays)


def _are_close(actual: Any, expected: Any) -> bool:
    return np.allclose(actual, expected, rtol=1e-3, atol=1e-5)


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
