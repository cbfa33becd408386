"""Recognition of `convolve` in a jaxpr, so that CROWN can use its fast transpose.

No derivative in a jaxpr is trusted. An equation is replaced by a call of `convolve` only if it has
the same primal computation as that call, operation for operation.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jaxtyping import Array

from rlkit.networks.kernels.convolution import convolve
from rlkit.robust._jaxprs import CALL_PRIMITIVES, get_body, interpret_jaxpr


def match_convolution(eqn: core.JaxprEqn) -> Callable[[list[Any]], list[Array]] | None:
    """Return a function of the operands of `eqn` that calls `convolve`, or None if they differ."""
    # `convolve` traces to a platform-dependent `cond` of (platform index, images, kernel).
    if not eqn.params.get("branches_platforms") or len(eqn.invars) != 3:
        return None
    default_eqns = eqn.params["branches"][-1].eqns
    if not default_eqns or default_eqns[-1].primitive.name != "conv_general_dilated":
        return None
    conv_params = default_eqns[-1].params
    avals: list[Any] = [var.aval for var in eqn.invars]
    _, images, kernel = avals
    if images.ndim != 4 or kernel.ndim != 4:
        return None
    candidate = functools.partial(
        convolve,
        stride=conv_params["window_strides"][0],
        padding="SAME" if np.any(conv_params["padding"]) else "VALID",
        channels_first=conv_params["dimension_numbers"].lhs_spec[1] == 1,
    )
    try:
        candidate_eqn = jax.make_jaxpr(candidate)(images, kernel).eqns[-1]
    except (
        TypeError,
        ValueError,
    ):  # The operands of another function may have incompatible shapes.
        return None
    node_ids: dict[Hashable, _NodeId] = {}
    if _describe_params(eqn, node_ids) != _describe_params(candidate_eqn, node_ids):
        return None
    return lambda operands: [candidate(*operands[1:])]


class _NodeId(int):
    """A value number: equal ids denote the same operations on the same inputs."""


def _describe_params(eqn: core.JaxprEqn, node_ids: dict[Hashable, _NodeId]) -> Hashable:
    """Return the parameters of `eqn`, with each nested jaxpr replaced by the ids of its outputs."""

    def describe_param(param: Any) -> Hashable:
        if type(param) is tuple:
            return tuple(map(describe_param, param))
        if not isinstance(param, core.Jaxpr):
            return param
        inputs = [_intern_node(("input", index), node_ids) for index in range(len(param.invars))]
        rule = functools.partial(_assign_output_ids, node_ids=node_ids)
        outputs = interpret_jaxpr(param, inputs, rule)
        return tuple(map(_describe_value, outputs))

    return tuple((name, describe_param(param)) for name, param in sorted(eqn.params.items()))


def _assign_output_ids(
    eqn: core.JaxprEqn, operands: list[Any], node_ids: dict[Hashable, _NodeId]
) -> list[Any]:
    """Return an id for each output of `eqn`, inlining calls."""
    if eqn.primitive.name in CALL_PRIMITIVES:
        rule = functools.partial(_assign_output_ids, node_ids=node_ids)
        return interpret_jaxpr(get_body(eqn), operands, rule)
    node = eqn.primitive, _describe_params(eqn, node_ids), tuple(map(_describe_value, operands))
    return [_intern_node((node, index), node_ids) for index in range(len(eqn.outvars))]


def _describe_value(value: Any) -> Hashable:
    if isinstance(value, _NodeId):
        return value
    constant = np.asarray(value)
    return constant.dtype, constant.shape, constant.tobytes()


def _intern_node(node: Hashable, node_ids: dict[Hashable, _NodeId]) -> _NodeId:
    return node_ids.setdefault(node, _NodeId(len(node_ids)))
