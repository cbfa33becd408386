"""A POET domain with closed-form scores. It is a module so that workers can import it."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from rlkit.evolution import Es, Poet, Trials


@dataclass
class FakeDomain:
    """An agent with parameter `w` scores ``100 - 10 * abs(w - x)`` in the niche with config `x`.

    Attributes:
        child_positions: If not empty, each mutation pops its x from the front of this list.
        noise_scale: The scale of a term in the return that depends on the episode's seeds.
        kill_marker: The first ES task that finds this file deletes it and kills its process.
    """

    child_positions: list | None = None
    noise_scale: float = 0.0
    kill_marker: Path | None = None

    def mutate(self, config, rng):
        if self.child_positions:
            return {"x": self.child_positions.pop(0)}
        return {"x": config["x"] + rng.normal()}

    def describe(self, config):
        return [config["x"]]

    def evaluate(self, config, members, seeds):
        if self.kill_marker and seeds.update is not None:
            try:
                self.kill_marker.unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            except FileNotFoundError:
                pass
        noise = self.noise_scale * (seeds.chance % 7 + seeds.world % 5)
        returns = 100 - 10 * abs(np.asarray(members["w"]) - config["x"]) + noise
        return returns, np.full(len(returns), 3)


def make_root(x, w, seed=0):
    return {"x": x}, seed, {"w": np.float32(w)}


def make_poet(map_=map, kill_marker=None):
    """Build a `Poet` that admits, transfers and retires within a few iterations."""
    trials = Trials(
        FakeDomain(noise_scale=0.1, kill_marker=kill_marker),
        pairs=5,
        episodes=3,
        pairs_per_task=2,
        episodes_per_task=2,
        stochastic=True,
        map=map_,
    )
    es = Es(learning_rate=0.3)
    return Poet(trials, es, repro_threshold=50, mc_lower=50, mc_upper=99, children=3, max_niches=2)


def run_iteration(poet, state):
    return poet.transfer(poet.optimise(poet.reproduce(state)))


def run_poet(poet, iterations=4):
    state = poet.init(7, [make_root(0, 1)])
    for _ in range(iterations):
        state = run_iteration(poet, state)
    return state


def assert_states_equal(actual, expected):
    def remove_arrays(state):
        return state._replace(agents=list(state.agents), champions=())

    assert remove_arrays(actual) == remove_arrays(expected)
    jax.tree.map(np.testing.assert_array_equal, actual.agents, expected.agents)
    jax.tree.map(np.testing.assert_array_equal, actual.champions, expected.champions)
