"""Promotion of half-precision inputs, whose sums and squares overflow or lose small terms."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PyTree


def promote_to_float32(tree: PyTree) -> PyTree:
    """Cast each array to float32, unless its floating-point dtype is wider."""

    def promote_leaf(leaf: ArrayLike) -> Array:
        return jnp.asarray(leaf, jnp.result_type(leaf, jnp.float32))

    return jax.tree.map(promote_leaf, tree)
