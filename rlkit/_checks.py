"""Range checks for arguments, passed by keyword so that the `ConfigError` can name them.

A value may be a number or an array. None and tracers have no concrete value, and always pass.
"""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import numpy as np

from rlkit.errors import ConfigError


def check_fraction(**arguments: object) -> None:
    """Check that each argument is in [0, 1]."""
    check_range("from 0 to 1", lambda x: (x >= 0) & (x <= 1), **arguments)


def check_positive(*, or_zero: bool = False, **arguments: object) -> None:
    """Check that each argument is above 0, or with `or_zero`, at least 0."""
    if or_zero:
        check_range("positive or zero", lambda x: x >= 0, **arguments)
    else:
        check_range("positive", lambda x: x > 0, **arguments)


def check_finite(**arguments: object) -> None:
    """Check that no argument is infinite or NaN."""
    check_range("finite", np.isfinite, **arguments)


def check_count(**arguments: object) -> None:
    """Check that each argument is a positive integer, or a sequence of them."""
    for name, value in arguments.items():
        for count in jax.tree.leaves(value):
            if not isinstance(count, Integral | np.ndarray | jax.Array):
                raise ConfigError(f"{name} must be an integer, got {value!r}")
            check_positive(or_zero=False, **{name: count})


def check_range(
    requirement: str, is_valid: Callable[[np.ndarray], Any], /, **arguments: object
) -> None:
    """Raise `ConfigError` unless `is_valid` holds for every element of every argument."""
    for name, value in arguments.items():
        leaves = jax.tree.leaves(value)
        if not leaves or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            continue
        if isinstance(value, str):
            raise ConfigError(f"{name} must be a number, got {value!r}")
        if not np.all(is_valid(np.asarray(value, np.float64))):
            raise ConfigError(f"{name} must be {requirement}, got {value}")
