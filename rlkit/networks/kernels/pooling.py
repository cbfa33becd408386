"""Max pooling, with a gradient that is fast on the CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from rlkit.errors import ConfigError
from rlkit.networks.kernels.blocks import NO_PADDING, compute_block_padding
from rlkit.networks.kernels.convolution import Padding
from rlkit.networks.kernels.transforms import call_unfused

Blocks = Float[Array, "B H stride W stride C"]


def max_pool(
    x: Float[Array, "*B H W C"], size: int, *, stride: int, padding: Padding = "VALID"
) -> Float[Array, "*B H2 W2 C"]:
    """Return the maximum of each ``size x size`` window. The first maximum receives the gradient.

    Raises:
        ConfigError: If the padded images are smaller than the window.
    """
    spatial_shape = x.shape[-3:-1]
    pads = lax.padtype_to_pads(spatial_shape, (size, size), (stride, stride), padding)
    spatial_padding, output_shape = compute_block_padding(spatial_shape, size, stride, pads)
    if min(output_shape) < 1:
        raise ConfigError(
            f"the images are too small for this network: a {size}x{size} pooling window is "
            f"larger than its {spatial_shape[0]}x{spatial_shape[1]} input; use larger images "
            "or another torso"
        )

    images = x.reshape(-1, *x.shape[-3:])
    images = lax.pad(images, x.dtype.type(-jnp.inf), [NO_PADDING, *spatial_padding, NO_PADDING])
    batch_size, height, width, channels = images.shape
    blocks = images.reshape(batch_size, height // stride, stride, width // stride, stride, -1)
    pooled = _pool_blocks(blocks, size)
    return pooled.reshape(*x.shape[:-3], *pooled.shape[1:3], channels)


def _slice_window_elements(blocks: Blocks, size: int) -> list[Array]:
    """Return, for each offset within a window, that element of every window."""
    _, block_rows, stride, block_columns, _, _ = blocks.shape
    output_height = block_rows - (size - 1) // stride
    output_width = block_columns - (size - 1) // stride
    elements = []
    for row_offset, column_offset in np.ndindex(size, size):
        first_row, pixel_row = divmod(row_offset, stride)
        first_column, pixel_column = divmod(column_offset, stride)
        rows = slice(first_row, first_row + output_height)
        columns = slice(first_column, first_column + output_width)
        elements.append(blocks[:, rows, pixel_row, columns, pixel_column])
    return elements


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _pool_blocks(blocks: Blocks, size: int) -> Array:
    return functools.reduce(jnp.maximum, _slice_window_elements(blocks, size))


@_pool_blocks.defjvp
def _pool_blocks_jvp(
    size: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Select tangents by argmax, which transposes to one pass, unlike `lax.reduce_window`."""
    (blocks,) = primals
    (blocks_tangent,) = tangents
    maximum = _pool_blocks(blocks, size)
    argmax = jnp.zeros((), jnp.int32)
    for index, element in reversed(list(enumerate(_slice_window_elements(blocks, size)))):
        argmax = jnp.where(element == maximum, index, argmax)

    def select_tangent(tangent: Array, argmax: Array) -> Array:
        elements = _slice_window_elements(tangent, size)
        terms = [jnp.where(argmax == index, element, 0) for index, element in enumerate(elements)]
        return functools.reduce(jnp.add, terms)

    if jax.default_backend() == "cpu":
        return maximum, call_unfused(select_tangent, blocks_tangent, argmax)
    return maximum, select_tangent(blocks_tangent, argmax)
