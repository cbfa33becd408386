"""Figures of learning curves."""

from rlkit.analysis.plots import check_path, draw, save

__all__ = ["check_path", "draw", "save"]
