"""Interval arithmetic for the primitives that have no weights, with one rule for each."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array

from rlkit.robust._jaxprs import evaluate_equation, is_float, is_wide_float
from rlkit.robust._linearity import SUM_PRIMITIVES
from rlkit.robust._tape import Interval, as_interval

type IntervalRule = Callable[[core.JaxprEqn, list[Any]], list[Interval]]

AFFINE_PRIMITIVES = SUM_PRIMITIVES | {"sub", "neg"}

_RESTRICTED_DOMAIN_PRIMITIVES = {"log", "log1p", "sqrt", "rsqrt"}
# Monotone unary functions whose derivative on an interval has its least magnitude at an endpoint.
SMOOTH_PRIMITIVES = _RESTRICTED_DOMAIN_PRIMITIVES | {
    "atan",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "logistic",
    "tanh",
}

_EXTREMUM_PRIMITIVES = {
    "clamp",
    "max",
    "min",
    "reduce_max",
    "reduce_min",
    "reduce_window_max",
    "reduce_window_min",
}
_STEP_PRIMITIVES = {"ceil", "floor", "round", "sign"}
_LOGICAL_PRIMITIVES = {"and", "not", "or"}
# These are non-decreasing in every operand, except for the one in `_DECREASING_OPERAND_INDEX`.
_MONOTONE_PRIMITIVES = (
    AFFINE_PRIMITIVES
    | SMOOTH_PRIMITIVES
    | _EXTREMUM_PRIMITIVES
    | _STEP_PRIMITIVES
    | _LOGICAL_PRIMITIVES
    | {"stop_gradient"}
)
_DECREASING_OPERAND_INDEX = {"sub": 1, "neg": 0, "erfc": 0, "rsqrt": 0, "not": 0}

_BOOLEAN_PRIMITIVES = _LOGICAL_PRIMITIVES | {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
_NEGATED_COMPARISONS = {
    "gt": jnp.less_equal,
    "ge": jnp.less,
    "lt": jnp.greater_equal,
    "le": jnp.greater,
}


def find_interval_rule(eqn: core.JaxprEqn, inputs: list[Any]) -> IntervalRule | None:
    """Return the rule that bounds `eqn`, or None if its primitive and dtypes have none."""
    name = eqn.primitive.name
    if name in _NEGATED_COMPARISONS:
        return _bound_comparison if is_float(eqn.invars[0]) else None
    if name in ("eq", "ne"):
        return _bound_equality
    if name in _BOOLEAN_PRIMITIVES and _is_boolean(eqn.outvars[0]):
        return _bound_monotone
    if not all(map(is_wide_float, eqn.outvars)):
        return None
    if name == "select_n" and isinstance(inputs[0], Interval):
        return _bound_selection
    if name in _MONOTONE_PRIMITIVES:
        return _bound_monotone
    if name in ("abs", "square", "integer_pow"):
        return _bound_power
    if name in ("mul", "div"):
        return _bound_product
    return None


def _is_boolean(var: Any) -> bool:
    return var.aval.dtype == bool


def _bound_monotone(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Interval]:
    """Evaluate a monotone function at the endpoints."""
    name = eqn.primitive.name
    endpoints = [(x.lower, x.upper) for x in map(as_interval, inputs)]
    if name in _DECREASING_OPERAND_INDEX:
        index = _DECREASING_OPERAND_INDEX[name]
        endpoints[index] = endpoints[index][::-1]
    minimising_operands, maximising_operands = zip(*endpoints, strict=True)
    lowers = evaluate_equation(eqn, minimising_operands)
    uppers = evaluate_equation(eqn, maximising_operands)
    if name in _RESTRICTED_DOMAIN_PRIMITIVES:
        return [_enclose_values([*lowers, *uppers])]  # This propagates a NaN to both bounds.
    return list(map(Interval, lowers, uppers))


def _bound_power(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Interval]:
    """Bound a function that is monotone on each side of zero."""
    (x,) = inputs
    points = (x.lower, x.upper, jnp.clip(0, x.lower, x.upper))
    bounds = _enclose_values([evaluate_equation(eqn, [point])[0] for point in points])
    has_negative_exponent = eqn.params.get("y", 1) < 0
    return [_mask_poles(bounds, divisor=x) if has_negative_exponent else bounds]


def _bound_product(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Interval]:
    """Bound a product or a quotient by its values at the four corners."""
    x, y = map(as_interval, inputs)
    corners = [(a, b) for a in (x.lower, x.upper) for b in (y.lower, y.upper)]
    bounds = _enclose_values([evaluate_equation(eqn, corner)[0] for corner in corners])
    if eqn.primitive.name == "div":
        return [_mask_poles(bounds, divisor=y)]
    if x is y:  # A square is non-negative.
        return [Interval(jnp.maximum(bounds.lower, 0), bounds.upper)]
    return [bounds]


def _bound_comparison(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Interval]:
    """Bound an inequality by its results in the worst and the best case."""
    name = eqn.primitive.name
    x, y = map(as_interval, inputs)
    worst_case = (x.lower, y.upper)
    best_case = (x.upper, y.lower)
    if name in ("lt", "le"):
        worst_case, best_case = best_case, worst_case
    # The negated comparison is also false for a NaN bound, so that neither result is certain.
    is_never_true = _NEGATED_COMPARISONS[name](*best_case)
    (is_always_true,) = evaluate_equation(eqn, worst_case)
    return [Interval(is_always_true, ~is_never_true)]


def _bound_equality(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Interval]:
    """Bound ``==`` or ``!=``, which is certain for disjoint intervals and for equal points."""
    x, y = map(as_interval, inputs)
    is_never_equal = (x.upper < y.lower) | (y.upper < x.lower)
    is_always_equal = (x.lower == y.upper) & (x.upper == y.lower)
    if x is y:  # As in `isnan`.
        is_never_equal = jnp.zeros_like(is_never_equal)
        is_always_equal = ~jnp.isnan(x.lower) & ~jnp.isnan(x.upper)
    if eqn.primitive.name == "eq":
        return [Interval(is_always_equal, ~is_never_equal)]
    return [Interval(is_never_equal, ~is_always_equal)]


def _bound_selection(eqn: core.JaxprEqn, inputs: list[Any]) -> list[Interval]:
    """Bound ``select_n``, whose result may be either case where the condition is uncertain."""
    condition, *cases = map(as_interval, inputs)

    def select_both_cases(values: list[Array]) -> list[Array]:
        return [
            evaluate_equation(eqn, [predicate, *values])[0]
            for predicate in (condition.lower, condition.upper)
        ]

    lower = jnp.minimum(*select_both_cases([case.lower for case in cases]))
    upper = jnp.maximum(*select_both_cases([case.upper for case in cases]))
    return [Interval(lower, upper)]


def _enclose_values(values: Sequence[Array]) -> Interval:
    """Return the smallest interval that contains all of `values`."""
    return Interval(functools.reduce(jnp.minimum, values), functools.reduce(jnp.maximum, values))


def _mask_poles(bounds: Interval, divisor: Interval) -> Interval:
    """Set `bounds` to NaN where `divisor` contains zero."""
    has_pole = (divisor.lower <= 0) & (divisor.upper >= 0)
    lower = jnp.where(has_pole, jnp.nan, bounds.lower)
    upper = jnp.where(has_pole, jnp.nan, bounds.upper)
    return Interval(lower, upper)
