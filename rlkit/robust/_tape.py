"""The record of interval propagation, which CROWN's backward pass traverses."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core
from jaxtyping import Array


@dataclasses.dataclass(eq=False)
class Interval:
    """Elementwise bounds on an array that depends on the observation. Constants are plain arrays.

    For booleans, `lower` is true where the value is certainly true, and `upper` where it is
    possibly true. Bounds are NaN where the value may be NaN. Intervals compare by identity.
    """

    lower: Array
    upper: Array

    @property
    def centre(self) -> Array:
        return (self.upper + self.lower) / 2

    @property
    def radius(self) -> Array:
        return (self.upper - self.lower) / 2


class Step(NamedTuple):
    """One equation that depends on the observation.

    Attributes:
        eqn: The equation.
        inputs: An `Interval` or a constant for each operand.
        outputs: The bounds on each output.
        is_affine: The outputs are affine in the interval inputs, up to `rounding_errors`.
        rounding_errors: For each output, a bound on the error due to reduced precision; or empty.
    """

    eqn: core.JaxprEqn
    inputs: list[Any]
    outputs: list[Interval]
    is_affine: bool = False
    rounding_errors: Sequence[Array] = ()

    @property
    def primitive_name(self) -> str:
        return self.eqn.primitive.name

    @property
    def float_intervals(self) -> list[Interval]:
        """The inputs that are intervals, excluding boolean conditions."""
        return [x for x in self.inputs if isinstance(x, Interval) and x.lower.dtype != bool]


@dataclasses.dataclass
class Tape:
    """The steps of one propagation, in order.

    Attributes:
        covers_rounding: Bounds are computed at the highest precision, and widened by the error of
            the precision that the function was traced with. A certificate needs that; a training
            loss does not.
        steps: The equations that depend on the observation.
    """

    covers_rounding: bool
    steps: list[Step] = dataclasses.field(default_factory=list)

    def find_producer(self, value: Any) -> Step | None:
        """Return the step that has `value` among its outputs, or None."""
        for step in reversed(self.steps):
            if any(output is value for output in step.outputs):
                return step
        return None


def as_interval(value: Any) -> Interval:
    """Return `value` if it is an interval, and otherwise an interval of zero width."""
    return value if isinstance(value, Interval) else Interval(value, value)
