"""Evaluation of jaxprs one equation at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array

# Each of these evaluates its one nested jaxpr on its operands.
CALL_PRIMITIVES = {"jit", "eval_jaxpr", "remat2", "custom_jvp_call", "custom_vjp_call"}

type EquationRule = Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]


def interpret_jaxpr(jaxpr: core.Jaxpr, inputs: Sequence[Any], rule: EquationRule) -> list[Any]:
    """Return the outputs of `jaxpr`, computing each equation by ``rule(eqn, operands)``."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *inputs], strict=True))

    def read_value(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else values[var]

    for eqn in jaxpr.eqns:
        outputs = rule(eqn, [read_value(var) for var in eqn.invars])
        values.update(zip(eqn.outvars, outputs, strict=True))
    return [read_value(var) for var in jaxpr.outvars]


def get_body(eqn: core.JaxprEqn) -> core.Jaxpr:
    """Return the nested jaxpr of an equation whose primitive is in `CALL_PRIMITIVES`."""
    (body,) = core.jaxprs_in_params(eqn.params)
    return body


def is_float(var: Any) -> bool:
    """Return whether a jaxpr variable has a floating-point dtype."""
    return jnp.issubdtype(var.aval.dtype, jnp.floating)


def is_wide_float(var: Any) -> bool:
    """Return whether `var` is float32 or float64, whose rounding error the bounds can ignore."""
    return var.aval.dtype in (jnp.float32, jnp.float64)


def evaluate_equation(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Array]:
    """Apply the primitive of `eqn` to `operands`, and return a list of its outputs."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def evaluate_primal(
    eqn: core.JaxprEqn, operands: Sequence[Any], *, highest_precision: bool
) -> list[Array]:
    """Evaluate `eqn` with every custom derivative and `stop_gradient` removed, at any depth.

    The derivative of the result is then the true derivative of its values. With
    `highest_precision`, matrix products and convolutions do not round their operands.
    """
    name = eqn.primitive.name
    rule = functools.partial(evaluate_primal, highest_precision=highest_precision)
    if name == "stop_gradient":
        return list(operands)
    if name in CALL_PRIMITIVES - {"jit"}:
        return interpret_jaxpr(get_body(eqn), operands, rule)

    def retrace_param(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(retrace_param, param))
        if not isinstance(param, core.Jaxpr):
            return param
        avals = [var.aval for var in param.invars]
        return jax.make_jaxpr(lambda *inputs: interpret_jaxpr(param, inputs, rule))(*avals)

    params = {key: retrace_param(param) for key, param in eqn.params.items()}
    if highest_precision and "precision" in params:
        params["precision"] = (jax.lax.Precision.HIGHEST,) * 2
    return evaluate_equation(eqn.replace(params=params), operands)
