"""A static proof that an equation is linear, so that bounds can evaluate it without inlining it.

A convolution is a branch on the platform, with custom derivatives on the CPU. Evaluating it as one
operation keeps it fast. That is sound if each output is a sum of terms that are each one input
times some weights, because then |f(x, w)| <= f(|x|, |w|).
The proof reads only the primal computation, as does CROWN when it transposes the operation.
"""

import enum
import itertools
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from rlkit.robust._jaxprs import CALL_PRIMITIVES, is_float, is_wide_float

# Each output is a sum of elements of the floating-point operands. Any other operands are indices.
SUM_PRIMITIVES = {
    "add",
    "add_any",
    "broadcast_in_dim",
    "concatenate",
    "convert_element_type",
    "copy",
    "cumsum",
    "dynamic_slice",
    "dynamic_update_slice",
    "gather",
    "name",
    "optimization_barrier",
    "pad",
    "reduce_sum",
    "reduce_window_sum",
    "reshape",
    "rev",
    "select_n",
    "slice",
    "split",
    "squeeze",
    "stack",
    "tile",
    "transpose",
    "unstack",
}
PRODUCT_PRIMITIVES = {"conv_general_dilated", "dot_general", "mul"}


class _Kind(enum.Enum):
    """The abstract value of a jaxpr variable."""

    INPUT = enum.auto()  # A sum of terms that each contain exactly one input.
    WEIGHT = enum.auto()  # A sum of products of weights.
    ZERO = enum.auto()
    CONSTANT = enum.auto()  # It depends on neither inputs nor weights.
    UNKNOWN = enum.auto()


def is_linear(eqn: core.JaxprEqn, is_input: Sequence[bool]) -> bool:
    """Return whether `eqn` is such a sum of the marked operands. The other floats are weights."""
    if not all(map(is_float, itertools.compress(eqn.invars, is_input))):
        return False
    kinds = list(map(_classify_operand, eqn.invars, is_input))
    return set(_infer_output_kinds(eqn, kinds)) == {_Kind.INPUT}


def _classify_operand(var: Any, is_input: bool) -> _Kind:
    if is_input:
        return _Kind.INPUT
    return _Kind.WEIGHT if is_float(var) else _Kind.CONSTANT


def _infer_output_kinds(eqn: core.JaxprEqn, kinds: list[_Kind]) -> list[_Kind]:
    """Return the kind of each output of `eqn`, from the `kinds` of its operands."""
    name = eqn.primitive.name
    if name == "stop_gradient":
        return kinds
    if name in CALL_PRIMITIVES or name in ("cond", "scan"):
        return _infer_nested_kinds(eqn, kinds)
    return [_infer_primitive_kind(eqn, kinds)] * len(eqn.outvars)


def _infer_primitive_kind(eqn: core.JaxprEqn, kinds: list[_Kind]) -> _Kind:
    """Return the kind of the outputs of an equation that has no nested jaxpr to analyse."""
    name = eqn.primitive.name
    distinct_kinds = set(kinds)
    if eqn.params.get("fill_value") is not None:
        return _Kind.UNKNOWN
    if name in SUM_PRIMITIVES and distinct_kinds == {_Kind.ZERO}:
        return _Kind.ZERO
    if distinct_kinds <= {_Kind.ZERO, _Kind.CONSTANT}:
        return _Kind.CONSTANT
    if not all(map(is_wide_float, eqn.outvars)):
        return _Kind.UNKNOWN
    if name in PRODUCT_PRIMITIVES and distinct_kinds == {_Kind.INPUT, _Kind.WEIGHT}:
        return _Kind.INPUT
    if name in SUM_PRIMITIVES and _Kind.UNKNOWN not in distinct_kinds:
        term_kinds = [kind for kind, var in zip(kinds, eqn.invars, strict=True) if is_float(var)]
        return _infer_sum_kind(term_kinds)
    return _Kind.UNKNOWN


def _infer_nested_kinds(eqn: core.JaxprEqn, kinds: list[_Kind]) -> list[_Kind]:
    """Return the kinds of the outputs of a call, a ``cond`` or a ``scan``."""
    unknown = [_Kind.UNKNOWN] * len(eqn.outvars)
    bodies = list(core.jaxprs_in_params(eqn.params))
    if eqn.primitive.name == "cond":
        index_kind, *kinds = kinds
        if index_kind is _Kind.UNKNOWN:
            return unknown
    if eqn.primitive.name == "scan" and _has_carry(eqn, bodies[0]):
        return unknown
    branch_outputs = [_infer_jaxpr_kinds(body, kinds) for body in bodies]
    return [
        alternatives[0] if len(set(alternatives)) == 1 else _infer_sum_kind(alternatives)
        for alternatives in zip(*branch_outputs, strict=True)
    ]


def _has_carry(scan_eqn: core.JaxprEqn, body: core.Jaxpr) -> bool:
    """Return whether a ``scan`` has a carry, which is an output that is not stacked."""
    return any(
        _get_shape(scan_output) == _get_shape(body_output)
        for scan_output, body_output in zip(scan_eqn.outvars, body.outvars, strict=True)
    )


def _infer_jaxpr_kinds(jaxpr: core.Jaxpr, input_kinds: list[_Kind]) -> list[_Kind]:
    kinds = dict(zip(jaxpr.invars, input_kinds, strict=True))

    def get_kind(var: Any) -> _Kind:
        if isinstance(var, core.Literal):
            return _Kind.ZERO if not _get_shape(var) and var.val == 0 else _Kind.CONSTANT
        return kinds.get(var, _Kind.CONSTANT)

    for eqn in jaxpr.eqns:
        output_kinds = _infer_output_kinds(eqn, [get_kind(var) for var in eqn.invars])
        kinds.update(zip(eqn.outvars, output_kinds, strict=True))
    return [get_kind(var) for var in jaxpr.outvars]


def _infer_sum_kind(term_kinds: Sequence[_Kind]) -> _Kind:
    """Return the kind that all non-zero terms share, or UNKNOWN."""
    distinct_kinds = set(term_kinds) - {_Kind.ZERO}
    return distinct_kinds.pop() if len(distinct_kinds) == 1 else _Kind.UNKNOWN


def _get_shape(var: Any) -> tuple[int, ...]:
    return var.aval.shape
