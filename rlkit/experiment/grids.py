"""Figures of a policy's filters and activations."""

from rlkit.analysis.grids import draw, observe

__all__ = ["draw", "observe"]
