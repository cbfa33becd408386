"""Flags for FractalNet."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from rlkit import networks
from rlkit.experiment.flags.numbers import Count
from rlkit.experiment.flags.run import Preset, RunFlags, inherited


@dataclass(frozen=True)
class FractalFlags(RunFlags):
    """Adds FractalNet's flags. `make_fractal` builds its torso.

    Examples:
        >>> from rlkit.experiment import flags
        >>> flags.FractalFlags(n_recs=3).make_fractal().levels
        3
    """

    n_recs: Count = inherited(networks.Fractal.levels)
    """Number of levels n, and of columns. The deepest column has 2**(n - 1) layers."""
    channels: Count = inherited(networks.Fractal.channels)
    """Channels in every layer."""
    expansion: networks.expansions.ExpansionName = inherited("extend")
    """Rule that builds each level from two copies of the level below."""
    intra_shr: bool = inherited(False)
    """Share one kernel among the convolutions of each level."""
    inter_shr: bool = inherited(False)
    """Share each level's kernel with the first copy of the level below."""
    drop_path: bool = False
    """Train with drop-path: random branches are dropped, resampled for each update."""
    auto_expand: bool = False
    """Start from parameters that have one level fewer than --n-recs, and expand them."""

    def read_inherited_flags(self, explicit_names: Collection[str]) -> Preset:
        """With `auto_expand`, add one level to the inherited `n_recs`."""
        flags = super().read_inherited_flags(explicit_names)
        if self.auto_expand and "n_recs" in flags:
            return flags | {"n_recs": flags["n_recs"] + 1}
        return flags

    def make_fractal(self, **options: Any) -> networks.Fractal:
        """Build the torso of a `networks.FractalNet`.

        Args:
            **options: Additional keyword arguments for `networks.Fractal`.
        """
        return networks.Fractal(
            levels=self.n_recs,
            channels=self.channels,
            intra_shared=self.intra_shr,
            inter_shared=self.inter_shr,
            drop_path=self.drop_path,
            expansion=self.expansion,
            **options,
        )
