"""Estimates of the peak memory of ES and POET, for `runs.memory_limits`."""

from typing import Any

import jax

from rlkit.experiment import memory_estimates
from rlkit.experiment.memory_estimates import NetworkSize
from rlkit.runs.memory_limits import Allocation

_MEMBER_PARAM_COPIES = 2  # The flat members, and their pytree.
_AGENT_PARAM_COPIES = 12  # With optimiser state, the champion, a proposal and a checkpoint.
_JSON_PARAM_COPIES = 15  # A champion as Python floats and as text.
_EPISODE_BYTES = 200  # Its key, its seeds, and its return and length as Python numbers.
_TASK_BYTES = 3_000  # Its views of the seeds, its future and its result.
_WORKER_BYTES = 300 * 10**6  # A process that has imported JAX and compiled a task.
_CITY_STEP_BYTES = 32  # The key and the reward of each step of an episode.


def estimate_es_memory(config: Any) -> list[Allocation]:
    """Return the allocations of a `GameEsFlags`, excluding its environments and one network."""
    network = memory_estimates.measure_network(config)
    member_bytes = config.num_envs * _MEMBER_PARAM_COPIES * network.param_bytes
    member_flags = {"num_envs": config.num_envs} | network.flags
    return [
        Allocation("the members' parameters", member_bytes, member_flags, "device"),
        Allocation("the returns", 2 * config.pairs * _EPISODE_BYTES, {"pairs": config.pairs}),
    ]


def estimate_poet_memory(config: Any, process_count: int) -> list[Allocation]:
    """Return the allocations of a `PoetFlags` with `process_count` local worker processes."""
    network = _measure_agent(config)
    reproduction_period = config.steps_before_transfer * config.adjust_interval
    reproduction_count = config.iterations // reproduction_period
    niche_count = config.max_niches
    if config.alone is not None:
        niche_count = 1
    elif config.start_from is None:
        niche_count = min(niche_count, 1 + reproduction_count)  # Each admits at most one.
    agent_bytes = (niche_count * _AGENT_PARAM_COPIES + _JSON_PARAM_COPIES) * network.param_bytes
    niche_flags = {"max_niches": config.max_niches}

    population_bytes = _compute_evaluation_bytes(2 * config.pairs, 2 * config.pairs_per_task)
    score_bytes = _compute_evaluation_bytes(config.episodes, config.episodes_per_task)
    score_count = max(2 * niche_count, config.children)
    score_flags = {"episodes": config.episodes, "children": config.children} | niche_flags
    population_flags = {"pairs": config.pairs} | niche_flags
    allocations = [
        Allocation("the agents", agent_bytes, niche_flags | network.flags),
        Allocation("the ES steps", niche_count * population_bytes, population_flags),
        Allocation("the scores", score_count * score_bytes, score_flags),
    ]
    if config.ray is not None:
        return allocations

    task_bytes = _compute_task_bytes(config, network, on_cpu=process_count > 0)
    task_flags = {
        "pairs_per_task": config.pairs_per_task,
        "episodes_per_task": config.episodes_per_task,
        **network.flags,
    }
    if not process_count:
        return [*allocations, Allocation("a task", task_bytes, task_flags, "device")]
    worker_flags = {"workers": process_count} | task_flags
    worker_bytes = process_count * (_WORKER_BYTES + task_bytes)
    return [*allocations, Allocation("the workers", worker_bytes, worker_flags, "workers")]


def _measure_agent(config: Any) -> NetworkSize:
    if config.protocol is None:
        return NetworkSize(memory_estimates.count_bytes(config.family.zeros()), 0, 0, {})
    obs = memory_estimates.describe_observation(config.protocol)
    flags = obs.flags | {"channels": config.channels, "n_recs": config.n_recs}
    return memory_estimates.trace_network(config.family.network, obs, flags)


def _compute_evaluation_bytes(episode_count: int, episodes_per_task: int) -> int:
    """Return the host memory for the inputs and results of `episode_count` episodes."""
    task_count = -(-episode_count // episodes_per_task)
    return episode_count * _EPISODE_BYTES + task_count * _TASK_BYTES


def _compute_task_bytes(config: Any, network: NetworkSize, *, on_cpu: bool) -> int:
    es_member_count = 2 * min(config.pairs, config.pairs_per_task)
    scoring_member_count = min(config.episodes, config.episodes_per_task)
    member_count: int = max(es_member_count, scoring_member_count)
    member_bytes = member_count * _MEMBER_PARAM_COPIES * network.param_bytes
    if config.protocol is None:
        return member_bytes
    # The CPU runs one episode at a time, and an accelerator all of a task's at once.
    episode_count = 1 if on_cpu or jax.default_backend() == "cpu" else member_count
    episode_bytes: int = network.backward_bytes + config.max_step * _CITY_STEP_BYTES
    return member_bytes + episode_count * episode_bytes
