"""Grid operations shared by the city's rules."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Shaped

DIRECTIONS = ((0, -1), (1, 0), (0, 1), (-1, 0))
"""The (x, y) offsets of left, down, right and up: the order in which trips search for an exit."""


def gather_neighbours(grid: Shaped[Array, "H W"]) -> list[Shaped[Array, "H W"]]:
    """Return each cell's neighbour in each of `DIRECTIONS`, with zero padding at the edges."""
    height, width = grid.shape
    padded = jnp.pad(grid, 1)
    return [padded[1 + x : 1 + x + height, 1 + y : 1 + y + width] for x, y in DIRECTIONS]


def downsample_sum(grid: Shaped[Array, "W W"], factor: int) -> Shaped[Array, "C C"]:
    """Sum over `factor` x `factor` blocks. Blocks in the last row and column may be partial."""
    cell_count = math.ceil(len(grid) / factor)
    padded = jnp.pad(grid, (0, cell_count * factor - len(grid)))
    return padded.reshape(cell_count, factor, cell_count, factor).sum((1, 3))


def upsample_nearest(cells: Shaped[Array, "C C"], factor: int, width: int) -> Shaped[Array, "W W"]:
    """Repeat each cell over a `factor` x `factor` block, and crop the result to `width`."""
    return cells.repeat(factor, 0).repeat(factor, 1)[:width, :width]
