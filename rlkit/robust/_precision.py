"""The rounding error of matrix products and convolutions at reduced precision.

Accelerators round float32 operands to TF32 or bfloat16 before they multiply them. If each
operand has a relative error of at most u, a sum of products changes by at most (1 + u)**2 - 1 times
the sum of the products' magnitudes.
"""

import math
from typing import Any

import jax
from jax.extend import core
from jax.lax import DotAlgorithmPreset, Precision

from rlkit.errors import ConfigError
from rlkit.robust._jaxprs import interpret_jaxpr
from rlkit.robust._linearity import PRODUCT_PRIMITIVES

_TF32_ROUNDOFF = 2.0**-10  # 10 fraction bits, which tensor cores may truncate to.
_BFLOAT16_ROUNDOFF = 2.0**-8  # 7 fraction bits, rounded to nearest.

_PLATFORM_ROUNDOFFS = {"cpu": 0.0, "gpu": _TF32_ROUNDOFF}
# A precision that is set explicitly counts as the coarsest format that any platform uses for it.
_PRECISION_ROUNDOFFS: dict[Any, float] = {
    Precision.DEFAULT: _BFLOAT16_ROUNDOFF,
    Precision.HIGH: _TF32_ROUNDOFF,
    Precision.HIGHEST: 0.0,
    DotAlgorithmPreset.DEFAULT: _BFLOAT16_ROUNDOFF,
    DotAlgorithmPreset.BF16_BF16_F32: _BFLOAT16_ROUNDOFF,
    DotAlgorithmPreset.BF16_BF16_F32_X3: _TF32_ROUNDOFF,
    DotAlgorithmPreset.BF16_BF16_F32_X6: 0.0,
    DotAlgorithmPreset.BF16_BF16_F32_X9: 0.0,
    DotAlgorithmPreset.TF32_TF32_F32: _TF32_ROUNDOFF,
    DotAlgorithmPreset.TF32_TF32_F32_X3: _TF32_ROUNDOFF,
    DotAlgorithmPreset.F32_F32_F32: 0.0,
    DotAlgorithmPreset.F64_F64_F64: 0.0,
}


class _GrowthFactor(float):
    """The largest factor by which rounding can have multiplied one term of a value."""


def compute_relative_error(eqn: core.JaxprEqn) -> float:
    """Bound the rounding error of a sum of products, relative to the sum of their magnitudes."""
    unrounded_operands = [None] * len(eqn.invars)
    return max(_propagate_growth(eqn, unrounded_operands)) - 1


def _propagate_growth(eqn: core.JaxprEqn, operands: list[Any]) -> list[_GrowthFactor]:
    bodies = list(core.jaxprs_in_params(eqn.params))
    if bodies:
        inputs = operands[1:] if eqn.primitive.name == "cond" else operands
        branches = [interpret_jaxpr(body, inputs, _propagate_growth) for body in bodies]
        return [
            _GrowthFactor(max(map(_get_growth_factor, branch_outputs)))
            for branch_outputs in zip(*branches, strict=True)
        ]

    factors = [_get_growth_factor(operand) for operand in operands]
    is_product = eqn.primitive.name in PRODUCT_PRIMITIVES
    growth = math.prod(factors) if is_product else max(factors, default=1.0)
    if "precision" in eqn.params:
        growth *= (1 + _get_roundoff(eqn.params["precision"])) ** 2
    return [_GrowthFactor(growth)] * len(eqn.outvars)


def _get_growth_factor(value: Any) -> float:
    """Return the factor of `value`, which is 1 for inputs, literals and constants."""
    return value if isinstance(value, _GrowthFactor) else 1.0


def _get_roundoff(precision: Any) -> float:
    """Return the largest relative error of an operand, for the `precision` of an equation."""
    if precision is None:
        return _PLATFORM_ROUNDOFFS.get(jax.default_backend(), _BFLOAT16_ROUNDOFF)
    if type(precision) is tuple:
        return max(map(_get_roundoff, precision))
    if precision not in _PRECISION_ROUNDOFFS:
        raise ConfigError(
            f"cannot bound a matrix product with precision {precision}; use TF32 or bfloat16 "
            "operands with float32 accumulation, or a higher precision"
        )
    return _PRECISION_ROUNDOFFS[precision]
