"""The padding that divides a strided window operation into blocks of ``stride x stride`` pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from rlkit._microbatching import divide_rounding_up

type Pads = Sequence[tuple[int, int]]

NO_PADDING = (0, 0, 0)  # For one axis of `lax.pad`.


class BlockAlignment(NamedTuple):
    """A convolution whose kernel and padded images consist of whole blocks."""

    kernel: Float[Array, "T S T S C F"]  # Each spatial axis is split into (block, pixel).
    image_padding: list[tuple[int, int, int]]  # For `lax.pad`, on the two spatial axes.
    output_shape: list[int]


def align_to_blocks(
    kernel: Float[Array, "K K C F"], spatial_shape: Sequence[int], stride: int, pads: Pads
) -> BlockAlignment:
    """Pad `kernel` with zeros, and compute the padding of images of `spatial_shape`."""
    kernel_size, _, channels, features = kernel.shape
    block_count = divide_rounding_up(kernel_size, stride)
    kernel_padding = (0, block_count * stride - kernel_size)
    kernel = jnp.pad(kernel, (kernel_padding, kernel_padding, (0, 0), (0, 0)))
    kernel = kernel.reshape(block_count, stride, block_count, stride, channels, features)

    image_padding, output_shape = compute_block_padding(spatial_shape, kernel_size, stride, pads)
    return BlockAlignment(kernel, image_padding, output_shape)


def compute_block_padding(
    spatial_shape: Sequence[int], window_size: int, stride: int, pads: Pads
) -> tuple[list[tuple[int, int, int]], list[int]]:
    """Return the padding for `lax.pad` that leaves whole blocks, and the number of windows."""
    blocks_per_window = divide_rounding_up(window_size, stride)
    output_shape = []
    image_padding = []
    for size, (before, after) in zip(spatial_shape, pads, strict=True):
        output_size = (before + size + after - window_size) // stride + 1
        # Pad or crop the end of the axis to an integer number of blocks.
        blocked_size = (output_size + blocks_per_window - 1) * stride
        image_padding.append((before, blocked_size - size - before, 0))
        output_shape.append(output_size)
    return image_padding, output_shape
