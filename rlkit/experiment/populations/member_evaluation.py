"""Evaluation of a population, with one environment and one full episode per member."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from rlkit import spaces
from rlkit.envs import Envs
from rlkit.errors import ConfigError
from rlkit.evaluation.episodes import DEFAULT_MAX_STEPS
from rlkit.policy import Policy
from rlkit.rollout import Tally
from rlkit.rollout.assembly import fetch_actions


def play_members(
    envs: Envs,
    policy: Policy,
    key: PRNGKeyArray,
    *,
    max_steps: int | None = None,
    should_stop: Callable[[], bool] = lambda: False,
    on_obs: Callable[[PyTree, np.ndarray], object] | None = None,
) -> tuple[Float[np.ndarray, " B"], Tally]:
    """Reset `envs`, and run one full episode per member, each in a separate environment.

    Args:
        envs: B environments created with ``pausable=True``, so that finished ones are not stepped.
        policy: A policy whose parameters have a leading axis of size B, one entry per member.
        key: The key for sampling actions.
        max_steps: Truncate episodes at this length. By default 100,000, unless the environment has
            a time limit.
        should_stop: Polled after each step. Once it returns true, all episodes are truncated.
        on_obs: Called before each step, with the observations and a mask of the unfinished members.

    Returns:
        Each member's sum of rewards, of shape [B], and the rollout statistics for `Run.record`.

    Raises:
        ConfigError: If the number of members is not ``envs.num_envs``.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import rlkit
        >>> from rlkit.experiment.populations import play_members
        >>> from rlkit.exploration import Greedy
        >>> members = jnp.zeros((2, 4, 2))  # Two linear policies.
        >>> policy = rlkit.Policy(lambda params, obs: obs @ params, members, Greedy())
        >>> with rlkit.envs.make("CartPole-v1", 2, pausable=True) as envs:
        ...     returns, tally = play_members(envs, policy, jax.random.key(0), max_steps=3)
        >>> returns.tolist(), tally.steps
        ([3.0, 3.0], 6)
    """
    member_count = envs.num_envs
    step_limit = max_steps or (None if envs.has_time_limit else DEFAULT_MAX_STEPS)
    leading_sizes = {len(leaf) for leaf in jax.tree.leaves(policy.params)}
    if leading_sizes != {member_count}:
        raise ConfigError(
            f"policy.params must have a leading axis of size envs.num_envs ({member_count}), "
            f"got sizes {sorted(leading_sizes)}"
        )

    obs = envs.reset()
    # Each member runs with a batch size of 1, so its recurrent state has shape [B, 1, ...].
    recurrent_state = jax.tree.map(
        lambda x: np.stack([x[None]] * member_count), policy.initial_state(envs.obs_shape)
    )
    returns = np.zeros(member_count)
    step_counts = np.zeros(member_count, int)
    done = np.zeros(member_count, bool)
    key_data = jax.random.key_data(key)  # A typed key makes each call of a jitted function slower.
    key_impl = jax.random.key_impl(key)
    while np.count_nonzero(done) < member_count:
        if on_obs:
            on_obs(obs, ~done)
        actions, recurrent_state, key_data = _select_actions(
            policy, key_impl, key_data, obs, recurrent_state
        )
        step = envs.step(fetch_actions(actions), paused=done)
        obs = step.obs
        returns += step.reward
        step_counts += step.valid
        done = done | step.game_over
        if step_limit:
            done |= step.length >= step_limit
        if should_stop():
            break
    step_count = int(step_counts.sum())
    tally = Tally(step_count, step.score.tolist(), step.length.tolist(), int(step.length.sum()))
    return returns, tally


@functools.partial(jax.jit, static_argnames="key_impl")
def _select_actions(
    policy: Policy, key_impl: Any, key_data: Array, obs: PyTree, recurrent_state: PyTree
) -> tuple[PyTree, PyTree, Array]:
    """Return the members' actions, their next recurrent states and the next key's data."""

    def select_action(
        params: PyTree, key: PRNGKeyArray, obs: PyTree, recurrent_state: PyTree
    ) -> tuple[PyTree, PyTree]:
        batch = jax.tree.map(lambda entry: entry[None], obs)
        member_policy = dataclasses.replace(policy, params=params)
        action, recurrent_state = member_policy(key, batch, recurrent_state)
        return jax.tree.map(lambda head: head[0], action), recurrent_state

    key = jax.random.wrap_key_data(key_data, impl=key_impl)
    keys = jax.random.split(key, spaces.get_batch_size(obs) + 1)
    actions, next_state = jax.vmap(select_action)(policy.params, keys[1:], obs, recurrent_state)
    return actions, next_state, jax.random.key_data(keys[0])
