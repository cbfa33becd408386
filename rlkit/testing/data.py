"""Seeded synthetic data that always contains the edge cases which real samples rarely do."""

import enum
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from rlkit._checks import check_count, check_fraction
from rlkit._records import Rollout
from rlkit.errors import ConfigError
from rlkit.replay import Batch

_PER_SAMPLE_NAMES = ("value", "next_value", "old_value", "target", "advantage")
_PER_ACTION_NAMES = (
    "q",
    "next_q",
    "next_online_q",
    "target_q",
    "logits",
    "next_logits",
    "old_logits",
)


class _Event(enum.IntEnum):
    """What happens at one timestep of one environment."""

    CONTINUATION = 0
    LOST_LIFE = 1
    TERMINATION = 2
    TRUNCATION = 3
    RESET = 4


_EPISODE_END_EVENTS = (_Event.TERMINATION, _Event.TRUNCATION)
_EVENT_PROBABILITIES = (0.7, 0.1, 0.1, 0.1)  # Of all but RESET, which follows each episode's end.


def rollout(
    seed: int = 0,
    *,
    length: int = 6,
    num_envs: int = 4,
    obs_shape: tuple[int, ...] = (5,),
    num_actions: int = 3,
) -> Rollout:
    """Generate a random rollout that follows the collector's conventions.

    At timestep 0, environment 0 terminates, environment 1 is truncated and environment 2 loses a
    life. So every kind of episode boundary is present, and so are reset steps.

    Args:
        seed: The random seed.
        length: The number of timesteps T, at least 2.
        num_envs: The number of environments B, at least 3.
        obs_shape: The shape of one observation. With three axes it is a uint8 image, and otherwise
            standard normal.
        num_actions: The size of the action space.

    Returns:
        A `Rollout` of shape ``[T, B]``, with no extras or recurrent state.

    Raises:
        ConfigError: If `length` or `num_envs` is too small.

    Examples:
        >>> from rlkit import testing
        >>> rollout = testing.rollout(length=2, num_envs=3)
        >>> print(rollout.discount(0.5)[0], rollout.valid[1])
        [0.  0.5 0. ] [False False  True]
    """
    check_count(num_actions=num_actions, length=length, num_envs=num_envs)
    if length < 2 or num_envs < 3:
        raise ConfigError(
            "length must be at least 2 and num_envs at least 3, to contain every kind of episode "
            f"boundary; got {length=}, {num_envs=}"
        )
    rng = np.random.default_rng(seed)
    shape = (length + 1, num_envs)  # The extra timestep supplies the `next_*` fields.
    events = _sample_events(rng, length, num_envs)
    action = rng.integers(num_actions, size=shape)
    obs = _sample_observations(rng, shape, obs_shape)
    valid = events != _Event.RESET
    raw_reward = np.where(valid, rng.normal(size=valid.shape), 0)
    next_is_first = np.isin(events, (_Event.RESET, _Event.LOST_LIFE))
    first = np.insert(next_is_first, 0, True, axis=0)
    fields: dict[str, Any] = {
        "obs": obs[:-1],
        "first": first[:-1],
        "action": action[:-1],
        "extras": None,
        "reward": raw_reward.clip(-1, 1),
        "raw_reward": raw_reward,
        "terminated": np.isin(events, (_Event.TERMINATION, _Event.LOST_LIFE)),
        "truncated": events == _Event.TRUNCATION,
        "game_over": np.isin(events, _EPISODE_END_EVENTS),
        "valid": valid,
        "elapsed": valid.astype(int),
        "initial_state": None,
        "next_obs": obs[-1],
        "next_first": first[-1],
        "next_action": action[-1],
        "next_extras": None,
    }
    return Rollout(**jax.device_put(fields))


