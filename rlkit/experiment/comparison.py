"""Comparison of runs across configs, seeds and environments."""

from rlkit.analysis.comparison import Comparison, compare
from rlkit.analysis.panels import Band, Panel

__all__ = ["Band", "Comparison", "Panel", "compare"]
