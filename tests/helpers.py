"""Small deterministic gymnasium environments, the examples, and run directory readers."""

import functools
import importlib.util
import itertools
import json
import sys
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import rlkit


class Scripted(gymnasium.Env):
    """Replays episodes from a script, in a cycle.

    An episode is its first observation, then (observation, reward, ending[, lives]) for each step.
    An ending is "", "terminated", "truncated" or "both". All observations share one buffer.
    """

    observation_space = Box(-np.inf, np.inf, (1,), np.float32)
    action_space = Discrete(3)

    def __init__(self, *episodes):
        self.episodes = itertools.cycle(episodes)
        self.buffer = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.buffer[0], *self.script = next(self.episodes)
        return self.buffer, {"lives": 3}

    def step(self, action):
        self.buffer[0], reward, ending, *lives = self.script.pop(0)
        flags = ending in ("terminated", "both"), ending in ("truncated", "both")
        return self.buffer, reward, *flags, {"lives": lives[0] if lives else 3}


class Echo(gymnasium.Env):
    """Observes (episode step, last action), rewards the action, and ends at random."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float32)
    action_space = Discrete(6)

    def __init__(self, on_step=lambda: None, end_chance=0.25):
        self.on_step, self.end_chance = on_step, end_chance

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.array([0, -1], np.float32), {}

    def step(self, action):
        self.on_step()
        self.time += 1
        terminated = self.np_random.random() < self.end_chance
        return np.array([self.time, action], np.float32), float(action), terminated, False, {}


def register_env(monkeypatch, env_class):
    """Give an environment a gymnasium id for the length of a test."""
    name = f"{env_class.__name__}-v0"
    monkeypatch.setitem(
        gymnasium.registry, name, gymnasium.envs.registration.EnvSpec(name, env_class)
    )
    return name


def import_example(name):
    """A script of `examples/`, as a module."""
    return import_script(Path(__file__).parents[1] / "examples" / f"{name}.py")


@functools.cache
def import_script(path):
    name = path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_example(name, run_directory, flags):
    script = import_example(name)
    rlkit.experiment.launch(
        script.train, script.Config, [*flags.split(), "--run-dir", str(run_directory)]
    )


run_paac = functools.partial(run_example, "paac")


def spy_on_rollouts(monkeypatch):
    """A list that gains each call of a collector: its parameters, and the rollout."""
    calls, collect = [], rlkit.Collector.__call__

    def spy(collector, params, key):
        rollout, tally = collect(collector, params, key)
        calls.append(jax.tree.map(np.array, (params, rollout)))
        return rollout, tally

    monkeypatch.setattr(rlkit.Collector, "__call__", spy)
    return calls


def flatten_params(params):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)]).astype(float)


def apply_numpy_mlp(params, obs, head, torso="torso"):
    """A one-layer ReLU torso and one of its heads, in NumPy."""

    def dense(name, x):
        layer = params["params"][name]["Dense_0"]
        return x @ layer["kernel"].T + layer["bias"]

    return dense(head, np.maximum(dense(torso, obs), 0))


def compute_numerical_gradient(loss, params):
    """The flat gradient of `loss(params)`, by finite differences in float64."""
    (leaves, structure), theta = jax.tree.flatten(params), flatten_params(params)

    def at(theta):
        parts = np.split(theta, np.cumsum([leaf.size for leaf in leaves])[:-1])
        return loss(structure.unflatten(map(np.reshape, parts, map(np.shape, leaves))))

    return np.array([at(theta + d) - at(theta - d) for d in 1e-6 * np.eye(len(theta))]) / 2e-6


def read_metrics(run_directory):
    """A run's metrics lines, which must be strict JSON."""
    lines = (run_directory / "metrics.jsonl").read_bytes().splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def read_all_files(run_directory):
    return {path: path.read_bytes() for path in run_directory.rglob("*") if path.is_file()}
