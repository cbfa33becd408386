"""Gaussian noise that is cheap enough to regenerate from its key instead of being stored."""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

_QUANTILE_COUNT = 2**16


def sample_normal(key: PRNGKeyArray, size: int) -> Float[Array, " size"]:
    """Sample uniformly among 65,536 quantiles of the standard normal, which span about ±4.3.

    Each 32-bit random word yields two samples, and a table lookup replaces the inverse error
    function, so this is faster than `jax.random.normal` on the CPU. It uses no floating-point
    arithmetic, so a key yields identical samples on every device.
    """
    word_count = (size + 1) // 2
    # Without the barrier, XLA would run the generator once for each half of a word.
    words = jax.lax.optimization_barrier(jax.random.bits(key, (word_count,), jnp.uint32))
    indices = jnp.concatenate([words // _QUANTILE_COUNT, words % _QUANTILE_COUNT])[:size]
    quantiles = jnp.asarray(_compute_quantiles())
    return quantiles.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


@functools.cache
def _compute_quantiles() -> np.ndarray:
    inverse_cdf = statistics.NormalDist().inv_cdf
    probabilities = [(index + 0.5) / _QUANTILE_COUNT for index in range(_QUANTILE_COUNT)]
    return np.array([inverse_cdf(probability) for probability in probabilities], np.float32)
