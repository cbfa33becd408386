"""The walker's terrain configs and their mutation."""

import itertools
from collections.abc import Collection
from typing import Literal, NamedTuple, get_args

import numpy as np

from rlkit.errors import ConfigError
from rlkit.evolution import NicheConfig

Category = Literal["roughness", "pit", "stump", "stair"]
CATEGORIES: tuple[Category, ...] = get_args(Category)


class _SizeMutation(NamedTuple):
    """How the (low, high) range of an obstacle's size mutates. It starts at (0, `initial_high`)."""

    initial_high: float
    step: float
    maximum: float


OBSTACLES = {
    "pit": _SizeMutation(initial_high=0.8, step=0.4, maximum=8),
    "stump": _SizeMutation(initial_high=0.4, step=0.2, maximum=5),
    "stair": _SizeMutation(initial_high=0.4, step=0.2, maximum=5),
}
_MAX_ROUGHNESS = 10
_MAX_STAIR_STEPS = 9

FLAT_CONFIG: NicheConfig = {
    "roughness": 0.0,
    "pit_low": 0.0,
    "pit_high": 0.0,
    "stump_low": 0.0,
    "stump_high": 0.0,
    "stair_low": 0.0,
    "stair_high": 0.0,
    "stair_steps": 0.0,
}
"""The root config. An obstacle is disabled while its upper bound is zero."""


def check_config(config: NicheConfig) -> None:
    """Raise `ConfigError` if a value is negative or NaN, or a size range is empty."""
    for name in FLAT_CONFIG:
        if not config[name] >= 0:
            raise ConfigError(f"{name} must be 0 or more, got {config[name]}")
    for name in OBSTACLES:
        low = config[f"{name}_low"]
        high = config[f"{name}_high"]
        if low > high:
            raise ConfigError(f"{name}_low ({low}) must not exceed {name}_high ({high})")


def mutate_config(
    config: NicheConfig, categories: Collection[str], rng: np.random.Generator
) -> NicheConfig:
    """Return a copy of `config` with every one of `categories` mutated."""
    child = dict(config)
    if "roughness" in categories:
        roughness = round(config["roughness"] + rng.uniform(-0.6, 0.6), 1)
        child["roughness"] = min(max(0.0, roughness), _MAX_ROUGHNESS)
    for name, mutation in OBSTACLES.items():
        if name in categories:
            low, high = _mutate_range(config[f"{name}_low"], config[f"{name}_high"], mutation, rng)
            child[f"{name}_low"] = low
            child[f"{name}_high"] = high
    if "stair" in categories:
        stair_steps = config["stair_steps"] + int(rng.integers(-1, 2))
        child["stair_steps"] = min(max(1.0, stair_steps), _MAX_STAIR_STEPS)
    return child


def _mutate_range(
    low: float, high: float, mutation: _SizeMutation, rng: np.random.Generator
) -> tuple[float, float]:
    """Sample uniformly among the valid ranges whose bounds each differ by at most one step."""
    candidates = []
    for low_change, high_change in itertools.product((-mutation.step, 0, mutation.step), repeat=2):
        new_low = round(low + low_change, 6)
        new_high = round(high + high_change, 6)
        is_changed = low_change != 0 or high_change != 0
        is_ordered = 0 <= new_low <= new_high
        if is_changed and is_ordered and mutation.initial_high <= new_high <= mutation.maximum:
            candidates.append((new_low, new_high))
    if high == 0 or not candidates:
        return 0.0, mutation.initial_high
    return candidates[rng.integers(len(candidates))]
