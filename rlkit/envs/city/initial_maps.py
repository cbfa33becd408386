"""Random generation of an episode's initial map."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from rlkit.envs.city import tiles
from rlkit.envs.city.building import NO_OP, Map, apply_tool
from rlkit.envs.city.tiles import TOOLS

_WORLD_SHAPE = (120, 100)
_RIVER_BRANCH_POINTS = 50
_RIVER_RADIUS = 3.0
_LAKE_COUNT = 10
_FOREST_COUNT = 50
_PUZZLE_ZONE_COUNT = 5


def sample_terrain(key: PRNGKeyArray, width: int) -> Int[Array, "W W"]:
    """Sample a square crop of a 120x100 world with a river, lakes and forests.

    All three features are unions of discs, so only the crop has to be rasterised.
    """
    world_shape = jnp.array([max(side, width) for side in _WORLD_SHAPE], jnp.float32)
    crop_key, river_key, lake_key, forest_key, tree_key = jax.random.split(key, 5)
    crop_origin = jnp.floor(jax.random.uniform(crop_key, (2,)) * (world_shape - width + 1))

    def rasterise_discs(
        centres: Float[Array, "N 2"], radii: Float[Array, " N"]
    ) -> Bool[Array, "W W"]:
        offsets = (centres - crop_origin[None])[..., None] - jnp.arange(width)[None, None]
        squared_distances = offsets[:, 0, :, None] ** 2 + offsets[:, 1, None, :] ** 2
        return (squared_distances <= radii[:, None, None] ** 2).any(0)

    def sample_discs(
        key: PRNGKeyArray, count: int, min_radius: float, max_radius: float
    ) -> Bool[Array, "W W"]:
        uniform = jax.random.uniform(key, (count, 3))
        centres = uniform[:, :2] * world_shape[None]
        radii = min_radius + uniform[:, 2] * (max_radius - min_radius)
        return rasterise_discs(centres, radii)

    river_points = _sample_river_points(river_key, world_shape)
    is_river = rasterise_discs(river_points, jnp.full(len(river_points), _RIVER_RADIUS))
    is_lake = sample_discs(lake_key, _LAKE_COUNT, min_radius=2, max_radius=7)
    is_forest = sample_discs(forest_key, _FOREST_COUNT, min_radius=3, max_radius=8)
    has_trees = is_forest & jax.random.bernoulli(tree_key, 0.75, is_forest.shape)
    land = tiles.LAND | (has_trees * tiles.FOREST)
    return jnp.where(is_river | is_lake, tiles.WATER, land).astype(jnp.int32)


def add_random_builds(key: PRNGKeyArray, map_: Map, tools: tuple[str, ...]) -> Map:
    """Apply between 0 and W²/10 random actions from `tools`, and mark the results static."""
    width = len(map_.tiles)
    max_count = map_.tiles.size // 10
    count_key, tool_key, position_key = jax.random.split(key, 3)
    available_tools = jnp.array([TOOLS.index(name) for name in tools])
    sampled_tools = jax.random.choice(tool_key, available_tools, (max_count,))
    count = jax.random.randint(count_key, (), 0, max_count + 1)
    padded_tools = jnp.where(jnp.arange(max_count) < count, sampled_tools, NO_OP)
    positions = jax.random.randint(position_key, (max_count, 2), 0, width)
    return _apply_static_builds(map_, padded_tools, positions)


def add_power_puzzle(key: PRNGKeyArray, map_: Map) -> Map:
    """Attempt five static residential zones at random positions, then add a static nuclear plant.

    The plant is placed on a random free site. If there is none, it overwrites an occupied one.
    """
    width = len(map_.tiles)
    zone_key, plant_key = jax.random.split(key)
    zone_tools = jnp.full(_PUZZLE_ZONE_COUNT, TOOLS.index("residential"))
    zone_positions = jax.random.randint(zone_key, (_PUZZLE_ZONE_COUNT, 2), 1, width - 1)
    map_ = _apply_static_builds(map_, zone_tools, zone_positions)

    plant_size = tiles.BUILDING_SIZES["nuclear"]
    is_occupied = map_.static | tiles.has_any(map_.tiles, tiles.WATER)
    site_is_blocked = jax.lax.reduce_window(
        is_occupied, False, jax.lax.bitwise_or, (plant_size, plant_size), (1, 1), "VALID"
    )
    site_priority = jax.random.uniform(plant_key, site_is_blocked.shape) - site_is_blocked
    top, left = jnp.divmod(site_priority.argmax(), len(site_priority))
    return apply_tool(map_, TOOLS.index("nuclear"), top + 1, left + 1, static=True, force=True)


def _sample_river_points(key: PRNGKeyArray, world_shape: Float[Array, " 2"]) -> Float[Array, "N 2"]:
    """Sample two random walks in opposite directions, from the middle third of the world."""
    source_key, turn_key = jax.random.split(key)
    uniform = jax.random.uniform(source_key, (3,))
    source = world_shape * (1 + uniform[:2]) / 3
    initial_headings = jnp.pi * (2 * uniform[2] + np.array([[0], [1]]))
    turns = 0.2 * jax.random.normal(turn_key, (2, _RIVER_BRANCH_POINTS))
    headings = initial_headings + turns.cumsum(1)
    directions = jnp.stack([jnp.cos(headings), jnp.sin(headings)], -1)
    offsets = 2 * directions.cumsum(1).reshape(-1, 2)
    return source[None] + offsets


def _apply_static_builds(map_: Map, tools: Int[Array, " N"], positions: Int[Array, "N 2"]) -> Map:
    def apply_build(map_: Map, build: tuple[Array, Array]) -> tuple[Map, None]:
        tool, (x, y) = build
        return apply_tool(map_, tool, x, y, static=True), None

    map_, _ = jax.lax.scan(apply_build, map_, (tools, positions))
    return map_
