"""A sum tree: sampling indices in proportion to their priorities, in logarithmic time.

A tree is a tuple of levels, leaves first. Each level has one row of children per parent. Sums are
recomputed from the children, never incremented, so rounding errors do not accumulate and a zero
sum is exact.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

type SumTree = tuple[Float[Array, "parents children"], ...]

_BRANCHING_FACTOR = 32  # A million leaves need four levels.


def compute_level_shapes(leaf_count: int) -> list[tuple[int, int]]:
    """Return the shape of each level of a tree with `leaf_count` leaves."""
    parent_count = -(-leaf_count // _BRANCHING_FACTOR)
    upper_shapes = compute_level_shapes(parent_count) if parent_count > 1 else []
    return [(parent_count, _BRANCHING_FACTOR), *upper_shapes]


def get_priorities(tree: SumTree, indices: Int[Array, " N"]) -> Float[Array, " N"]:
    """Return the leaves at `indices`."""
    return tree[0][divmod(indices, _BRANCHING_FACTOR)]


def set_priorities(
    tree: SumTree,
    indices: Int[Array, " N"],
    priorities: Float[Array, " N"],
    mask: Bool[Array, " N"],
) -> SumTree:
    """Set the leaves at `indices` where `mask` is true. A duplicate index gets the maximum."""
    parent, child = divmod(indices, _BRANCHING_FACTOR)
    leaves = tree[0]
    # A masked entry gets an out-of-bounds index, which mode="drop" skips.
    leaf_indices = (jnp.where(mask, parent, len(leaves)), child)
    leaves = leaves.at[leaf_indices].set(0, mode="drop")
    leaves = leaves.at[leaf_indices].max(priorities, mode="drop")
    levels = [leaves]
    for level in tree[1:]:
        child_sums = levels[-1][parent].sum(axis=-1)
        parent, child = divmod(parent, _BRANCHING_FACTOR)
        levels.append(level.at[parent, child].set(child_sums))
    return tuple(levels)


def sample_indices(tree: SumTree, key: PRNGKeyArray, sample_count: int) -> Int[Array, " N"]:
    """Sample leaves independently. One with priority zero is returned only if all are zero."""
    # Gumbel-max at each level: with one uniform number, rounding could select a zero leaf.
    noise = jax.random.gumbel(key, (len(tree), sample_count, _BRANCHING_FACTOR), jnp.float32)
    indices = jnp.zeros(sample_count, jnp.int32)
    for depth, level in enumerate(reversed(tree)):
        child = jnp.argmax(jnp.log(level[indices]) + noise[depth], axis=-1)
        indices = indices * _BRANCHING_FACTOR + child.astype(jnp.int32)
    return indices