def replay_batch(
    seed: int = 0,
    *,
    size: int = 8,
    obs_shape: tuple[int, ...] = (5,),
    num_actions: int = 3,
    gamma: float = 0.99,
) -> Batch:
    """Generate a random batch of n-step transitions with unequal importance weights.

    Every fourth transition terminates, and the others span 1 to 3 steps. As in a real batch, there
    are no reset steps, and a truncation is only a shorter transition.

    Args:
        seed: The random seed.
        size: The number of transitions.
        obs_shape: The shape of one observation. With three axes it is a uint8 image, and otherwise
            standard normal.
        num_actions: The size of the action space.
        gamma: The discount per step, from 0 to 1.

    Returns:
        A `rlkit.replay.Batch` whose arrays have shapes ``[size, ...]``.

    Examples:
        >>> from rlkit import testing
        >>> batch = testing.replay_batch(size=5)
        >>> print(batch.obs.shape, batch.discount == 0)
        (5, 5) [ True False False False  True]
    """
    check_count(size=size, num_actions=num_actions)
    check_fraction(gamma=gamma)
    rng = np.random.default_rng(seed)
    obs, next_obs = _sample_observations(rng, (2, size), obs_shape)
    step_counts = rng.integers(1, 4, size)
    terminated = np.arange(size) % 4 == 0
    discount = np.where(terminated, 0, gamma**step_counts)
    action = rng.integers(num_actions, size=size)
    reward = rng.normal(size=size)
    weight = rng.uniform(0.1, 1, size)
    index = rng.integers(1000, size=size)
    fields = (obs, action, reward, discount, next_obs, weight / weight.max(), index)
    return Batch(*jax.device_put(fields))


def loss_inputs(seed: int = 0, *, size: int = 8, num_actions: int = 3) -> dict[str, Array]:
    """Generate random arguments for a loss, under the names that rlkit's losses use.

    Every third sample is invalid, and every fourth has a discount of zero.

    Args:
        seed: The random seed.
        size: The number of samples.
        num_actions: The size of the action space.

    Returns:
        Arrays by name. ``q``, ``next_q``, ``next_online_q``, ``target_q``, ``logits``,
        ``next_logits``, ``old_logits`` and ``next_probs`` have shape ``[size, num_actions]``.
        ``action``, ``next_action``, ``reward``, ``discount``, ``weight``, ``value``,
        ``next_value``, ``old_value``, ``target``, ``advantage``, ``old_log_prob`` and ``valid``
        have shape ``[size]``.

    Examples:
        >>> from rlkit import testing
        >>> inputs = testing.loss_inputs(size=4, num_actions=2)
        >>> print(inputs["q"].shape, inputs["valid"])
        (4, 2) [ True  True False  True]
    """
    batch = replay_batch(seed, size=size, num_actions=num_actions)
    rng = np.random.default_rng([seed, 1])
    inputs: dict[str, Any] = {name: rng.normal(size=size) for name in _PER_SAMPLE_NAMES}
    inputs |= {name: rng.normal(size=(size, num_actions)) for name in _PER_ACTION_NAMES}
    inputs |= {name: getattr(batch, name) for name in ("action", "reward", "discount", "weight")}
    inputs["next_action"] = rng.integers(num_actions, size=size)
    inputs["next_probs"] = rng.dirichlet(np.ones(num_actions), size)
    inputs["old_log_prob"] = np.log(rng.uniform(0.1, 0.6, size))
    inputs["valid"] = np.arange(size) % 3 != 2
    return jax.device_put(inputs)


def _sample_events(rng: np.random.Generator, length: int, num_envs: int) -> np.ndarray:
    """Sample an `_Event` for each timestep and environment, shape ``[length, num_envs]``."""
    events = rng.choice(len(_EVENT_PROBABILITIES), (length + 1, num_envs), p=_EVENT_PROBABILITIES)
    events[0, :3] = (_Event.TERMINATION, _Event.TRUNCATION, _Event.LOST_LIFE)
    for t in range(length):
        episode_ended = np.isin(events[t], _EPISODE_END_EVENTS)
        events[t + 1, episode_ended] = _Event.RESET
    return events[:-1]


def _sample_observations(
    rng: np.random.Generator, batch_shape: tuple[int, ...], obs_shape: tuple[int, ...]
) -> np.ndarray:
    is_image = len(obs_shape) == 3
    if is_image:
        return rng.integers(256, size=batch_shape + obs_shape, dtype=np.uint8)
    return rng.normal(size=batch_shape + obs_shape)
