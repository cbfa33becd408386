"""Background subtraction: the per-pixel median of a batch, and differences from it."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from rlkit.errors import ConfigError


def check_background_images(images: Shaped[Array, "B C H W"]) -> None:
    """Raise `ConfigError` for ``blank_obs``, which under `jit` only its batch size identifies."""
    is_traced = isinstance(images, jax.core.Tracer)
    is_blank = len(images) < 2 if is_traced else not np.any(images)
    if is_blank:
        raise ConfigError(
            "subtract_background computes each pixel's median from the observations passed to "
            "`init`, so it requires several real observations, not `blank_obs`; pass "
            "rlkit.envs.random_observations(env)"
        )


def estimate_background(images: Shaped[Array, "B C H W"]) -> Float[Array, "C H W"]:
    """Return the median image in bfloat16, or NaN if `images` is all zero.

    NaN makes the network's outputs NaN, which reports a blank batch that `jit` hid from
    `check_background_images`.
    """
    median = jnp.round(jnp.median(images.astype(jnp.float32), axis=0))
    return jnp.where(jnp.any(images), median, jnp.nan).astype(jnp.bfloat16)


def subtract_background(
    images: Shaped[Array, "B C H W"], background: Float[Array, "C H W"]
) -> Shaped[Array, "B C H W"]:
    """Return ``images - background``, clipped so that uint8 and float images give equal values."""
    difference = jnp.clip(images - background[None], -127, 127)
    return difference.astype("int8") if images.dtype == jnp.uint8 else difference
