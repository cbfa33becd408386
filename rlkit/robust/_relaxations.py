"""Linear relaxations: lower and upper linear bounds on an elementwise operation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rlkit.robust._interval_rules import SMOOTH_PRIMITIVES
from rlkit.robust._jaxprs import evaluate_equation
from rlkit.robust._tape import Interval, Step


class Line(NamedTuple):
    """An affine function, with a slope for each of a step's `float_intervals`."""

    slopes: list[Array]
    intercept: Array


class Relaxation(NamedTuple):
    """Lines that bound a step's output everywhere within its input intervals."""

    lower: Line
    upper: Line


def relax_step(step: Step) -> Relaxation | None:
    """Return the linear relaxation of `step`, or None if its primitive has none."""
    name = step.primitive_name
    if name in SMOOTH_PRIMITIVES:
        return _relax_smooth(step)
    if name in ("max", "min") and len(step.float_intervals) == 1:
        return _relax_threshold(step)
    if name in ("abs", "square"):
        return _relax_convex(step)
    if name == "mul" and len(step.float_intervals) == 2:
        return _relax_product(step)
    if name == "select_n":
        return _relax_selection(step)
    return None


def _relax_smooth(step: Step) -> Relaxation:
    """Bound a smooth monotone function by parallel lines with its smallest slope.

    The function minus that line is still monotone, so it is extreme at the endpoints.
    """
    (x,) = step.inputs
    left_value, left_slope = _compute_value_and_slope(step, x.lower)
    right_value, right_slope = _compute_value_and_slope(step, x.upper)
    slope = jnp.where(jnp.abs(left_slope) < jnp.abs(right_slope), left_slope, right_slope)
    left_intercept = left_value - slope * x.lower
    right_intercept = right_value - slope * x.upper
    return Relaxation(
        lower=Line([slope], jnp.minimum(left_intercept, right_intercept)),
        upper=Line([slope], jnp.maximum(left_intercept, right_intercept)),
    )


def _relax_threshold(step: Step) -> Relaxation:
    """Bound a maximum or minimum with a constant, such as a ReLU.

    One bound is the chord. The other is the linear piece that covers more of the interval.
    """
    (x,) = step.float_intervals
    (y,) = step.outputs
    (threshold,) = (value for value in step.inputs if value is not x)
    is_max = step.primitive_name == "max"

    is_active = x.centre > threshold if is_max else x.centre < threshold
    piece_slope = is_active.astype(y.lower.dtype)
    piece = Line([piece_slope], jnp.where(is_active, 0, threshold))

    is_unstable = (x.lower < threshold) & (threshold < x.upper)
    unstable_slope = (y.upper - y.lower) / jnp.where(is_unstable, x.upper - x.lower, 1)
    chord_slope = jnp.where(is_unstable, unstable_slope, piece_slope)
    chord = Line([chord_slope], y.lower - chord_slope * x.lower)
    return Relaxation(lower=piece, upper=chord) if is_max else Relaxation(lower=chord, upper=piece)


def _relax_convex(step: Step) -> Relaxation:
    """Bound a convex function by its tangent at the centre and its chord."""
    (x,) = step.inputs
    centre_value, tangent_slope = _compute_value_and_slope(step, x.centre)
    (left_value,) = evaluate_equation(step.eqn, [x.lower])
    (right_value,) = evaluate_equation(step.eqn, [x.upper])
    has_width = x.lower < x.upper
    chord_slope = (right_value - left_value) / jnp.where(has_width, x.upper - x.lower, 1)
    chord_slope = jnp.where(has_width, chord_slope, tangent_slope)
    return Relaxation(
        lower=Line([tangent_slope], centre_value - tangent_slope * x.centre),
        upper=Line([chord_slope], left_value - chord_slope * x.lower),
    )


def _relax_product(step: Step) -> Relaxation:
    """Bound a product by its tangent plane at the centres, offset by the product of the radii."""
    x, y = step.inputs
    slopes = [y.centre, x.centre]
    intercept = -x.centre * y.centre
    max_error = x.radius * y.radius
    return Relaxation(
        lower=Line(slopes, intercept - max_error), upper=Line(slopes, intercept + max_error)
    )


def _relax_selection(step: Step) -> Relaxation:
    """Use the selected case where the condition is certain, and the output's interval elsewhere."""
    condition, *cases = step.inputs
    (y,) = step.outputs
    slopes = []
    lower_intercept = y.lower
    upper_intercept = y.upper
    # `select_n` returns its first case where the condition is false.
    for case, is_selected in zip(cases, (~condition.upper, condition.lower), strict=True):
        if isinstance(case, Interval):
            slopes.append(is_selected.astype(y.lower.dtype))
            lower_intercept = jnp.where(is_selected, 0, lower_intercept)
            upper_intercept = jnp.where(is_selected, 0, upper_intercept)
    return Relaxation(lower=Line(slopes, lower_intercept), upper=Line(slopes, upper_intercept))


def _compute_value_and_slope(step: Step, x: Array) -> tuple[Array, Array]:
    """Return the value and the derivative of a unary primitive at `x`."""
    return jax.jvp(lambda x: evaluate_equation(step.eqn, [x])[0], (x,), (jnp.ones_like(x),))
