"""Trips, which are random walks from zones along roads and rails, and the traffic they generate."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, UInt32

from rlkit.envs.arrays import any_across_batch
from rlkit.envs.city import tiles
from rlkit.envs.city.arrays import DIRECTIONS, gather_neighbours
from rlkit.envs.city.building import PERIMETER_OFFSETS, Map, count_zone_blocks
from rlkit.envs.city.fields import Field
from rlkit.envs.city.tiles import has_any

_MAX_MOVES = 30
_TRAFFIC_PER_TRIP = 50
_MAX_TRAFFIC = 240
_NUCLEAR = tiles.encode_kinds("nuclear")
_SEAPORT = tiles.encode_kinds("seaport")

# The bit layout of `RoadNetwork.tile_flags`.
_EXITS_SHIFT = 3
_IS_ROAD = 1 << 7
_RESIDENTIAL_SHIFT = 8
_DIRECTIONS_MASK = 0b1111


class RoadNetwork(NamedTuple):
    """Lookup tables for trips. They remain valid until the map's tiles change.

    Attributes:
        tile_flags: A bitmask per tile. Bits 0-2 are the zone kinds whose trips end on the tile
            regardless of populations. Bits 3-6 are the `DIRECTIONS` that lead to a road or rail.
            Bit 7 is `carries_traffic`. Bits 8-16 identify the adjacent residential zones, among
            the nine zone table entries around the tile's 3x3 block.
        entry_x, entry_y: The tile on which each zone's trips start.
        connected: Whether the zone has an adjacent road or rail.
    """

    tile_flags: Int[Array, "W W"]
    entry_x: Int[Array, " Z"]
    entry_y: Int[Array, " Z"]
    connected: Bool[Array, " Z"]


class _Trips(NamedTuple):
    """The state of one random walk per zone."""

    x: Array
    y: Array
    reverse_direction: Array  # The direction bit that leads back to the previous tile.
    seed: Array
    active: Array
    arrived: Array


def build_road_network(map_: Map) -> RoadNetwork:
    """Precompute the tables that `simulate_trips` reads."""
    is_passable = has_any(map_.tiles, tiles.ROAD | tiles.RAIL)
    tile_flags = _compute_tile_flags(map_, is_passable)

    width = len(map_.tiles)
    x = map_.zones.x[None] + PERIMETER_OFFSETS[0, :, None]
    y = map_.zones.y[None] + PERIMETER_OFFSETS[1, :, None]
    is_entry = _gather_tiles(jnp.pad(is_passable, 1), x + 1, y + 1)
    # Each key packs (search rank, x, y), so one reduction finds the first entry and its tile.
    tile_count = width**2
    ranks = np.arange(len(x), dtype=np.int32)[:, None]
    sort_keys = ranks * tile_count + x * width + y
    no_entry_key = len(x) * tile_count
    first_key = jnp.where(is_entry, sort_keys, no_entry_key).min(0)
    entry_x, entry_y = jnp.divmod(first_key % tile_count, width)
    return RoadNetwork(tile_flags, entry_x, entry_y, connected=first_key < no_entry_key)


def simulate_trips(
    map_: Map,
    network: RoadNetwork,
    population: Int[Array, " Z"],
    departs: Bool[Array, " Z"],
    seeds: UInt32[Array, " Z"],
    traffic: Field,
) -> tuple[Bool[Array, " Z"], Field]:
    """Run one trip from each zone where `departs` is true.

    Returns:
        Which trips reached a destination, and `traffic` with those trips' traffic added.
    """
    kind = map_.zones.kind
    none_arrived = jnp.zeros_like(departs)

    def run_walks() -> tuple[Array, Field]:
        populated_bits = _compute_populated_bits(population, len(map_.tiles))
        move_trips = functools.partial(_move_trips, network.tile_flags, populated_bits, kind)

        # Only every second move adds traffic. `paths` records its cell, or -1 if not on a road.
        def move_twice(carry: tuple[Array, _Trips, Array]) -> tuple[Array, _Trips, Array]:
            index, trips, paths = carry
            trips, _ = move_trips(trips)
            trips, on_road = move_trips(trips)
            cell_index = (trips.x >> 1) * len(traffic) + (trips.y >> 1)
            return index + 1, trips, paths.at[index].set(jnp.where(on_road, cell_index, -1))

        def should_continue(carry: tuple[Array, _Trips, Array]) -> Array:
            index, trips, paths = carry
            return (index < len(paths)) & any_across_batch(trips.active)

        trips = _Trips(
            x=network.entry_x,
            y=network.entry_y,
            reverse_direction=jnp.zeros_like(kind),
            seed=seeds,
            active=departs,
            arrived=none_arrived,
        )
        paths = jnp.zeros((_MAX_MOVES // 2, len(kind)), jnp.int32)
        path_length, trips, paths = jax.lax.while_loop(
            should_continue, move_twice, (jnp.int32(0), trips, paths)
        )

        def add_traffic(index: Array, flat_traffic: Array) -> Array:
            cell_index = paths[index]
            increment = _TRAFFIC_PER_TRIP * (trips.arrived & (cell_index >= 0))
            cells = flat_traffic.at[jnp.maximum(cell_index, 0)]
            return cells.add(increment, mode="promise_in_bounds")

        flat_traffic = jax.lax.fori_loop(0, path_length, add_traffic, traffic.ravel())
        return trips.arrived, jnp.minimum(flat_traffic, _MAX_TRAFFIC).reshape(traffic.shape)

    return jax.lax.cond(any_across_batch(departs), run_walks, lambda: (none_arrived, traffic))


def decay_traffic(traffic: Field) -> Field:
    """Return the traffic after one cycle of decay."""
    return jnp.maximum(traffic - jnp.where(traffic > 200, 34, 24), 0)


def _compute_tile_flags(map_: Map, is_passable: Bool[Array, "W W"]) -> Int[Array, "W W"]:
    grid = map_.tiles
    block_row = (map_.top + 1).astype(jnp.uint16) // 3
    block_column = (map_.left + 1).astype(jnp.uint16) // 3
    zone_bit = _compute_residential_bit(block_row, block_column)
    first_exit_bit = 1 << _EXITS_SHIFT
    # The engine's ranges of tile numbers end at the centre of these two 4x4 buildings.
    x, y = jnp.indices(grid.shape)
    is_up_to_centre = 4 * (y - map_.left) + (x - map_.top) <= 5
    is_workplace = has_any(grid, tiles.BUILDINGS & ~(tiles.RESIDENTIAL | _NUCLEAR))
    is_workplace |= has_any(grid, _NUCLEAR) & is_up_to_centre
    is_supplier = has_any(grid, tiles.COMMERCIAL | tiles.INDUSTRIAL)
    is_supplier |= has_any(grid, _SEAPORT) & is_up_to_centre
    # The flags that each tile contributes to its four neighbours.
    contributions = (
        is_workplace * tiles.RESIDENTIAL
        | is_supplier * tiles.COMMERCIAL
        | is_passable * first_exit_bit
        | jnp.where(has_any(grid, tiles.RESIDENTIAL), zone_bit, 0)
    )
    tile_flags = tiles.carries_traffic(grid) * _IS_ROAD
    for direction, contribution in enumerate(gather_neighbours(contributions)):
        destination_bits = contribution & ~first_exit_bit
        exit_bit = (contribution & first_exit_bit) << direction
        tile_flags |= destination_bits | exit_bit
    return tile_flags.astype(jnp.int32)


def _move_trips(
    tile_flags: Array, populated_bits: Array, kind: Array, trips: _Trips
) -> tuple[_Trips, Array]:
    """Move each active trip one tile, through a random exit other than the reverse direction.

    Returns:
        The trips, which become inactive at a destination or dead end, and which moved onto a road.
    """
    exits = (_gather_tiles(tile_flags, trips.x, trips.y) >> _EXITS_SHIFT) & _DIRECTIONS_MASK
    exits &= ~trips.reverse_direction
    moves = trips.active & (exits != 0)

    # A linear congruential generator is sufficient here, and far cheaper than `jax.random`.
    seed = trips.seed * np.uint32(1664525) + np.uint32(1013904223)
    # Take the first exit from a random direction onwards, which favours one after a blocked one.
    first_direction = (seed >> 30).astype(jnp.int32)
    later_exits = exits >> first_direction << first_direction
    exits = jnp.where(later_exits != 0, later_exits, exits)
    direction_bit = jnp.where(moves, exits & -exits, 0)  # Isolate the lowest bit.

    x, y = trips.x, trips.y
    for direction, (x_offset, y_offset) in enumerate(DIRECTIONS):
        is_selected = (direction_bit >> direction) & 1
        x = x + is_selected * x_offset
        y = y + is_selected * y_offset

    # Commercial and industrial trips also end next to a populated residential zone.
    flags = _gather_tiles(tile_flags, x, y)
    populated = _gather_tiles(populated_bits, x // 3, y // 3)
    destination_mask = kind | jnp.where(kind == tiles.RESIDENTIAL, 0, populated)
    arrives = moves & has_any(flags, destination_mask)
    next_trips = _Trips(
        x=x,
        y=y,
        reverse_direction=((direction_bit << 2) | (direction_bit >> 2)) & _DIRECTIONS_MASK,
        seed=seed,
        active=moves & ~arrives,
        arrived=trips.arrived | arrives,
    )
    return next_trips, moves & has_any(flags, _IS_ROAD)


def _compute_residential_bit(block_row: Array, block_column: Array) -> Array:
    """Return a zone table entry's bit in `tile_flags`, unique within any 3x3 square of entries."""
    return 1 << (_RESIDENTIAL_SHIFT + block_row % 3 * 3 + block_column % 3).astype(jnp.int32)


def _compute_populated_bits(population: Int[Array, " Z"], width: int) -> Int[Array, "B B"]:
    """For each 3x3 block of tiles, return the bits of the populated zones in the nine around it."""
    block_count = count_zone_blocks(width)
    table_shape = (block_count, block_count)
    zone_bits = _compute_residential_bit(*jnp.indices(table_shape))
    populated_bits = jnp.where(population.reshape(table_shape) > 0, zone_bits, 0)
    padded = jnp.pad(populated_bits, 1)
    shifted = [padded[i : i + block_count, j : j + block_count] for i, j in np.ndindex(3, 3)]
    return functools.reduce(jnp.bitwise_or, shifted)


def _gather_tiles(grid: Array, x: Array, y: Array) -> Array:
    return grid.ravel().take(x * len(grid) + y, mode="clip")
