"""Published scores of random and human agents on Atari."""

from rlkit.evaluation.baselines import BASELINES, human_normalised

__all__ = ["BASELINES", "human_normalised"]
