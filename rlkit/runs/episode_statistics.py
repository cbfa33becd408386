"""Score statistics over all episodes of a run, across resumes."""

import dataclasses
import statistics
from collections.abc import Iterable

_WINDOW_SIZES = (10, 20, 1000)

EPISODE_METRIC_NAMES = (
    "score_best",
    "score_running",
    *(f"score_last_{size}" for size in _WINDOW_SIZES),
)


@dataclasses.dataclass
class EpisodeStatistics:
    """Running statistics of episode scores. The field names are checkpoint keys.

    Attributes:
        games: The number of completed episodes.
        best: The highest score.
        running: An exponential moving average of the scores, with a decay of 0.99 per episode.
        latest: The most recent scores, oldest first, up to the largest window size.
    """

    games: int = 0
    best: float = 0.0
    running: float = 0.0
    latest: list[float] = dataclasses.field(default_factory=list)

    def add_scores(self, scores: Iterable[float]) -> None:
        for score in map(float, scores):
            if self.games == 0:
                self.best = score
                self.running = score
            else:
                self.best = max(self.best, score)
                self.running = 0.99 * self.running + 0.01 * score
            self.games += 1
            self.latest.append(score)
        del self.latest[: -max(_WINDOW_SIZES)]

    def compute_metrics(self) -> dict[str, float]:
        """Return the metrics in `EPISODE_METRIC_NAMES`, or none before the first episode ends.

        Until a window is full, its mean is over all episodes so far.
        """
        if self.games == 0:
            return {}
        window_means = [statistics.fmean(self.latest[-size:]) for size in _WINDOW_SIZES]
        values = [self.best, self.running, *window_means]
        return dict(zip(EPISODE_METRIC_NAMES, values, strict=True))
