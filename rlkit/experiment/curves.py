"""One run's learning curve."""

from rlkit.analysis.curves import Curve, read_curve

__all__ = ["Curve", "read_curve"]
