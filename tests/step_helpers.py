"""Helpers that combine the step records of `rlkit.envs`."""

import numpy as np

from rlkit.envs import Step


def stack_steps(steps):
    """Return one `Step` of time-major `[T, B, ...]` arrays."""
    return Step(*map(np.stack, zip(*steps, strict=True)))


def concatenate_steps(steps):
    """Return one `Step` of `[T, ...]` arrays, from the steps of a single environment."""
    return Step(*map(np.concatenate, zip(*steps, strict=True)))
