"""A cheap checksum of a network's inputs, which detects stale activations."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, UInt32

_ELEMENTS_PER_ARRAY = 64
_MULTIPLIER = 0x9E3779B1  # Odd, so that a change of any one sampled element changes the checksum.


def compute_checksum(params: PyTree, obs: PyTree, batch_rank: int) -> UInt32[Array, "*B"]:
    """Return a checksum per sample, of evenly spaced elements of `params` and its observation.

    An optimiser step changes nearly every element of the arrays that it trains, so a subset of
    them detects it. Integer arithmetic makes the result identical in every compiled program.
    """
    return _sum_sampled_bits(params, 0) + _sum_sampled_bits(obs, batch_rank)


def _sum_sampled_bits(tree: PyTree, batch_rank: int) -> Array:
    samples = [_sample_elements(leaf, batch_rank) for leaf in jax.tree.leaves(tree)]
    bits = jax.lax.bitcast_convert_type(jnp.concatenate(samples, axis=-1), jnp.uint32)
    weights = np.cumprod(np.full(bits.shape[-1], _MULTIPLIER, np.uint32), dtype=np.uint32)
    # Small integers differ only in their high bits as floats, which a product would discard.
    mixed = bits ^ (bits >> 16)
    return (mixed * jnp.broadcast_to(weights, bits.shape)).sum(-1, dtype=jnp.uint32)


def _sample_elements(array: Array, batch_rank: int) -> Array:
    array = jax.lax.stop_gradient(jnp.asarray(array))
    size = math.prod(array.shape[batch_rank:])
    stride = (size // _ELEMENTS_PER_ARRAY) | 1  # Odd, so that it samples more than one column.
    rows = array.reshape(*array.shape[:batch_rank], size)
    return jax.lax.slice_in_dim(rows, 0, size, stride, axis=-1).astype(jnp.float32)
