"""Static detection of operations that combine the samples of a batch.

The function is traced with a prime batch size, so an axis indexes samples exactly when that
prime divides its length, even after a reshape. The analysis is conservative: a false report of a
dependence costs the caller only speed.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jaxtyping import PyTree

PROBE_BATCH_SIZE = 1009

_INDEPENDENT_SCOPE = "rlkit_independent_samples"


class SampleAnalysis(NamedTuple):
    """What a function does with the samples of a batch."""

    is_independent: bool  # Each sample's results depend on that sample alone.
    max_elements: int  # One sample's part of the largest array outside the skipped scopes.


def assume_independent_samples() -> AbstractContextManager[Any]:
    """Return a scope that the analysis skips, for code known to treat samples independently."""
    return jax.named_scope(_INDEPENDENT_SCOPE)


def analyse_samples(function: Callable[..., PyTree], *probe_args: PyTree) -> SampleAnalysis:
    """Trace `function` on arrays or `jax.ShapeDtypeStruct`s with `PROBE_BATCH_SIZE` samples."""
    try:
        jaxpr = jax.make_jaxpr(function)(*probe_args)
    except Exception:
        # The function may require its real batch size. Any other error recurs in the real call.
        return SampleAnalysis(is_independent=False, max_elements=0)
    equations = list(_walk_equations(jaxpr))
    outputs = [variable for equation in equations for variable in equation.outvars]
    sizes = [math.prod(_get_shape(output)) for output in outputs if _count_sample_axes(output)]
    return SampleAnalysis(
        is_independent=not any(map(_mixes_samples, equations)),
        max_elements=max(sizes, default=0) // PROBE_BATCH_SIZE,
    )


def _walk_equations(jaxpr: Jaxpr | ClosedJaxpr) -> Iterator[JaxprEqn]:
    for equation in jaxpr.eqns:
        if _INDEPENDENT_SCOPE not in str(equation.source_info.name_stack):
            yield equation
            for inner_jaxpr in _get_inner_jaxprs(equation):
                yield from _walk_equations(inner_jaxpr)


def _get_inner_jaxprs(equation: JaxprEqn) -> list[Jaxpr | ClosedJaxpr]:
    params = jax.tree.leaves(equation.params)
    return [param for param in params if isinstance(param, Jaxpr | ClosedJaxpr)]


def _mixes_samples(equation: JaxprEqn) -> bool:
    """Return whether an output for one sample may depend on other samples or on their number."""
    primitive_name = equation.primitive.name
    literals = [variable.val for variable in equation.invars if isinstance(variable, Literal)]
    if any(_encodes_batch_size(literal) for literal in literals):
        return True
    if primitive_name == "scan":
        return _is_sample_axis(equation.params["length"])

    output_axis_counts = [_count_sample_axes(variable) for variable in equation.outvars]
    if primitive_name == "while" or primitive_name.endswith("callback"):
        return any(output_axis_counts)
    if _get_inner_jaxprs(equation) and not primitive_name.startswith("scatter"):
        return False  # `_walk_equations` visits the inner equations.

    # A reduction or a single index removes the sample axis, and pairing samples adds a second.
    input_axis_count = max(map(_count_sample_axes, equation.invars), default=0)
    if any(count < input_axis_count or count > 1 for count in output_axis_counts):
        return True
    return any(_is_sample_axis(length) for length in _get_traversed_lengths(equation))


def _get_traversed_lengths(equation: JaxprEqn) -> list[int]:
    """Return the lengths of the axes along which an operation moves, sums or counts elements."""
    params = equation.params
    shape = _get_shape((equation.invars or equation.outvars)[0])
    match equation.primitive.name:
        case "cumsum" | "cumprod" | "cummax" | "cummin" | "cumlogsumexp":
            axes = [params["axis"]]
        case "sort" | "iota":
            axes = [params["dimension"]]
        case "rev":
            axes = params["dimensions"]
        case "gather":
            axes = params["dimension_numbers"].start_index_map
        case "conv_general_dilated":
            axes = params["dimension_numbers"].lhs_spec[1:]
        case "pad":
            axes = [i for i, padding in enumerate(params["padding_config"]) if any(padding)]
        case "dynamic_slice":
            axes = [i for i, size in enumerate(params["slice_sizes"]) if size != shape[i]]
        case "dynamic_update_slice":
            update_shape = _get_shape(equation.invars[1])
            axes = [i for i, size in enumerate(update_shape) if size != shape[i]]
        case name if name.startswith("scatter"):
            axes = params["dimension_numbers"].scatter_dims_to_operand_dims
        case name if name.startswith("reduce_window"):
            axes = [i for i, size in enumerate(params["window_dimensions"]) if size > 1]
        case _:
            axes = []
    return [shape[axis] for axis in axes]


def _encodes_batch_size(value: Any) -> bool:
    """Return whether a scalar or its reciprocal is a multiple of the batch size."""
    if np.ndim(value) or not 1e-7 < abs(value) < 1e7:
        return False
    magnitude = float(abs(value))
    multiple = max(magnitude, 1 / magnitude) / PROBE_BATCH_SIZE
    return math.isclose(multiple, round(multiple), rel_tol=1e-6)


def _count_sample_axes(variable: Any) -> int:
    return sum(map(_is_sample_axis, _get_shape(variable)))


def _is_sample_axis(length: int) -> bool:
    return length > 0 and length % PROBE_BATCH_SIZE == 0


def _get_shape(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())
