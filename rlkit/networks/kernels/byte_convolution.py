"""The CPU convolution of 8-bit images with a stride of 4, as matrix products.

It is faster than XLA's convolution on a large batch, and under `vmap`, because it moves four pixels
at a time and converts only one microbatch to floats. A block is 4x4 pixels, and a tap is one
block's offset within the kernel.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Integer

from rlkit._microbatching import choose_microbatch_size, split_microbatches
from rlkit.networks.kernels.blocks import NO_PADDING, Pads, align_to_blocks
from rlkit.networks.kernels.transforms import call_unfused, override_primal

STRIDE = 4

# The number of elements in the patches and products of one microbatch.
_MICROBATCH_ELEMENTS = 1_300_000
# `lax.map` copies its inputs and outputs, but compiles faster than a long unrolled loop.
_MAX_UNROLLED_MICROBATCHES = 5


def convolve_bytes(
    images: Integer[Array, "B C H W"], kernel: Float[Array, "K K C F"], pads: Pads
) -> Float[Array, "B H2 W2 F"]:
    """Convolve uint8 or int8 images, with one matrix product per microbatch."""
    batch_size, channels, *spatial_shape = images.shape
    kernel, image_padding, (output_height, output_width) = align_to_blocks(
        kernel, spatial_shape, STRIDE, pads
    )
    tap_count, *_, features = kernel.shape

    # Recomputing the patches for the gradient is faster than storing them.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def convolve_microbatch(microbatch: Array) -> Array:
        zero = jnp.zeros((), microbatch.dtype)
        padded = lax.pad(microbatch, zero, [NO_PADDING, NO_PADDING, *image_padding])
        return _convolve_blocks(padded, kernel)

    patch_count = (output_height + tap_count - 1) * output_width
    elements_per_patch = tap_count * (STRIDE**2 * channels + features)
    microbatch_size = choose_microbatch_size(
        batch_size,
        elements_per_sample=patch_count * elements_per_patch,
        max_elements=_MICROBATCH_ELEMENTS,
    )
    if batch_size <= microbatch_size * _MAX_UNROLLED_MICROBATCHES:
        # An unrolled loop allows a shorter last microbatch, so it needs no padding.
        starts = range(0, batch_size, microbatch_size)
        return jnp.concatenate(
            [convolve_microbatch(images[start : start + microbatch_size]) for start in starts]
        )
    outputs = lax.map(convolve_microbatch, split_microbatches(images, microbatch_size))
    return lax.collapse(outputs, 0, 2)[:batch_size]


def _convolve_blocks(
    images: Integer[Array, "B C H W"], kernel: Float[Array, "T 4 T 4 C F"]
) -> Array:
    """Convolve padded 8-bit images with a kernel of stride 4, split into (tap, pixel)."""
    tap_count, *_, features = kernel.shape
    words = _pack_words(images)
    batch_size, _, block_rows, _, block_columns = words.shape

    # The forward pass is fastest on single blocks.
    matrix = lax.stop_gradient(kernel).transpose(3, 4, 1, 0, 2, 5)
    matrix = matrix.reshape(-1, tap_count**2 * features)
    products = _unpack_blocks(words, kernel.dtype) @ matrix
    primal = _sum_taps(
        products.reshape(batch_size, block_rows, block_columns, tap_count, tap_count, features)
    )

    # The kernel's gradient is fastest on transposed windows.
    matrix = kernel.transpose(3, 2, 4, 1, 0, 5).reshape(-1, tap_count * features)
    products = _unpack_windows(words, tap_count, kernel.dtype).T @ matrix
    differentiable = _sum_taps(products.reshape(batch_size, block_rows, -1, tap_count, 1, features))
    return override_primal(differentiable, primal)


def _sum_taps(products: Float[Array, "B H W I J F"]) -> Float[Array, "B H2 W2 F"]:
    """Return the sum over ``i`` and ``j`` of ``products[:, h + i, w + j, i, j]``."""
    _, block_rows, block_columns, row_taps, column_taps, _ = products.shape
    output_height = block_rows - row_taps + 1
    output_width = block_columns - column_taps + 1

    def sum_shifted(products: Array) -> Array:
        terms = [
            products[:, i : i + output_height, j : j + output_width, i, j]
            for i, j in np.ndindex(row_taps, column_taps)
        ]
        return functools.reduce(jnp.add, terms)

    if row_taps == 1:
        return sum_shifted(products)
    # Only the gradient is unfused: the forward pass fuses well with the operations after it.
    differentiable = call_unfused(sum_shifted, products)
    return override_primal(differentiable, sum_shifted(lax.stop_gradient(products)))


def _pack_words(images: Integer[Array, "B C H W"]) -> Integer[Array, "B C H/4 4 W/4"]:
    """Pack each row of each 4x4 block of bytes into a 32-bit word, so that copies move 4 bytes."""
    batch_size, channels, height, width = images.shape
    blocks = images.reshape(batch_size, channels, height // 4, 4, width // 4, 4)
    word_dtype = jnp.int32 if images.dtype == jnp.int8 else jnp.uint32
    return lax.bitcast_convert_type(blocks, word_dtype)


def _unpack_blocks(
    words: Integer[Array, "B C H 4 W"], dtype: DTypeLike
) -> Float[Array, "B*H*W 16*C"]:
    """Return a matrix with one row per block, ordered by (pixel column, channel, pixel row)."""
    words_per_block = 4 * words.shape[1]

    def unpack_bytes(blocks: Array) -> Array:
        blocks = blocks.reshape(-1, words_per_block)[:, None]
        # XLA does not vectorise this loop if the indices are a constant array instead of an iota.
        byte_index = lax.broadcasted_iota(blocks.dtype, (len(blocks), 4, words_per_block), 1)
        return _extract_byte(blocks, byte_index, dtype)

    return lax.collapse(call_unfused(unpack_bytes, words.transpose(0, 2, 4, 1, 3)), 1)


def _unpack_windows(
    words: Integer[Array, "B C H 4 W"], tap_count: int, dtype: DTypeLike
) -> Float[Array, "K M"]:
    """Return a matrix with one column per horizontal window of `tap_count` blocks.

    A column is ordered by (pixel column, tap, channel, pixel row).
    """
    words_per_block = 4 * words.shape[1]
    block_columns = words.shape[-1]
    output_width = block_columns - tap_count + 1
    blocks = words.transpose(1, 3, 0, 2, 4).reshape(words_per_block, -1, block_columns)
    # Without the two barriers, XLA fuses everything into one loop that it cannot vectorise.
    blocks = lax.optimization_barrier(blocks)
    windows = jnp.concatenate([blocks[..., j : j + output_width] for j in range(tap_count)])
    windows = lax.collapse(windows, 1)
    byte_indices = np.arange(4, dtype=words.dtype)
    unpacked = jnp.concatenate([_extract_byte(windows, index, dtype) for index in byte_indices])
    return lax.optimization_barrier(unpacked)


def _extract_byte(words: Array, byte_index: ArrayLike, dtype: DTypeLike) -> Array:
    """Return one byte of each little-endian word, sign-extended if `words` is signed."""
    left_aligned = words << (24 - 8 * byte_index)
    return (left_aligned >> 24).astype(jnp.int32).astype(dtype)
