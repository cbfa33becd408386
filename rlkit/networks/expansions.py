"""Expansion rules, which build each level of a `Fractal` from two copies of the level below.

A rule is a function ``rule(x, skip, first, second)`` that returns the level's shallow and deep
branches, each with the shape of `x`. `Fractal` joins them, and handles weight sharing and drop
path.
"""

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float

from rlkit._independence import assume_independent_samples

__all__ = ["Block", "Expansion", "ExpansionName", "Maps", "extend", "extend_sqz", "wide1"]

Maps = Float[Array, "*B H W C"]
"""Channels-last feature maps."""
type Block = Callable[[Maps], Maps]
"""A function that preserves the shape of feature maps."""
type Expansion = Callable[[Maps, Block, Block, Block], tuple[Maps, Maps]]
"""An expansion rule, with the signature of `extend`."""
ExpansionName = Literal["extend", "wide1", "extend_sqz"]
"""The name of a built-in rule."""


def extend(x: Maps, skip: Block, first: Block, second: Block) -> tuple[Maps, Maps]:
    """Apply the two copies in series (Larsson et al. 2017).

    Args:
        x: Feature maps ``[..., height, width, channels]``.
        skip: The convolution and ReLU of this level.
        first: The first copy of the level below.
        second: The second copy of the level below.

    Returns:
        The shallow branch ``skip(x)`` and the deep branch ``second(first(x))``.

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit.networks import expansions
        >>> x = jnp.ones((1, 1, 1))
        >>> shallow, deep = expansions.extend(x, jnp.negative, lambda x: x + 2, jnp.square)
        >>> shallow.item(), deep.item()
        (-1.0, 9.0)
    """
    return skip(x), second(first(x))


def wide1(x: Maps, skip: Block, first: Block, second: Block) -> tuple[Maps, Maps]:
    """Apply the two copies in parallel, the second at half resolution.

    Args:
        x: Feature maps ``[..., height, width, channels]``.
        skip: The convolution and ReLU of this level.
        first: The first copy of the level below.
        second: The second copy of the level below.

    Returns:
        The shallow branch ``skip(x)``, and the deep branch: the mean of the two copies' outputs.

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit.networks import expansions
        >>> x = jnp.array([0.0, 4.0]).reshape(1, 2, 1)
        >>> _, deep = expansions.wide1(x, jnp.copy, jnp.copy, jnp.copy)
        >>> deep.ravel().tolist()  # The mean of [0, 4] and [2, 2].
        [1.0, 3.0]
    """
    return skip(x), (first(x) + _apply_at_half_resolution(second, x)) / 2


def extend_sqz(x: Maps, skip: Block, first: Block, second: Block) -> tuple[Maps, Maps]:
    """Apply the two copies in series, and the skip at half resolution.

    Args:
        x: Feature maps ``[..., height, width, channels]``.
        skip: The convolution and ReLU of this level.
        first: The first copy of the level below.
        second: The second copy of the level below.

    Returns:
        The shallow branch, `skip` at half resolution, and the deep branch ``second(first(x))``.

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit.networks import expansions
        >>> x = jnp.array([0.0, 4.0]).reshape(1, 2, 1)
        >>> shallow, _ = expansions.extend_sqz(x, jnp.copy, jnp.copy, jnp.copy)
        >>> shallow.ravel().tolist()
        [2.0, 2.0]
    """
    return _apply_at_half_resolution(skip, x), second(first(x))


def _apply_at_half_resolution(block: Block, x: Maps) -> Maps:
    """Apply `block` between 2x2 average pooling and nearest-neighbour upsampling."""
    *batch_shape, height, width, channels = x.shape
    padding = [(0, 0)] * len(batch_shape) + [(0, height % 2), (0, width % 2), (0, 0)]
    with assume_independent_samples():
        padded = jnp.pad(x, padding, "edge")
    half_height = (height + 1) // 2
    half_width = (width + 1) // 2
    pooled = padded.reshape(*batch_shape, half_height, 2, half_width, 2, channels).mean((-4, -2))
    upsampled = block(pooled).repeat(2, axis=-3).repeat(2, axis=-2)
    return upsampled[..., :height, :width, :]
