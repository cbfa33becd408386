"""City steps per second with random actions, for 1 to 1,024 maps.

`scan` is whole episodes in one compiled call, resets included, with nothing observed. `envs` is
`rlkit.envs.make`, which brings every observation to the host. `built` is `scan` on a full grid of
roads and zones, where trips cost the most.
"""

import argparse
import time

import jax
import numpy as np

from rlkit import envs
from rlkit.envs.city import City


def measure_rate(run_episode, steps, seconds):
    """The best rate over `seconds` of calls, after one call that compiles."""
    run_episode()
    times = []
    while sum(times) < seconds:
        start = time.perf_counter()
        run_episode()
        times.append(time.perf_counter() - start)
    return steps / min(times)


def make_town_actions(city):
    """Actions for blocks of two zones between wired roads, and a plant."""
    width, kinds = city.width, ["residential", "residential", "commercial", "industrial"]
    lines = [(x, y) for x in range(width) for y in range(width) if x % 4 == 3 or y % 7 == 6]
    zones = [(x, y) for x in range(1, width - 1, 4) for y in range(width - 1) if y % 7 in (1, 4)]
    plan = [(tool, x, y) for tool in ("road", "wire") for x, y in lines]
    plan += [(kinds[i % 4], x, y) for i, (x, y) in enumerate(zones)]
    return np.array([city.action(*order) for order in [*plan, ("nuclear", 1, 1)]])


def measure_scan(city, maps, seconds):
    def run_episode(state, actions):
        return jax.lax.scan(lambda state, action: city.step(state, action)[:2], state, actions)

    reset, run_episode = jax.jit(jax.vmap(city.reset)), jax.jit(jax.vmap(run_episode))
    keys, shape = jax.random.split(jax.random.key(0), maps), (maps, city.max_steps)
    actions = np.random.default_rng(0).integers(city.num_actions, size=shape)
    random = measure_rate(
        lambda: run_episode(reset(keys), actions)[1].block_until_ready(), actions.size, seconds
    )

    idle, plan, state = (
        np.full(shape, city.action("no_op", 0, 0)),
        make_town_actions(city),
        reset(keys),
    )
    plan = np.append(plan, idle[0, : -len(plan) % city.max_steps])
    for part in plan.reshape(-1, city.max_steps):
        state, _ = run_episode(state, np.broadcast_to(part, shape))
    return random, measure_rate(
        lambda: run_episode(state, idle)[1].block_until_ready(), idle.size, seconds
    )


def measure_envs(city, maps, seconds):
    actions = np.random.default_rng(0).integers(city.num_actions, size=(city.max_steps, maps))
    with envs.make(city, maps) as batch:

        def episode():
            batch.reset()
            for row in actions:
                batch.step(row)

        return measure_rate(episode, actions.size, seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--maps", type=int, nargs="+", default=[1, 4, 16, 64, 256, 1024])
    parser.add_argument("--width", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=2, help="for each figure")
    args = parser.parse_args()
    city = City(args.width)
    print(f"{city.width}x{city.width} maps on {jax.devices()[0].device_kind}\n")
    print("| Maps | `scan` | `built` | `envs` |\n|---|---|---|---|")
    for maps in args.maps:
        figures = (
            maps,
            *measure_scan(city, maps, args.seconds),
            measure_envs(city, maps, args.seconds),
        )
        print("| " + " | ".join(f"{x:,.0f}" for x in figures) + " |", flush=True)
