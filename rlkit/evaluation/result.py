"""The result of an evaluation, and its summary statistics."""

import dataclasses
import statistics

from rlkit.envs import Protocol
from rlkit.evaluation.baselines import human_normalised


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """The results of full episodes, in the order of their seeds.

    Attributes:
        env: The name of the environment.
        scores: Each episode's sum of raw rewards.
        lengths: Each episode's number of emulator steps.
        gains: Each episode's sum of positive rewards, such as the points won in Pong.
        protocol: The environment config of the evaluation.
        unfinished: The number of episodes that were stopped at `max_steps`, with partial scores.

    Examples:
        >>> from rlkit.experiment import Evaluation
        >>> result = Evaluation("CartPole-v1", [10.0, 30.0], [10, 30], [10.0, 30.0])
        >>> result.mean, result.std
        (20.0, 10.0)
    """

    env: str
    scores: list[float]
    lengths: list[int]
    gains: list[float]
    protocol: Protocol | None = None
    unfinished: int = 0

    @property
    def mean(self) -> float:
        """The mean score."""
        return statistics.fmean(self.scores)

    @property
    def std(self) -> float:
        """The population standard deviation of the scores, as in `numpy.std`."""
        return statistics.pstdev(self.scores)

    @property
    def min(self) -> float:
        """The lowest score."""
        return min(self.scores)

    @property
    def max(self) -> float:
        """The highest score."""
        return max(self.scores)

    @property
    def human_normalised(self) -> float | None:
        """The mean score, where 0 is a random policy and 1 is a human; None without a baseline."""
        return human_normalised(self.protocol or self.env, self.mean)

    def metrics(self) -> dict[str, float]:
        """Return the statistics under their ``eval_*`` metric names, omitting inapplicable ones."""
        metrics = {
            "eval_games": len(self.scores),
            "eval_score": self.mean,
            "eval_score_std": self.std,
            "eval_score_min": self.min,
            "eval_score_max": self.max,
            "eval_length": statistics.fmean(self.lengths),
            "eval_gain": statistics.fmean(self.gains),
            "eval_human_normalised": self.human_normalised,
            "eval_unfinished": self.unfinished or None,
        }
        return {name: value for name, value in metrics.items() if value is not None}

    def __str__(self) -> str:
        parts = [
            f"mean {self.mean:,.2f}",
            f"std {self.std:,.2f}",
            f"min {self.min:,g}",
            f"max {self.max:,g}",
        ]
        if self.human_normalised is not None:
            parts.append(f"human-normalised {self.human_normalised:.1%}")
        noun = "episode" if len(self.scores) == 1 else "episodes"
        description = f"{len(self.scores)} {noun} of {self.env}"
        if self.unfinished:
            description += f", {self.unfinished} unfinished"
        parts.append(f"({description})")
        return "  ".join(parts)
