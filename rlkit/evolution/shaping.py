"""Fitness shaping: normalisations that make ES invariant to the scale of the returns."""

from typing import Literal, get_args

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from rlkit.errors import ConfigError

Normalisation = Literal["normal", "centred_ranks"]


def standardise(returns: Float[ArrayLike, "*N"]) -> Float[Array, "*N"]:
    """Normalise returns to zero mean and unit variance.

    Args:
        returns: An array of any shape. The statistics are taken over all axes.

    Returns:
        ``(returns - mean) / (std + 1e-5)``, as float32.

    Examples:
        >>> from rlkit.evolution import standardise
        >>> print(standardise([10.0, 30.0]).round(2))
        [-1.  1.]
    """
    returns = jnp.asarray(returns, jnp.float32)
    return (returns - returns.mean()) / (returns.std() + 1e-5)


def centred_ranks(returns: Float[ArrayLike, "*N"]) -> Float[Array, "*N"]:
    """Replace returns with their ranks, scaled to [-0.5, 0.5] (Salimans et al. 2017).

    Args:
        returns: An array of any shape. The ranks are taken over all axes.

    Returns:
        The scaled ranks, as float32. Ties get the mean of their ranks, and NaN stays NaN.

    Examples:
        >>> from rlkit.evolution import centred_ranks
        >>> centred_ranks([3.0, -100.0, 3.0]).tolist()
        [0.25, -0.5, 0.25]
    """
    returns = jnp.asarray(returns, jnp.float32)
    sorted_returns = jnp.sort(returns.ravel())
    count_below = jnp.searchsorted(sorted_returns, returns, "left")
    count_at_or_below = jnp.searchsorted(sorted_returns, returns, "right")
    ranks = (count_below + count_at_or_below - returns.size) / (2 * max(returns.size - 1, 1))
    return jnp.where(jnp.isnan(returns), jnp.nan, ranks)


def shape_returns(
    returns: Float[ArrayLike, "*N"], normalisation: Normalisation
) -> Float[Array, "*N"]:
    """Apply `normalisation`. The result is finite: NaN counts as the lowest finite return."""
    check_normalisation(normalisation)
    returns = jnp.asarray(returns, jnp.float32)
    is_finite = jnp.isfinite(returns)
    lowest = jnp.where(is_finite.any(), returns.min(where=is_finite, initial=jnp.inf), 0)
    highest = returns.max(where=is_finite, initial=lowest)
    returns = jnp.where(jnp.isnan(returns), lowest, returns)
    if normalisation == "centred_ranks":
        return centred_ranks(returns)
    return standardise(returns.clip(lowest, highest))


def check_normalisation(normalisation: str) -> None:
    """Raise `ConfigError` unless `normalisation` is a `Normalisation`."""
    if normalisation not in get_args(Normalisation):
        raise ConfigError(
            f"normalisation must be one of {get_args(Normalisation)}, got {normalisation!r}"
        )
