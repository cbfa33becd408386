"""Array utilities for code that runs on NumPy arrays, under `jit` and under `vmap`."""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool


def get_array_module(array: object) -> ModuleType:
    """Return `numpy` for a NumPy array, and `jax.numpy` for a JAX array or a tracer."""
    return np if isinstance(array, np.ndarray) else jnp


@jax.custom_batching.custom_vmap
def any_across_batch(flags: Bool[Array, "*S"]) -> Bool[Array, ""]:
    """Return `flags.any()`, also reduced over every `vmap` axis.

    With a batched predicate, `vmap` runs both branches of a `cond` and copies the whole carry on
    each iteration of a `while_loop`. An unbatched predicate avoids both costs. The code that it
    guards must therefore be a no-op for a batch element whose `flags` are all false.
    """
    return flags.any()


any_across_batch.def_vmap(lambda axis_size, in_batched, flags: (any_across_batch(flags), False))
