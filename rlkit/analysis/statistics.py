"""Smoothing, alignment and aggregate statistics of learning curves, on NumPy arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from rlkit.analysis import bootstrap
from rlkit.errors import ConfigError


class Line(NamedTuple):
    """The values `y` of a curve at the strictly increasing positions `x`."""

    x: Float[np.ndarray, " P"]
    y: Float[np.ndarray, " P"]


def smooth(
    step: Float[np.ndarray, " L"],
    value: Float[np.ndarray, " L"],
    weight: Float[np.ndarray, " L"],
    fraction: float,
) -> Float[np.ndarray, " L"]:
    """Smooth a curve with a weighted mean over the last `fraction` of the steps up to each point.

    The window grows with the run, so a point does not depend on later points or the total steps.

    Args:
        step: The non-decreasing step of each point, ``[L]``.
        value: The value of each point, ``[L]``.
        weight: The positive weight of each point, such as its episode count, ``[L]``.
        fraction: From 0, which changes nothing, to 1, which gives the mean since the start.

    Returns:
        The smoothed values, ``[L]``.

    Examples:
        >>> import numpy as np
        >>> from rlkit.experiment.estimates import smooth
        >>> step = np.array([10.0, 20, 30, 40])
        >>> value = np.array([1.0, 5, 2, 8])
        >>> smooth(step, value, np.ones(4), fraction=0.5).tolist()
        [1.0, 5.0, 3.5, 5.0]
    """
    if not 0 <= fraction <= 1:
        raise ConfigError(f"smoothing must be from 0 to 1, got {fraction!r}")
    indices = np.arange(len(step))
    # Rounded, so that a point exactly on the window's edge is always outside it.
    window_edge = np.round(step * (1 - fraction), 3)
    window_start = np.minimum(np.searchsorted(step, window_edge, side="right"), indices)
    value_sums = np.cumulative_sum(value * weight, include_initial=True)
    weight_sums = np.cumulative_sum(weight, include_initial=True)
    window_value = value_sums[1:] - value_sums[window_start]
    window_weight = weight_sums[1:] - weight_sums[window_start]
    # A window of one point returns its value exactly, without the rounding of the sums.
    return np.where(window_start == indices, value, window_value / window_weight)


def find_common_range(lines: Sequence[Line]) -> tuple[float, float]:
    """Return the range that all `lines` cover. Its start exceeds its end if there is none."""
    return max(line.x[0] for line in lines), min(line.x[-1] for line in lines)


def align(
    lines: Sequence[Line], max_points: int, include: Sequence[float] = ()
) -> tuple[Float[np.ndarray, " P"], Float[np.ndarray, "R P"]]:
    """Interpolate runs at shared positions, within the range that all of them cover.

    Args:
        lines: R runs. Each is a named tuple of increasing positions `x` and values `y`, as in
            `Band.runs`.
        max_points: If the runs have more distinct positions than this, use this many evenly spaced
            positions instead.
        include: Positions to add, if they are within the range.

    Returns:
        The positions, ``[P]``, and each run's values at them, ``[R, P]``. P is 0 if the runs do not
        overlap.

    Examples:
        >>> from collections import namedtuple
        >>> from rlkit.experiment.estimates import align
        >>> Line = namedtuple("Line", ["x", "y"])
        >>> x, values = align([Line([0, 4], [0, 8]), Line([1, 3, 9], [5, 7, 1])], max_points=10)
        >>> x.tolist(), values.tolist()
        ([1.0, 3.0, 4.0], [[2.0, 6.0, 8.0], [5.0, 7.0, 6.0]])
    """
    start, end = find_common_range(lines)
    x = np.unique(np.concatenate([line.x for line in lines]))
    x = x[(start <= x) & (x <= end)]
    if len(x) > max_points:
        x = np.linspace(start, end, max_points)
    x = np.union1d(x, [position for position in include if start <= position <= end])
    return x, np.array([np.interp(x, line.x, line.y) for line in lines])


def interquartile_mean(scores: Sequence[Float[np.ndarray, "_ P"]]) -> Float[np.ndarray, " P"]:
    """Compute the mean of the middle half of all runs (IQM; Agarwal et al. 2021).

    With equal numbers of seeds this is SciPy's ``trim_mean(runs, 0.25)``. Otherwise runs are
    weighted so that each game counts equally.

    Args:
        scores: For each game, the scores of its seeds at P points, ``[seeds, P]``.

    Returns:
        The IQM at each point, ``[P]``.

    Examples:
        >>> import numpy as np
        >>> from rlkit.experiment.estimates import interquartile_mean
        >>> pong = np.array([[0.0], [1.0]])
        >>> breakout = np.array([[2.0], [100.0]])
        >>> interquartile_mean([pong, breakout]).tolist()
        [1.5]
    """
    run_count = sum(len(game_scores) for game_scores in scores)
    return _compute_sample_iqm(scores, trim_count=run_count // 4)


def bootstrap_interval(
    scores: Sequence[Float[np.ndarray, "_ P"]], *, seed: int, resamples: int = 2000
) -> Float[np.ndarray, "2 P"]:
    """Estimate a 95% confidence interval for the IQM that unlimited seeds would give.

    It is a Student's t interval, whose standard error comes from a stratified bootstrap: each
    resample draws every game's seeds with replacement, and is shared by all P points. A percentile
    interval would be far too narrow with few seeds.

    Args:
        scores: For each game, the scores of its seeds at P points, ``[seeds, P]``.
        seed: The seed of the resampling.
        resamples: The number of resamples, at least 100.

    Returns:
        The lower and upper bounds at each point, ``[2, P]``. They are NaN if a game has only one
        seed.

    Examples:
        >>> import numpy as np
        >>> from rlkit.experiment.estimates import bootstrap_interval
        >>> scores = np.array([[1.0], [2.0], [3.0]])
        >>> low, high = bootstrap_interval([scores], seed=0)
        >>> bool(low[0] < 2 < high[0])
        True
    """
    bootstrap.check_resamples(resamples)
    seed_counts = [len(game_scores) for game_scores in scores]
    if min(seed_counts) < 2:
        return np.full((2, scores[0].shape[1]), np.nan)

    rng = np.random.default_rng(seed)
    weights = bootstrap.sample_weights(rng, seed_counts, resamples, unbiased=True)
    run_count = sum(seed_counts)
    samples = compute_trimmed_means(np.concatenate(scores), weights, len(scores), run_count // 4)
    standard_error = samples.std(axis=1)
    t_quantile = bootstrap.compute_t_quantile(_estimate_degrees_of_freedom(scores))
    margin = t_quantile * standard_error

    # Trimming an integer number of runs biases the IQM, unless `run_count` is a multiple of 4.
    centres = [interquartile_mean(scores), _compute_sample_iqm(scores, trim_count=run_count / 4)]
    return np.array([np.min(centres, axis=0) - margin, np.max(centres, axis=0) + margin])


def _estimate_degrees_of_freedom(scores: Sequence[Float[np.ndarray, "_ P"]]) -> np.ndarray:
    """Apply Welch-Satterthwaite to winsorised scores, so trimmed games add no variance."""
    seed_counts = [len(game) for game in scores]
    weights = bootstrap.make_uniform_weights(seed_counts)[:, 0]
    # Just inside the quartiles, to select the extreme runs that the IQM includes.
    levels = [0.25 + 1e-9, 0.75 - 1e-9]
    runs = np.concatenate(scores)
    low, high = np.quantile(runs, levels, axis=0, weights=weights, method="inverted_cdf")
    variances = np.array([game.clip(low, high).var(axis=0, ddof=1) / len(game) for game in scores])
    return bootstrap.compute_degrees_of_freedom(variances, seed_counts)


def _compute_sample_iqm(
    scores: Sequence[Float[np.ndarray, "_ P"]], *, trim_count: float
) -> Float[np.ndarray, " P"]:
    weights = bootstrap.make_uniform_weights([len(game) for game in scores])
    return compute_trimmed_means(np.concatenate(scores), weights, len(scores), trim_count)[:, 0]


def compute_trimmed_means(
    runs: Float[np.ndarray, "R P"], weights: bootstrap.Weights, env_count: int, trim_count: float
) -> Float[np.ndarray, "P B"]:
    """Return the mean without `trim_count` runs at each end, at P points in each of B resamples."""
    run_weight = env_count / len(runs)  # The mean weight.
    low_rank = trim_count * run_weight
    high_rank = env_count - low_rank
    rank = np.zeros((len(runs) + 1, weights.shape[1]))  # Reused, since allocation is the main cost.
    means = []
    for values in runs.T:
        order = np.argsort(values)
        np.cumsum(weights[order], axis=0, out=rank[1:])
        rank.clip(low_rank, high_rank, out=rank)
        means.append(values[order] @ np.diff(rank, axis=0) / (high_rank - low_rank))
    return np.reshape(means, (-1, weights.shape[1]))
