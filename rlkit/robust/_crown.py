"""CROWN's backward pass, over the steps and intervals that interval propagation recorded.

It maintains a lower bound of the form ``constant + sum(coefficients * values)``. Each value is
replaced by a linear bound in the values that it was computed from, until only the observation
remains.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from rlkit.robust._convolutions import match_convolution
from rlkit.robust._jaxprs import evaluate_primal
from rlkit.robust._relaxations import Relaxation, relax_step
from rlkit.robust._tape import Interval, Step, Tape


def compute_lower_bound(output: Interval, coefficients: Array, tape: Tape) -> Array:
    """Return a lower bound on ``sum(coefficients * output)``, where `tape` records `output`."""
    terms = {output: coefficients}
    constant = jnp.zeros((), coefficients.dtype)
    for step in reversed(tape.steps):
        if not any(y in terms for y in step.outputs):
            continue
        if step.is_affine:
            output_coefficients = [
                terms.pop(y) if y in terms else jnp.zeros_like(y.lower) for y in step.outputs
            ]
            input_coefficients, offset = _backpropagate_affine(step, output_coefficients)
        elif relaxation := relax_step(step):
            input_coefficients, offset = _backpropagate_relaxation(
                step, terms.pop(step.outputs[0]), relaxation
            )
        else:
            continue  # The term remains, and is bounded by its interval at the end.
        constant += offset
        for x, coefficient in zip(step.float_intervals, input_coefficients, strict=True):
            terms[x] = terms[x] + coefficient if x in terms else coefficient

    term_minima = (
        _sum_products(coefficient, jnp.where(coefficient > 0, x.lower, x.upper))
        for x, coefficient in terms.items()
    )
    return constant + sum(term_minima)


def _backpropagate_affine(
    step: Step, output_coefficients: list[Array]
) -> tuple[list[Array], Array]:
    """Return the coefficients of the interval inputs of an affine step, and a constant offset."""
    evaluate_step = _select_evaluator(step)

    def evaluate_at(values: list[Array]) -> list[Array]:
        remaining = iter(values)
        operands = [next(remaining) if isinstance(x, Interval) else x for x in step.inputs]
        return evaluate_step(operands)

    zeros = [jnp.zeros_like(x.lower) for x in step.float_intervals]
    biases, transpose = jax.vjp(evaluate_at, zeros)
    offset = jnp.stack(list(map(_sum_products, output_coefficients, biases))).sum()
    if step.rounding_errors:
        offset -= sum(
            _sum_products(jnp.abs(coefficient), error)
            for coefficient, error in zip(output_coefficients, step.rounding_errors, strict=True)
        )
    (input_coefficients,) = transpose(output_coefficients)
    return input_coefficients, offset


def _select_evaluator(step: Step) -> Callable[[list[Any]], list[Array]]:
    """Return a function that computes an affine step, and whose derivative is the true one."""
    needs_highest_precision = bool(step.rounding_errors)
    if not needs_highest_precision:
        convolution = match_convolution(step.eqn)
        if convolution is not None:
            return convolution
    return functools.partial(evaluate_primal, step.eqn, highest_precision=needs_highest_precision)


def _backpropagate_relaxation(
    step: Step, output_coefficients: Array, relaxation: Relaxation
) -> tuple[list[Array], Array]:
    """Return the coefficients of the interval inputs of a relaxed step, and a constant offset.

    A positive coefficient uses the lower line, and a negative one the upper line.
    """
    lower, upper = relaxation
    input_coefficients = []
    for x, lower_slope, upper_slope in zip(
        step.float_intervals, lower.slopes, upper.slopes, strict=True
    ):
        slope = jnp.where(output_coefficients > 0, lower_slope, upper_slope)
        input_coefficients.append(_sum_to_shape(output_coefficients * slope, x.lower.shape))
    intercept = jnp.where(output_coefficients > 0, lower.intercept, upper.intercept)
    return input_coefficients, _sum_products(output_coefficients, intercept)


def _sum_to_shape(x: Array, shape: tuple[int, ...]) -> Array:
    """Transpose the broadcast of a scalar, or an array of the same rank, from `shape`."""
    if not shape:
        return x.sum()
    broadcast_axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    return x.sum(broadcast_axes, keepdims=True)


def _sum_products(coefficients: Array, values: Array) -> Array:
    """Return ``sum(coefficients * values)``, where 0 times infinity (a masked action) is 0."""
    values = jnp.where(jnp.isinf(values) & (coefficients == 0), 0, values)
    return (coefficients * values).sum()
