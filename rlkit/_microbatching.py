"""Splitting of batches into microbatches, which are faster on the CPU.

Large temporary arrays do not fit in the cache. Above 32 MiB, glibc also maps them again on every
call, which costs a page fault per 4 KiB.
"""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

# The limit on the largest input or activation of a gradient's microbatch: 53 Atari observations.
_MAX_GRADIENT_ELEMENTS = 1_500_000


def divide_rounding_up(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def get_gradient_element_limit(param_count: int) -> int:
    """Return the limit on the largest array of a CPU microbatch in `masked_mean_grad`."""
    # Each microbatch reads every parameter, so the limit is at least `param_count`.
    return max(_MAX_GRADIENT_ELEMENTS, param_count)


def choose_microbatch_size(
    sample_count: int, *, elements_per_sample: int, max_elements: int
) -> int:
    """Choose the number of samples per microbatch, preferring one that needs no padding.

    Args:
        sample_count: The number of samples in the batch.
        elements_per_sample: The number of array elements per sample.
        max_elements: The approximate limit on the number of elements per microbatch.
    """
    microbatch_count = max(1, divide_rounding_up(sample_count * elements_per_sample, max_elements))
    max_size = divide_rounding_up(sample_count, microbatch_count)
    for size in range(max_size, max_size // 2, -1):
        if sample_count % size == 0:
            return size
    return max_size


def get_sequence_shape(batch: PyTree, valid: Array, state: PyTree) -> tuple[int, int]:
    """Return the length and the number of a batch's independent sequences.

    With a non-empty recurrent `state`, they are the axes of the ``[T, B]`` mask `valid`. Otherwise
    each sample is a sequence of length 1.
    """
    chex.assert_equal_shape_prefix([valid, *jax.tree.leaves(batch)], valid.ndim)
    state_leaves = jax.tree.leaves(state)
    if not state_leaves:
        return 1, valid.size
    chex.assert_rank(valid, 2)
    chex.assert_equal_shape_prefix([valid[0], *state_leaves], 1)
    return valid.shape[0], valid.shape[1]


def split_microbatches(array: Array, size: int, padding: str = "edge") -> Array:
    """Reshape ``[N, ...]`` to ``[ceil(N / size), size, ...]``. `padding` is a mode of `jnp.pad`."""
    padding_count = -len(array) % size
    pad_widths = [(0, padding_count)] + [(0, 0)] * (array.ndim - 1)
    padded = jnp.pad(array, pad_widths, padding)
    return padded.reshape(len(padded) // size, size, *padded.shape[1:])
