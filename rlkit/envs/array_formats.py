"""Conversion of a batch of one array space to an image or a vector, on NumPy or JAX arrays."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from rlkit.envs.arrays import get_array_module
from rlkit.envs.layouts import Layout

_PIXEL_MAX = 255
# A wider range, such as that of int32, says nothing about the scale of the values.
_MAX_SCALED_RANGE = 2**16


class BoxFormat:
    """Converts a `Box` to images ``[C, H, W]`` on the scale 0 to 255, or to vectors.

    An image of bytes or booleans is uint8, and everything else is float32. The bounds of an image
    map to 0 and 255, and an unbounded one is multiplied by 255. Among vectors only those of bytes
    are scaled, to [0, 1].

    Args:
        space: The space of one observation.
        layout: The layout of `space`.
        rescale: If false, keep the values, and keep a vector of bytes as uint8.

    Attributes:
        limits: The converted lower and upper bounds, stacked.
    """

    def __init__(self, space: Box, layout: Layout, *, rescale: bool) -> None:
        self._layout = layout
        self._scaling: tuple[np.ndarray, np.ndarray] | None = None
        is_image = layout != "flat"
        is_byte = space.dtype == np.uint8
        is_output_byte = (is_image and (is_byte or space.dtype == bool)) if rescale else is_byte
        self._dtype = np.uint8 if is_output_byte else np.float32

        bounds = np.stack([space.low, space.high])
        with np.errstate(over="ignore"):  # A float64 bound may be infinite in float32.
            if rescale and (is_image or is_byte):
                low, high = self._arrange_axes(bounds).astype(np.float32)
                self._scaling = _compute_scaling(low, high, _PIXEL_MAX if is_image else 1)
            self.limits = self(bounds)

    def __call__(self, batch: Any) -> Any:
        batch = self._arrange_axes(batch)
        if self._scaling is not None:
            offset, scale = self._scaling
            batch = (batch.astype(np.float32) - offset[None]) * scale[None]
            if self._dtype is np.uint8:
                batch = batch.round().clip(0, _PIXEL_MAX)
        if isinstance(batch, np.ndarray):
            return np.ascontiguousarray(batch, self._dtype)
        return batch.astype(self._dtype)

    def _arrange_axes(self, batch: Any) -> Any:
        batch_size = batch.shape[0]
        if self._layout == "flat":
            return batch.reshape(batch_size, -1)
        if self._layout == "channels_last" and batch.ndim > 3:
            batch = batch.swapaxes(-1, -2).swapaxes(-2, -3)
        return batch.reshape(batch_size, -1, *batch.shape[-2:])


class OneHotFormat:
    """Converts `Discrete` or `MultiDiscrete` values to concatenated one-hot float32 vectors."""

    def __init__(self, space: Discrete | MultiDiscrete) -> None:
        sizes = np.ravel(space.n if isinstance(space, Discrete) else space.nvec)
        starts = np.ravel(space.start)
        # Output element `i` is 1 if the component `_components[i]` equals `_values[i]`.
        self._components = np.repeat(np.arange(len(sizes)), sizes)
        self._values = np.concatenate([np.arange(size) for size in sizes]) + starts.repeat(sizes)
        self.limits = np.repeat(np.float32([[0], [1]]), len(self._values), axis=1)

    def __call__(self, batch: Any) -> Any:
        components = batch.reshape(batch.shape[0], -1)[:, self._components]
        return (components == self._values[None]).astype(np.float32)


def format_mask(batches: list[Any]) -> Any:
    """Concatenate the parts of an action mask, such as one for each head, into booleans."""
    xp = get_array_module(batches[0])
    return xp.concatenate([batch.reshape(batch.shape[0], -1) != 0 for batch in batches], axis=1)


def _compute_scaling(
    low: np.ndarray, high: np.ndarray, target: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the offset and scale that map the bounds to 0 and `target`, or None if they are."""
    if np.all(low == 0) and np.all(high == target):
        return None
    extent = high - low
    is_bounded = extent <= _MAX_SCALED_RANGE
    offset = np.where(is_bounded, low, np.float32(0))
    return offset, target / np.where(is_bounded & (extent > 0), extent, np.float32(1))
