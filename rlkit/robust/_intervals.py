"""Interval bound propagation through a jaxpr.

Only equations that depend on the observation need a rule. One without a rule raises `ConfigError`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util
from jaxtyping import Array, PyTree

from rlkit.errors import ConfigError
from rlkit.robust._interval_rules import AFFINE_PRIMITIVES, find_interval_rule
from rlkit.robust._jaxprs import (
    CALL_PRIMITIVES,
    evaluate_equation,
    evaluate_primal,
    get_body,
    interpret_jaxpr,
    is_float,
    is_wide_float,
)
from rlkit.robust._linearity import PRODUCT_PRIMITIVES, is_linear
from rlkit.robust._precision import compute_relative_error
from rlkit.robust._tape import Interval, Step, Tape, as_interval


def propagate_intervals(function: Callable[..., PyTree], *inputs: Any, tape: Tape) -> PyTree:
    """Return an `Interval` for each output of `function`, and append each step to `tape`.

    Each of `inputs` is an `Interval` or a constant array.
    """
    example_inputs = [x.lower if isinstance(x, Interval) else x for x in inputs]
    jaxpr, output_shapes = jax.make_jaxpr(function, return_shape=True)(*example_inputs)
    outputs = interpret_jaxpr(jaxpr, inputs, functools.partial(_bound_equation, tape=tape))
    intervals = [as_interval(output) for output in outputs]
    return jax.tree.unflatten(jax.tree.structure(output_shapes), intervals)


def _bound_equation(eqn: core.JaxprEqn, inputs: list[Any], tape: Tape) -> list[Any]:
    """Return the outputs of `eqn`: intervals if any input is an interval, otherwise arrays."""
    name = eqn.primitive.name
    is_interval = [isinstance(x, Interval) for x in inputs]
    if not any(is_interval):
        return evaluate_equation(eqn, inputs)
    if name == "select_n":
        operands = _match_leaky_relu(inputs, tape)
        if operands is not None:
            return [propagate_intervals(_compute_leaky_relu, *operands, tape=tape)]

    has_wide_outputs = all(map(is_wide_float, eqn.outvars))
    if has_wide_outputs and _is_weighted_sum(eqn, is_interval):
        step = _bound_weighted_sum(eqn, inputs, tape)
    elif name in CALL_PRIMITIVES:
        return interpret_jaxpr(get_body(eqn), inputs, functools.partial(_bound_equation, tape=tape))
    elif rule := find_interval_rule(eqn, inputs):
        step = Step(eqn, inputs, rule(eqn, inputs))
        has_boolean_interval = len(step.float_intervals) < sum(is_interval)
        step = step._replace(is_affine=name in AFFINE_PRIMITIVES and not has_boolean_interval)
    elif has_wide_outputs and name in PRODUCT_PRIMITIVES and all(is_interval):
        step = _bound_bilinear(eqn, inputs, tape)
    else:
        raise ConfigError(
            f"cannot bound the operation '{name}' (output {eqn.outvars[0].aval.str_short()}) at "
            f"{source_info_util.summarize(eqn.source_info)}: bounds support feedforward layers and "
            "activations in float32 or float64"
        )
    tape.steps.append(step)
    return step.outputs


def _is_weighted_sum(eqn: core.JaxprEqn, is_interval: list[bool]) -> bool:
    """Return whether `_bound_weighted_sum` should bound `eqn`."""
    name = eqn.primitive.name
    if name == "div":
        return not is_interval[1]
    if name in AFFINE_PRIMITIVES or name in ("jit", "stop_gradient"):
        return False
    return is_linear(eqn, is_interval)


def _bound_weighted_sum(eqn: core.JaxprEqn, inputs: list[Any], tape: Tape) -> Step:
    """Apply the weights to the centres, and the weights' magnitudes to the radii."""
    centres = []
    radii = []
    magnitudes = []
    for var, x in zip(eqn.invars, inputs, strict=True):
        if isinstance(x, Interval):
            centres.append(x.centre)
            radii.append(x.radius)
            magnitudes.append(_compute_magnitude(x))
        else:
            weight_magnitude = jnp.abs(x) if is_float(var) else x  # Integers are indices.
            centres.append(x)
            radii.append(weight_magnitude)
            magnitudes.append(weight_magnitude)

    evaluate, relative_error = _select_precision(eqn, tape)
    output_radii = evaluate(radii)
    rounding_errors = []
    if relative_error:
        rounding_errors = [relative_error * magnitude for magnitude in evaluate(magnitudes)]
        output_radii = list(map(jnp.add, output_radii, rounding_errors))
    outputs = [
        Interval(centre - radius, centre + radius)
        for centre, radius in zip(evaluate(centres), output_radii, strict=True)
    ]
    return Step(eqn, inputs, outputs, is_affine=True, rounding_errors=rounding_errors)


def _bound_bilinear(eqn: core.JaxprEqn, inputs: list[Any], tape: Tape) -> Step:
    """Bound a matrix product of two intervals, as in attention."""
    x, y = inputs
    evaluate, relative_error = _select_precision(eqn, tape)
    (centre,) = evaluate([x.centre, y.centre])
    x_uncertainty = x.radius + relative_error * _compute_magnitude(x)
    (x_error,) = evaluate([x_uncertainty, _compute_magnitude(y)])
    (y_error,) = evaluate([jnp.abs(x.centre), y.radius])
    return Step(eqn, inputs, [Interval(centre - x_error - y_error, centre + x_error + y_error)])


def _select_precision(
    eqn: core.JaxprEqn, tape: Tape
) -> tuple[Callable[[list[Any]], list[Array]], float]:
    """Return the function that evaluates `eqn` for bounds, and their relative error."""
    relative_error = compute_relative_error(eqn) if tape.covers_rounding else 0.0
    if relative_error:
        return functools.partial(evaluate_primal, eqn, highest_precision=True), relative_error
    return functools.partial(evaluate_equation, eqn), 0.0


def _compute_magnitude(x: Interval) -> Array:
    return jnp.maximum(-x.lower, x.upper)


def _match_leaky_relu(inputs: list[Any], tape: Tape) -> tuple[Interval, Any] | None:
    """Return ``(x, slope)`` if a selection is ``where(x >= 0, x, slope * x)``, slope constant."""
    if not all(isinstance(value, Interval) for value in inputs):
        return None
    condition, scaled_x, x = inputs

    comparison = tape.find_producer(condition)
    if comparison is None or comparison.primitive_name not in ("ge", "gt"):
        return None
    if comparison.inputs[0] is not x or not _is_zero_literal(comparison.eqn.invars[1]):
        return None

    product = tape.find_producer(scaled_x)
    if product is None or product.primitive_name != "mul" or product.float_intervals != [x]:
        return None
    (slope,) = (value for value in product.inputs if value is not x)
    return x, slope


def _is_zero_literal(var: Any) -> bool:
    return isinstance(var, core.Literal) and np.ndim(var.val) == 0 and var.val == 0


def _compute_leaky_relu(x: Array, slope: Array) -> Array:
    """Compute a leaky ReLU in a form that has tighter bounds than a selection."""
    return slope * x + (1 - slope) * jnp.maximum(x, 0)
