"""Evaluation of POET's agents, split into tasks that any `map` function can run."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from rlkit._checks import check_positive
from rlkit.errors import ConfigError, DivergedError
from rlkit.evolution.domain import Domain, NicheConfig, Seeds
from rlkit.evolution.es import perturb
from rlkit.evolution.poet_state import Niche

type Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""An order-preserving map, such as the built-in `map` or `Executor.map`."""

_jitted_perturb = jax.jit(perturb)


class _Task(NamedTuple):
    """One episode per seed, of perturbations of `params` or, without `key_data`, of `params`."""

    domain: Domain
    config: NicheConfig
    params: PyTree
    seeds: Seeds
    std: float = 0.0
    key_data: np.ndarray | None = None


@dataclasses.dataclass
class Trials:
    """Runs a domain's episodes for `Poet`, and records their returns and lengths.

    The tasks do not depend on `map`, so the results do not depend on the number of workers.

    Attributes:
        domain: The family of environments.
        pairs: The number of mirrored pairs in an ES step.
        episodes: The number of episodes averaged into a score.
        pairs_per_task: The maximum pairs in one task of an ES step. It bounds a worker's memory.
        episodes_per_task: The maximum episodes in one scoring task.
        stochastic: Sample new `Seeds` for every episode. Otherwise, `world` is the niche's seed,
            all members of an ES step share one `chance` seed, and every score in a niche uses the
            same `episodes` distinct `chance` seeds.
        map: Applies a function to a list of tasks and returns the results in order.
    """

    domain: Domain
    pairs: int = 256
    episodes: int = 5
    pairs_per_task: int = 8
    episodes_per_task: int = 1
    stochastic: bool = False
    map: Map = map

    def __post_init__(self) -> None:
        check_positive(pairs=self.pairs, pairs_per_task=self.pairs_per_task)
        check_positive(episodes=self.episodes, episodes_per_task=self.episodes_per_task)
        self._returns: list[float] = []
        self._lengths: list[int] = []

    def scores(
        self, entries: Sequence[tuple[Niche, PyTree]], rng: np.random.Generator
    ) -> list[float]:
        """Score agents without parameter noise.

        Args:
            entries: Pairs of a niche and the parameters to evaluate in it.
            rng: The source of the episode seeds, if `stochastic`.

        Returns:
            The mean return over `episodes` episodes, for each entry.

        Raises:
            DivergedError: If an episode's return is not finite.
        """
        task_groups = []
        for niche, params in entries:
            seeds = self.scoring_seeds(niche, rng)
            task = _Task(self.domain, niche.config, jax.device_get(params), seeds)
            task_groups.append(_split_task(task, self.episodes_per_task))
        return [float(returns.mean()) for returns in self._run_task_groups(task_groups)]

    def populations(
        self, entries: Sequence[tuple[Niche, PyTree, float]], rng: np.random.Generator
    ) -> list[tuple[PRNGKeyArray, np.ndarray]]:
        """Sample and evaluate one ES population per entry.

        Args:
            entries: Triples of a niche, the mean parameters and the noise's standard deviation.
            rng: The source of the noise keys and the episode seeds.

        Returns:
            For each entry, the keys of shape [pairs] and returns of shape [2 * pairs] that
            `Es.tell` takes.

        Raises:
            DivergedError: If an episode's return is not finite.
        """
        task_groups = []
        population_keys = []
        for niche, params, std in entries:
            key_data = _sample_uint32(rng, self.pairs, 2)
            update_seed = _sample_uint32(rng, 1)
            seeds = self._make_seeds(niche, update_seed.repeat(2 * self.pairs), rng)
            seeds = seeds._replace(update=update_seed.item())
            task = _Task(self.domain, niche.config, jax.device_get(params), seeds, std, key_data)
            task_groups.append(_split_task(task, 2 * self.pairs_per_task))
            population_keys.append(_wrap_key_data(key_data))
        return list(zip(population_keys, self._run_task_groups(task_groups), strict=True))

    def scoring_seeds(self, niche: Niche, rng: np.random.Generator) -> Seeds:
        """Return the seeds of one score in `niche`. `rng` is used only if `stochastic`."""
        niche_rng = np.random.default_rng([niche.seed, 1])
        return self._make_seeds(niche, _sample_uint32(niche_rng, self.episodes), rng)

    def take_episodes(self) -> tuple[list[float], list[int]]:
        """Return and clear the returns and lengths of all episodes since the previous call."""
        episodes = (self._returns, self._lengths)
        self._returns = []
        self._lengths = []
        return episodes

    def _make_seeds(
        self, niche: Niche, fixed_chance: np.ndarray, rng: np.random.Generator
    ) -> Seeds:
        count = len(fixed_chance)
        if self.stochastic:
            return Seeds(world=_sample_uint32(rng, count), chance=_sample_uint32(rng, count))
        return Seeds(world=np.full(count, niche.seed, np.uint32), chance=fixed_chance)

    def _run_task_groups(self, task_groups: list[list[_Task]]) -> list[np.ndarray]:
        """Return each group's episode returns. A single `map` call keeps all workers busy."""
        all_tasks = [task for group in task_groups for task in group]
        results = iter(self.map(_run_task, all_tasks))
        group_returns = []
        for group in task_groups:
            group_results = list(itertools.islice(results, len(group)))
            returns, lengths = np.concatenate(group_results, axis=1)
            self._returns += returns.tolist()
            self._lengths += lengths.astype(int).tolist()
            group_returns.append(returns)
        return group_returns


def _split_task(task: _Task, max_episodes: int) -> list[_Task]:
    subtasks = []
    for start in range(0, len(task.seeds.world), max_episodes):
        end = start + max_episodes
        seeds = task.seeds._replace(
            world=task.seeds.world[start:end], chance=task.seeds.chance[start:end]
        )
        key_data = None if task.key_data is None else task.key_data[start // 2 : end // 2]
        subtasks.append(task._replace(seeds=seeds, key_data=key_data))
    return subtasks


def _run_task(task: _Task) -> np.ndarray:
    """Run in a worker. Returns an array of shape [2, B] of episode returns and lengths."""
    count = len(task.seeds.world)
    if task.key_data is None:
        members = jax.tree.map(lambda x: np.broadcast_to(x, (count, *np.shape(x))), task.params)
    else:
        members = _jitted_perturb(task.params, task.std, _wrap_key_data(task.key_data))
    returns, lengths = task.domain.evaluate(dict(task.config), members, task.seeds)
    if np.shape(returns) != (count,) or np.shape(lengths) != (count,):
        raise ConfigError(
            f"domain.evaluate must return {count} returns and lengths, "
            f"got shapes {np.shape(returns)} and {np.shape(lengths)}"
        )
    if not np.isfinite(np.asarray(returns)).all():
        raise DivergedError(f"an episode's return is not finite in the niche {task.config}")
    return np.array([returns, lengths], float)


def _sample_uint32(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.integers(2**32, size=shape, dtype=np.uint32)


def _wrap_key_data(key_data: np.ndarray) -> PRNGKeyArray:
    return jax.random.wrap_key_data(jax.device_put(key_data), impl="threefry2x32")
