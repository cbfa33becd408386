"""The simulation state, and the schedule on which the rules run."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from rlkit.envs.arrays import any_across_batch
from rlkit.envs.city import fields, growth, power, tiles, trips
from rlkit.envs.city.building import Map, find_building_centres
from rlkit.envs.city.fields import Field

METRICS = ("residential", "commercial", "industrial", "traffic", "plants", "approval")
PHASES_PER_CYCLE = 16


class _Event(NamedTuple):
    """A rule that runs in one phase of every `period`-th cycle. The first cycle is number 1."""

    phase: int
    period: int

    def count_runs(self, elapsed_phases: Array) -> Array:
        """Return how often the rule has run after `elapsed_phases`."""
        cycle_count = (elapsed_phases + PHASES_PER_CYCLE - 1 - self.phase) // PHASES_PER_CYCLE
        return cycle_count // self.period


_ZONE_SCAN = _Event(phase=3, period=1)
_TRAFFIC_DECAY = _Event(phase=10, period=1)
_POWER_SCAN = _Event(phase=11, period=5)
_LAND_SCAN = _Event(phase=12, period=17)
_CRIME_SCAN = _Event(phase=13, period=18)
_DENSITY_SCAN = _Event(phase=14, period=19)

# These run with the zone scan. The periods are in cycles.
_DEMAND_PERIOD = 2
_CENSUS_PERIOD = 4
_CAP_PERIOD = 64
_CAP_CYCLES = np.array([26, 30, 28])

# The values at which an empty city settles during the idle step of gym-city's reset.
_INITIAL_DEMAND = growth.MAX_DEMAND * np.array([1, -1, 1], np.float32)


class State(NamedTuple):
    """The state of one city. Grids are indexed [x, y].

    Attributes:
        map: The terrain, structures and zones.
        powered: Which tiles have power, of shape [W, W].
        traffic, density, pollution, land_value: Integer fields with one cell per 2x2 tiles.
        demand: The residential, commercial and industrial demand, of shape [3].
        censuses: The three populations at the last two censuses, older first, of shape [2, 3].
        steps: The number of steps taken in this episode.
        key: The random key for the rest of the episode.
        crime: An integer field, like `land_value`.
        centroid: The mean (x, y) of the buildings when `density` was computed.
        demand_capped: Which demands cannot exceed zero, for lack of a stadium, airport or seaport.
    """

    map: Map
    powered: Bool[Array, "W W"]
    traffic: Field
    density: Field
    pollution: Field
    land_value: Field
    demand: Float[Array, " 3"]
    censuses: Float[Array, "2 3"]
    steps: Int[Array, ""]
    key: PRNGKeyArray
    crime: Field
    centroid: Int[Array, " 2"]
    demand_capped: Bool[Array, " 3"]


class _CycleState(NamedTuple):
    """The part of `State` that changes on every cycle."""

    population: Array
    traffic: Array
    demand: Array
    censuses: Array
    demand_capped: Array


def init_state(map_: Map, key: PRNGKeyArray) -> State:
    """Return the state of a city on `map_` with zero population."""
    cell_count = math.ceil(len(map_.tiles) / 2)
    zero_field = jnp.zeros((cell_count, cell_count), jnp.int32)
    return State(
        map=map_,
        powered=power.compute_powered_tiles(map_.tiles, find_building_centres(map_)),
        traffic=zero_field,
        density=zero_field,
        pollution=zero_field,
        land_value=zero_field,
        demand=jnp.asarray(_INITIAL_DEMAND),
        censuses=jnp.zeros((2, 3), jnp.float32),
        steps=jnp.int32(0),
        key=key,
        crime=zero_field,
        centroid=jnp.asarray(fields.WORLD_CENTRE),
        demand_capped=jnp.zeros(3, bool),
    )


def metrics(state: State) -> Float[Array, " 6"]:
    """Compute the quantities from which rewards are calculated.

    Args:
        state: The state of one city.

    Returns:
        The values of `METRICS`, of shape [6]: the three populations, the total traffic, the number
        of power-plant tiles, and approval, which is not modelled and is always zero.

    Examples:
        >>> import jax
        >>> from rlkit.envs.city import City, metrics
        >>> state = jax.jit(City(width=6).reset)(jax.random.key(0))
        >>> metrics(state).tolist()
        [0.0, 0.0, 0.0, 0.0, 0.0, 0.0]
    """
    zones = state.map.zones
    populations = growth.sum_populations(zones.kind, zones.population)
    plant_tile_count = tiles.has_any(state.map.tiles, tiles.PLANTS).sum()
    other_metrics = jnp.array([state.traffic.sum(), plant_tile_count, 0], jnp.float32)
    return jnp.concatenate([populations, other_metrics])


def simulate_step(state: State, phases: int) -> State:
    """Run the rules that are scheduled within one environment step of `phases` phases.

    A field whose scan falls within the step is recomputed at the end of the step.
    """
    start_phase = (state.steps + 1) * phases  # gym-city's reset includes one idle step.
    end_phase = start_phase + phases

    def is_due(event: _Event) -> Array:
        return event.count_runs(end_phase) > event.count_runs(start_phase)

    next_powered = power.compute_powered_tiles(state.map.tiles, find_building_centres(state.map))
    state = _simulate_cycles(state, next_powered, start_phase, phases)
    powered = jnp.where(is_due(_POWER_SCAN), next_powered, state.powered)
    map_ = state.map

    def scan_land() -> tuple[Field, Field]:
        # As in the engine, land value depends on the previous scan's pollution.
        land_value = fields.compute_land_value(map_, state.centroid, state.pollution, state.crime)
        return fields.compute_pollution(map_, state.traffic), land_value

    pollution, land_value = _recompute_if(
        is_due(_LAND_SCAN), scan_land, (state.pollution, state.land_value)
    )
    crime = _recompute_if(
        is_due(_CRIME_SCAN),
        lambda: fields.compute_crime(map_, powered, state.density, land_value),
        state.crime,
    )
    density, centroid = _recompute_if(
        is_due(_DENSITY_SCAN),
        lambda: (fields.compute_density(map_), fields.compute_centroid(map_)),
        (state.density, state.centroid),
    )
    return state._replace(
        powered=powered,
        density=density,
        pollution=pollution,
        land_value=land_value,
        crime=crime,
        centroid=centroid,
        steps=state.steps + 1,
    )


def _simulate_cycles(
    state: State, next_powered: Bool[Array, "W W"], start_phase: Array, phases: int
) -> State:
    """Update the zones, traffic and demand in each cycle whose zone scan falls within the step.

    The map is constant during the step, so the road network and the site scores are computed once.
    `next_powered` takes effect after the step's first power scan.
    """
    map_ = state.map
    zones = map_.zones
    start_cycle = _ZONE_SCAN.count_runs(start_phase)
    end_cycle = _ZONE_SCAN.count_runs(start_phase + phases)
    last_decayed_cycle = _TRAFFIC_DECAY.count_runs(start_phase + phases)
    initial_power_scans = _POWER_SCAN.count_runs(start_phase)

    max_cycle_count = math.ceil(phases / PHASES_PER_CYCLE)
    next_key, sample_key = jax.random.split(state.key)
    all_random_values = growth.sample_zone_values(sample_key, max_cycle_count, len(zones.kind))
    road_network = trips.build_road_network(map_)
    population_limits = growth.compute_population_limits(map_.tiles)
    sites = growth.score_sites(
        map_, state.centroid, state.density, state.pollution, state.land_value
    )
    old_zone_power = state.powered[zones.x, zones.y]
    new_zone_power = next_powered[zones.x, zones.y]

    def simulate_cycle(carry: tuple[Array, _CycleState]) -> tuple[Array, _CycleState]:
        index, old = carry
        cycle = start_cycle + index + 1
        random_values = jax.tree.map(lambda values: values[index], all_random_values)

        totals = growth.sum_populations(zones.kind, old.population)
        demand = growth.update_demand(old.demand, totals, old.censuses[0], old.demand_capped)
        demand = jnp.where(cycle % _DEMAND_PERIOD == 0, demand, old.demand)

        attempts_trip = growth.select_trip_origins(zones.kind, old.population, random_values)
        departs = attempts_trip & road_network.connected
        arrived, traffic = trips.simulate_trips(
            map_, road_network, old.population, departs, random_values.walk_seed, old.traffic
        )
        power_is_updated = (cycle - 1) // _POWER_SCAN.period > initial_power_scans
        population = growth.update_populations(
            zones.kind,
            old.population,
            sites,
            demand,
            random_values,
            powered=jnp.where(power_is_updated, new_zone_power, old_zone_power),
            no_road=attempts_trip & ~departs,
            trip_failed=departs & ~arrived,
        )

        censuses = jnp.stack([old.censuses[1], totals])
        checks_cap = cycle % _CAP_PERIOD == _CAP_CYCLES
        new = _CycleState(
            population=population,
            traffic=jnp.where(cycle <= last_decayed_cycle, trips.decay_traffic(traffic), traffic),
            demand=demand,
            censuses=jnp.where(cycle % _CENSUS_PERIOD == 0, censuses, old.censuses),
            demand_capped=jnp.where(checks_cap, totals > population_limits, old.demand_capped),
        )
        # Under `vmap`, the loop continues until every city has reached its `end_cycle`.
        return index + 1, optax.tree.where(cycle <= end_cycle, new, old)

    # The previous step may have ended between a cycle's zone scan and its decay.
    decay_is_pending = _TRAFFIC_DECAY.count_runs(start_phase) < start_cycle
    decays_first = decay_is_pending & (start_cycle <= last_decayed_cycle)
    initial = _CycleState(
        population=zones.population,
        traffic=jnp.where(decays_first, trips.decay_traffic(state.traffic), state.traffic),
        demand=state.demand,
        censuses=state.censuses,
        demand_capped=state.demand_capped,
    )
    _, final = jax.lax.while_loop(
        lambda carry: any_across_batch(start_cycle + carry[0] < end_cycle),
        simulate_cycle,
        (jnp.int32(0), initial),
    )
    return state._replace(
        map=map_._replace(zones=zones._replace(population=final.population)),
        traffic=final.traffic,
        demand=final.demand,
        censuses=final.censuses,
        demand_capped=final.demand_capped,
        key=next_key,
    )


def _recompute_if[T](condition: Bool[Array, ""], compute: Callable[[], T], old: T) -> T:
    """Return `compute()` if `condition`, else `old`. A batch skips `compute` if none needs it."""
    return jax.lax.cond(
        any_across_batch(condition),
        lambda: optax.tree.where(condition, compute(), old),
        lambda: old,
    )
