"""Accumulates metrics and episode scores between two lines of ``metrics.jsonl``."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike

from rlkit.errors import ConfigError, DivergedError
from rlkit.rollout import Tally
from rlkit.runs.episode_statistics import EPISODE_METRIC_NAMES

_RESERVED_NAMES = {
    "step",
    "seconds",
    "steps_per_second",
    "emulator_steps",
    "games",
    "length",
    "score",
    "score_std",
    "score_min",
    "score_max",
    *EPISODE_METRIC_NAMES,
}


class _PendingUpdate(NamedTuple):
    """The results of an update whose metrics may still be on the device."""

    step: int
    tally: Tally
    metrics: Mapping[str, ArrayLike]


class MetricsAccumulator:
    """Averages metrics over one logging interval.

    Each update's metrics are fetched in the next `add`, so logging does not block on the device.

    Attributes:
        start_step: The step at which the interval began.
        start_seconds: The training time at which the interval began.
        emulator_steps: The run's total emulator steps.
        histograms: The count of each value, for each action head, ``scores`` and ``lengths``.
    """

    def __init__(self, step: int, seconds: float, emulator_steps: int) -> None:
        self.start_step = step
        self.start_seconds = seconds
        self.emulator_steps = emulator_steps
        self.histograms: dict[str, Counter[float]] = defaultdict(Counter)
        self._metric_values: dict[str, list[float]] = defaultdict(list)
        self._pending = _PendingUpdate(step, Tally(0), {})

    def add(self, step: int, tally: Tally, metrics: Mapping[str, ArrayLike]) -> None:
        """Start the transfer of `metrics` to the host, and accumulate the previous update's."""
        for name, value in metrics.items():
            if name in _RESERVED_NAMES:
                raise ConfigError(f"the metric name {name!r} is reserved; use another name")
            if np.ndim(value) != 0:
                raise ConfigError(f"metric {name!r} must be a scalar, got shape {np.shape(value)}")
            if isinstance(value, jax.Array):
                value.copy_to_host_async()
        self.fetch_pending()
        tally_copy = tally._replace(scores=list(tally.scores))
        self._pending = _PendingUpdate(step, tally_copy, dict(metrics))

    def fetch_pending(self) -> None:
        """Accumulate the latest update. Raise `DivergedError` if a value is not finite."""
        step, tally, metrics = self._pending
        scores = [_to_finite_float("a score", score, step) for score in tally.scores]
        for name, value in metrics.items():
            self._metric_values[name].append(_to_finite_float(name, value, step))
        histogram_values = {"scores": scores, "lengths": tally.lengths, **tally.choices}
        for name, values in histogram_values.items():
            self.histograms[name].update(values)
        self.emulator_steps += tally.emulated
        self._pending = _PendingUpdate(step, Tally(0), {})

    def build_line(self, step: int, seconds: float) -> dict[str, float]:
        """Return the metrics line for an interval that ends here. Call `fetch_pending` first."""
        scores = list(self.histograms["scores"].elements())
        lengths = list(self.histograms["lengths"].elements())
        elapsed_seconds = max(seconds - self.start_seconds, 1e-9)
        line = {
            "step": step,
            "seconds": seconds,
            "steps_per_second": (step - self.start_step) / elapsed_seconds,
            "emulator_steps": self.emulator_steps,
            "games": len(scores),
        }
        if scores:
            line["score"] = statistics.fmean(scores)
            line["score_std"] = float(np.std(scores))
            line["score_min"] = min(scores)
            line["score_max"] = max(scores)
        if lengths:
            line["length"] = statistics.fmean(lengths)
        for name, values in self._metric_values.items():
            line[name] = statistics.fmean(values)
        return line


def _to_finite_float(name: str, value: ArrayLike, step: int) -> float:
    number = float(np.asarray(value))
    if not math.isfinite(number):
        raise DivergedError(f"{name} is {number} at step {step:,}")
    return number
