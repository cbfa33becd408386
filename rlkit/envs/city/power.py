"""Power distribution, as a flood fill on rows packed into 32-bit words."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, UInt32

from rlkit.envs.arrays import any_across_batch
from rlkit.envs.city import tiles
from rlkit.envs.city.arrays import gather_neighbours
from rlkit.envs.city.tiles import has_any

PLANT_CAPACITY = {"coal": 700, "nuclear": 2000}
"""The number of tiles that one plant can power, including the plant itself."""


def compute_powered_tiles(
    grid: Int[Array, "W W"], is_centre: Bool[Array, "W W"]
) -> Bool[Array, "W W"]:
    """Return the conducting tiles that are 4-connected to a plant.

    All plants share their capacity. If it is insufficient, tiles are powered in order of path
    length from a plant, with ties broken in row-major order. `is_centre` marks one tile of
    each building.
    """
    width = len(grid)
    conductors = _pack_bits(has_any(grid, tiles.CONDUCTORS))
    can_exceed_capacity = grid.size > min(PLANT_CAPACITY.values())
    capacity = sum(
        (is_centre & has_any(grid, tiles.encode_kinds(name))).sum() * plant_capacity
        for name, plant_capacity in PLANT_CAPACITY.items()
    )

    def dilate_words(words: Array) -> Array:
        left, down, right, up = gather_neighbours(words)
        horizontal = (words << 1) | (left >> 31) | (words >> 1) | (right << 31)
        return (words | up | down | horizontal) & conductors

    def expand_fill(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        filled, _ = carry
        expanded = dilate_words(filled)
        if can_exceed_capacity:
            within_capacity = jax.lax.population_count(expanded).sum() <= capacity
            expanded = jnp.where(within_capacity, expanded, filled)
        changed = any_across_batch(expanded != filled)
        return expanded, changed

    plants = _pack_bits(has_any(grid, tiles.PLANTS))
    initial = (plants, any_across_batch(plants != 0))
    filled, _ = jax.lax.while_loop(lambda carry: carry[1], expand_fill, initial)
    powered = _unpack_bits(filled, width)
    if not can_exceed_capacity:
        return powered

    # The remaining capacity covers only part of the next frontier.
    frontier = _unpack_bits(dilate_words(filled) & ~filled, width)
    frontier_rank = frontier.cumsum().reshape(frontier.shape)
    return powered | (frontier & (frontier_rank <= capacity - powered.sum()))


def _pack_bits(flags: Bool[Array, "W W"]) -> UInt32[Array, "W K"]:
    width = len(flags)
    bits_per_word = min(width, 32)
    padded = jnp.pad(flags, ((0, 0), (0, -width % bits_per_word)))
    bits = padded.reshape(width, -1, bits_per_word).astype(jnp.uint32)
    shifts = jnp.arange(bits_per_word, dtype=jnp.uint32)[None, None]
    return (bits << shifts).sum(-1)


def _unpack_bits(words: UInt32[Array, "W K"], width: int) -> Bool[Array, "W W"]:
    shifts = jnp.arange(min(width, 32), dtype=jnp.uint32)[None, None]
    return has_any(words[..., None] >> shifts, 1).reshape(width, -1)[:, :width]
