"""Grouping of runs by method and config."""

from rlkit.analysis.grouping import Group, group_curves

__all__ = ["Group", "group_curves"]
