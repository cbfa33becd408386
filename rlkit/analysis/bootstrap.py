"""The stratified bootstrap, for any statistic that is a function of the runs' weights.

A resample is represented by the weight of each run, so that a statistic is mostly matrix products.
The runs of all strata (environments) are concatenated, and the weights of each stratum sum to 1.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Float

from rlkit.errors import ConfigError

IntervalMethod = Literal["expanded", "percentile"]

type Weights = Float[np.ndarray, "R B"]
"""The weight of each of R runs in each of B resamples."""

type Statistic = Callable[[Weights], Float[np.ndarray, "K B"]]

UPPER_LEVEL = 0.975
"""The quantile at the upper end of a 95% interval."""

_MIN_RESAMPLES = 100
_MAX_RESAMPLES = 1_000_000
_CHUNK_SIZE = 2**16  # Weights per chunk, which then stays in the CPU's cache.


class Estimate(NamedTuple):
    """A statistic with its 95% confidence interval. Each field is a float, or an array for a curve.

    Attributes:
        value: The statistic of the observed runs.
        low: The lower bound. It is NaN if an environment has only one seed.
        high: The upper bound, likewise.
    """

    value: float | np.ndarray
    low: float | np.ndarray
    high: float | np.ndarray


def check_resamples(resamples: int) -> None:
    """Raise `ConfigError` if `resamples` is too low for a 95% interval, or impractically high."""
    if not _MIN_RESAMPLES <= resamples <= _MAX_RESAMPLES:
        raise ConfigError(
            f"resamples must be from {_MIN_RESAMPLES} to {_MAX_RESAMPLES:,}, got {resamples!r}"
        )


def make_uniform_weights(seed_counts: Sequence[int]) -> Weights:
    """Return the weights of the observed sample, ``[R, 1]``."""
    return np.repeat(1 / np.array(seed_counts), seed_counts)[:, None]


def sample_weights(
    rng: np.random.Generator, seed_counts: Sequence[int], resamples: int, *, unbiased: bool
) -> Weights:
    """Sample each stratum's n runs with replacement: n times, or n - 1 times if `unbiased`.

    Sampling n times understates the variance of a mean by the factor (n - 1) / n.
    """
    blocks = []
    for seed_count, equal_strata in itertools.groupby(seed_counts):  # Sampled in one call.
        stratum_count = len(list(equal_strata))
        sample_size = seed_count - 1 if unbiased else seed_count
        # Indices into the flattened block [strata, runs, resamples], computed in place.
        indices = rng.integers(seed_count, size=(stratum_count, sample_size, resamples))
        indices *= resamples
        stratum_offsets = np.arange(stratum_count) * seed_count * resamples
        indices += stratum_offsets[:, None, None] + np.arange(resamples)
        counts = np.bincount(indices.ravel(), minlength=stratum_count * seed_count * resamples)
        blocks.append(counts.reshape(-1, resamples) / sample_size)
    return np.concatenate(blocks)


def estimate_statistic(
    statistic: Statistic,
    seed_counts: Sequence[int],
    *,
    seed: int,
    resamples: int,
    interval: IntervalMethod,
) -> Float[np.ndarray, "3 K"]:
    """Return the K values of `statistic`, their lower bounds and their upper bounds.

    A percentile interval is far too narrow with few seeds. The expanded interval corrects the
    resamples' variance, and widens their percentiles by the ratio of Student's t quantile to the
    normal one. Both corrections vanish as the number of seeds grows.
    """
    check_resamples(resamples)
    if interval not in get_args(IntervalMethod):
        raise ConfigError(f"interval must be one of {get_args(IntervalMethod)}, got {interval!r}")
    uniform_weights = make_uniform_weights(seed_counts)
    value = statistic(uniform_weights)[:, 0]
    if min(seed_counts) < 2:
        missing_bound = np.full_like(value, np.nan)
        return np.array([value, missing_bound, missing_bound])

    rng = np.random.default_rng(seed)
    is_expanded = interval == "expanded"
    chunk_resamples = max(1, _CHUNK_SIZE // len(uniform_weights))
    chunks = []
    covariance = np.zeros((len(uniform_weights), len(value)))
    for start in range(0, resamples, chunk_resamples):
        count = min(chunk_resamples, resamples - start)
        weights = sample_weights(rng, seed_counts, count, unbiased=is_expanded)
        chunk = statistic(weights)
        weights -= uniform_weights
        covariance += weights @ ((chunk.T - value) / resamples)
        chunks.append(chunk)
    samples = np.concatenate(chunks, axis=1)
    low, high = np.quantile(samples, [1 - UPPER_LEVEL, UPPER_LEVEL], axis=1)
    if not is_expanded:
        return np.array([value, low, high])

    degrees = compute_degrees_of_freedom(_split_variance(covariance, seed_counts), seed_counts)
    expansion = compute_t_quantile(degrees) / compute_t_quantile(np.inf)
    centre = samples.mean(axis=1)
    low = centre + expansion * (low - centre)
    high = centre + expansion * (high - centre)
    return np.array([value, np.minimum(low, value), np.maximum(high, value)])


def compute_t_quantile(degrees: np.ndarray | float) -> np.ndarray:
    """Return Student's t quantile at `UPPER_LEVEL`. With infinite `degrees`, it is the normal's."""
    from scipy import special  # Imported here, so that a trainer starts sooner.

    return np.asarray(special.stdtrit(degrees, UPPER_LEVEL))


def compute_degrees_of_freedom(
    variances: Float[np.ndarray, "S K"], seed_counts: Sequence[int]
) -> Float[np.ndarray, " K"]:
    """Apply Welch-Satterthwaite to the variance that each of S strata adds to K statistics."""
    stratum_degrees = np.array(seed_counts)[:, None] - 1
    denominator = (variances**2 / stratum_degrees).sum(axis=0)
    degrees = variances.sum(axis=0) ** 2 / np.where(denominator > 0, denominator, np.inf)
    return np.maximum(degrees, stratum_degrees.min())


def _split_variance(
    covariance: Float[np.ndarray, "R K"], seed_counts: Sequence[int]
) -> Float[np.ndarray, "S K"]:
    """Return each stratum's variance in the statistics' linear regression on the weights.

    `covariance` is between each run's weight and each statistic, with n - 1 samples of n runs.
    """
    strata = np.split(covariance, np.cumsum(seed_counts)[:-1])
    return np.array([len(runs) * (len(runs) - 1) * (runs**2).sum(axis=0) for runs in strata])
