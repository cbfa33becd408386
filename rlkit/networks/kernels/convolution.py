"""Two-dimensional convolution, with different lowerings for the CPU and for accelerators.

XLA's fast CPU convolution requires channels-last images and an HWIO kernel. It converts other
layouts only outside loops, so the usual gradients of `lax.conv` are about ten times slower inside
`lax.scan`. The CPU lowering writes each derivative in the layouts whose transpose is the fast one.
"""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Shaped

from rlkit._independence import assume_independent_samples
from rlkit.errors import ConfigError
from rlkit.networks.kernels import byte_convolution
from rlkit.networks.kernels.blocks import NO_PADDING, Pads, align_to_blocks

Padding = Literal["VALID", "SAME"]


def convolve(
    images: Shaped[Array, "B H W C"] | Shaped[Array, "B C H W"],
    kernel: Float[Array, "K K C F"],
    *,
    stride: int,
    padding: Padding,
    channels_first: bool,
) -> Float[Array, "B H2 W2 F"]:
    """Cross-correlate `images` with `kernel`, in the kernel's dtype. The result is channels-last.

    Raises:
        ConfigError: If the padded images are smaller than the kernel.
    """
    kernel_size = len(kernel)
    height, width = images.shape[2:] if channels_first else images.shape[1:3]
    pads = lax.padtype_to_pads((height, width), kernel.shape[:2], (stride, stride), padding)
    if min(height + sum(pads[0]), width + sum(pads[1])) < kernel_size:
        raise ConfigError(
            f"the images are too small for this network: a {kernel_size}x{kernel_size} kernel is "
            f"larger than its {height}x{width} input; use larger images or another torso"
        )
    options: dict[str, Any] = {"stride": stride, "pads": pads, "channels_first": channels_first}
    if jax.export.is_symbolic_dim(images.shape[0]):  # `convolve_bytes` needs the batch size.
        return convolve_with_lax(images, kernel, **options)
    with assume_independent_samples():
        return lax.platform_dependent(
            images,
            kernel,
            cpu=functools.partial(_convolve_on_cpu, **options),
            default=functools.partial(convolve_with_lax, **options),
        )


def convolve_with_lax(
    images: Array, kernel: Array, *, stride: int, pads: Pads, channels_first: bool
) -> Array:
    """Convolve with XLA's native operation."""
    layouts = ("NCHW" if channels_first else "NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        images.astype(kernel.dtype), kernel, (stride, stride), pads, dimension_numbers=layouts
    )


def _convolve_on_cpu(
    images: Array, kernel: Array, *, stride: int, pads: Pads, channels_first: bool
) -> Array:
    is_8_bit = images.dtype in (jnp.uint8, jnp.int8)
    if is_8_bit and channels_first and stride == byte_convolution.STRIDE:
        return byte_convolution.convolve_bytes(images, kernel, pads)
    if channels_first:
        images = jnp.moveaxis(images, 1, -1)
    return _convolve_channels_last(images.astype(kernel.dtype), kernel, stride, tuple(pads))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _convolve_channels_last(images: Array, kernel: Array, stride: int, pads: Pads) -> Array:
    return convolve_with_lax(images, kernel, stride=stride, pads=pads, channels_first=False)


@_convolve_channels_last.defjvp
def _convolve_channels_last_jvp(
    stride: int, pads: Pads, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    images, kernel = primals
    images_tangent, kernel_tangent = tangents
    images_term = _convolve_images_tangent(images_tangent, kernel, stride, pads)
    kernel_term = _convolve_kernel_tangent(images, kernel_tangent, stride, pads)
    return _convolve_channels_last(images, kernel, stride, pads), images_term + kernel_term


def _convolve_images_tangent(tangent: Array, kernel: Array, stride: int, pads: Pads) -> Array:
    """Convolve the images' tangent with `kernel`, so that the transpose has the fast layouts."""
    if stride > 1:  # The transpose of a strided convolution would mostly multiply zeros.
        tangent, kernel = _fold_stride(tangent, kernel, stride, pads)
        pads = [(0, 0), (0, 0)]
    kernel = _transpose_in_memory(kernel, (0, 1, 3, 2))
    layouts = ("NHWC", "HWOI", "NHWC")
    return lax.conv_general_dilated(tangent, kernel, (1, 1), pads, dimension_numbers=layouts)


def _convolve_kernel_tangent(images: Array, tangent: Array, stride: int, pads: Pads) -> Array:
    """Convolve `images` with the kernel's tangent, so that the transpose has the fast layouts."""
    outputs = lax.conv_general_dilated(
        _transpose_in_memory(images, (3, 1, 2, 0)),
        _transpose_in_memory(tangent, (2, 0, 1, 3)),
        (stride, stride),
        pads,
        dimension_numbers=("CHWN", "IHWO", "HWNC"),
    )
    return lax.optimization_barrier(outputs).transpose(2, 0, 1, 3)


def _fold_stride(
    images: Float[Array, "B H W C"], kernel: Float[Array, "K K C F"], stride: int, pads: Pads
) -> tuple[Array, Array]:
    """Return the operands of an equal convolution that has a stride of 1 and no padding.

    Each block of ``stride x stride`` pixels becomes one pixel with more channels (space-to-depth).
    """
    kernel, image_padding, _ = align_to_blocks(kernel, images.shape[1:3], stride, pads)
    images = lax.pad(images, jnp.zeros((), images.dtype), [NO_PADDING, *image_padding, NO_PADDING])
    batch_size, height, width, channels = images.shape
    blocks = images.reshape(
        batch_size, height // stride, stride, width // stride, stride * channels
    )
    return lax.collapse(blocks.swapaxes(2, 3), 3), lax.collapse(kernel.swapaxes(1, 2), 2, 5)


def _transpose_in_memory(array: Array, axes: tuple[int, ...]) -> Array:
    """Transpose `array`. The barrier prevents XLA from folding that into a convolution's layout."""
    return lax.optimization_barrier(array.transpose(axes))
