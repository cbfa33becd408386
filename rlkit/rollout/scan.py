"""A rollout as a pure function: one `jax.lax.scan` over timesteps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from rlkit._records import Rollout, Tally
from rlkit.envs import Step
from rlkit.envs.actions import ActionDecoder
from rlkit.envs.arrays import get_array_module
from rlkit.envs.traced import Handle, TracedEnvs, TracedState
from rlkit.errors import ConfigError
from rlkit.rollout import assembly
from rlkit.rollout.actor import Actor, ActorState, GroupInputs, PolicyStep, starts_episode


class RolloutStats(NamedTuple):
    """The per-timestep statistics of a compiled rollout. Each array starts with axes `[T, B]`.

    Attributes:
        valid, game_over, score, length: As in `rlkit.envs.Step`. The scores of the episodes that
            ended are ``score[game_over]``.
        score_residual: The rounding error of `score`, which is summed in float32.
        env_action: The policy's action, after `play`.
    """

    valid: Bool[Array, "T B"]
    game_over: Bool[Array, "T B"]
    score: Float[Array, "T B"]
    length: Int[Array, "T B"]
    score_residual: Float[Array, "T B"]
    env_action: PyTree


class StatsTotals(NamedTuple):
    """The reductions of `RolloutStats`. A program computes them faster than the host does."""

    counts: assembly.StepCounts
    is_valid: Bool[ArrayLike, ""]  # Every action was in range, and every reward was finite.


class GroupState(NamedTuple):
    """One group between two timesteps: the policy has chosen the next action."""

    env_state: TracedState
    first: Bool[ArrayLike, " B"]
    actor_state: ActorState
    env_action: PyTree


class ScanState(NamedTuple):
    """What one rollout carries to the next."""

    groups: list[GroupState]
    group_inputs: list[GroupInputs]
    is_sent: Bool[ArrayLike, ""]  # The emulators have received each group's `env_action`.


class _Timestep(NamedTuple):
    """One row of the scan's output."""

    policy_step: PolicyStep
    first: ArrayLike
    step: Step
    score_residual: Array
    env_action: PyTree


class RolloutScan:
    """The pure functions of the scan driver.

    One program steps the groups in turn, so a group's emulators run during the other groups'
    policy calls. A handle is threaded through every `send` and `recv` to fix that order.

    Args:
        env_groups: The environments.
        actor: The policy.
        length: The number of timesteps in a rollout.
        redraw: Leave the last action unsent, so that `resample_actions` can replace it.
        act: `actor.act`, compiled. It is outside the scan, so the compilation cache can hold it.
    """

    def __init__(
        self,
        env_groups: list[TracedEnvs],
        *,
        actor: Actor,
        length: int,
        redraw: bool,
        act: Callable[..., Any],
    ) -> None:
        self._env_groups = env_groups
        self._actor = actor
        self._length = length
        self._redraw = redraw
        self._act = act

    def start(
        self,
        params: PyTree,
        key: PRNGKeyArray,
        resets: list[tuple[TracedState, PyTree]],
        group_inputs: list[GroupInputs],
    ) -> ScanState:
        """Choose the first actions, given each group's result of `TracedEnvs.reset`."""
        groups = []
        for envs, (env_state, obs) in zip(self._env_groups, resets, strict=True):
            first = np.ones(envs.num_envs, bool)
            recurrent_state = self._actor.tile_initial_state(envs.num_envs)
            actor_state = ActorState(PolicyStep(obs, None, None), recurrent_state, None)
            groups.append(GroupState(env_state, first, actor_state, None))
        return self.resample_actions(params, key, ScanState(groups, group_inputs, np.False_))

    def resample_actions(self, params: PyTree, key: PRNGKeyArray, state: ScanState) -> ScanState:
        """Call the policy again on each group's latest observation."""
        groups = []
        group_inputs = []
        for group, inputs in zip(state.groups, state.group_inputs, strict=True):
            previous = group.actor_state
            (actor_state, key_counter), env_action = self._act(
                params, key, inputs, previous.policy_step.obs, group.first, previous.recurrent_state
            )
            groups.append(group._replace(actor_state=actor_state, env_action=env_action))
            group_inputs.append(inputs._replace(key_counter=key_counter))
        return ScanState(groups, group_inputs, state.is_sent)

    def collect_rollout(
        self, params: PyTree, key: PRNGKeyArray, handle: Handle, state: ScanState
    ) -> tuple[Handle, ScanState, Rollout, RolloutStats]:
        """Run `length` timesteps."""
        groups = []
        step_keys = []
        group_inputs = []
        for envs, group, inputs in zip(
            self._env_groups, state.groups, state.group_inputs, strict=True
        ):
            group = self._promote_dtypes(params, key, group, inputs)
            handle = envs.send(handle, group.env_state, group.env_action, skip=state.is_sent)
            keys, key_counter = self._actor.derive_keys(key, inputs.key_counter, self._length)
            groups.append(group)
            step_keys.append(keys)
            group_inputs.append(inputs._replace(key_counter=key_counter))

        def run_timestep(
            carry: tuple[Handle, list[GroupState]], step_inputs: tuple[list[Array], Array]
        ) -> tuple[tuple[Handle, list[GroupState]], _Timestep]:
            handle, groups = carry
            keys, is_last = step_inputs
            next_groups = []
            timesteps = []
            for index, envs in enumerate(self._env_groups):
                per_env = group_inputs[index].per_env
                handle, group, timestep = self._step_group(
                    envs, params, keys[index], per_env, handle, groups[index]
                )
                # Sending the last actions too keeps the emulators busy during the update.
                skip = is_last if self._redraw else False
                handle = envs.send(handle, group.env_state, group.env_action, skip=skip)
                next_groups.append(group)
                timesteps.append(timestep)
            return (handle, next_groups), assembly.concatenate_trees(timesteps)

        is_last = jnp.arange(self._length) == self._length - 1
        (handle, next_groups), timesteps = jax.lax.scan(
            run_timestep, (handle, groups), (step_keys, is_last)
        )
        next_state = ScanState(next_groups, group_inputs, jnp.array(not self._redraw))
        rollout = self._build_rollout(groups, timesteps, next_groups)
        stats = RolloutStats(
            valid=rollout.valid,
            game_over=rollout.game_over,
            score=jnp.asarray(timesteps.step.score),
            length=jnp.asarray(timesteps.step.length),
            score_residual=timesteps.score_residual,
            env_action=timesteps.env_action,
        )
        return handle, next_state, rollout, stats

    def collect_and_reduce(
        self, params: PyTree, key: PRNGKeyArray, handle: Handle, state: ScanState
    ) -> tuple[Handle, ScanState, Rollout, tuple[RolloutStats, StatsTotals]]:
        """As `collect_rollout`, but its last result has both arguments of `summarise`."""
        handle, state, rollout, stats = self.collect_rollout(params, key, handle, state)
        return handle, state, rollout, (stats, self._reduce_stats(stats))

    def summarise(self, stats: RolloutStats, totals: StatsTotals | None = None) -> Tally:
        """Copy `stats`, which may have more leading axes, to the host and summarise them.

        Args:
            stats: The statistics of one or more rollouts.
            totals: Their reductions, if the program has computed them.

        Raises:
            DivergedError: The policy's outputs were not finite.
            ActionError: An action was outside the action space.
            ConfigError: A reward was not finite.
        """
        if totals is None:
            stats = jax.tree.map(np.asarray, stats)
            totals = self._reduce_stats(stats)
        totals = jax.tree.map(np.asarray, totals)  # `int` and `bool` of a JAX array are slower.
        if not totals.is_valid:
            envs = self._env_groups[0]
            _check_actions(envs.decoder, jax.tree.map(np.asarray, stats))
            raise ConfigError(f"{envs.protocol.env} returned a reward that is not finite")
        return assembly.make_tally(
            totals.counts, stats.game_over, stats.length, stats.score, stats.score_residual
        )

    def _reduce_stats(self, stats: RolloutStats) -> StatsTotals:
        """Count the steps and check the results, in a program or on NumPy arrays."""
        decoder = self._env_groups[0].decoder
        xp = get_array_module(stats.valid)
        valid = stats.valid.ravel()
        heads = decoder.split_heads(_flatten_actions(stats), len(valid), xp)
        is_valid_action = decoder.is_valid(heads)
        action, _ = decoder.decode(heads)
        is_counted = valid & is_valid_action
        counts = assembly.count_steps(is_counted, valid, action, num_actions=decoder.num_actions)
        return StatsTotals(counts, is_valid_action.all() & xp.isfinite(stats.score).all())

    def _step_group(
        self,
        envs: TracedEnvs,
        params: PyTree,
        key: PRNGKeyArray,
        per_env: PyTree,
        handle: Handle,
        group: GroupState,
    ) -> tuple[Handle, GroupState, _Timestep]:
        """Receive the result of the group's action, and choose its next action."""
        step: Any  # A `Step` of traced arrays.
        handle, env_state, step = envs.recv(handle, group.env_state, group.env_action)
        first = starts_episode(step)
        actor_state, env_action = self._actor.select_actions(
            params, key, step.obs, first, group.actor_state.next_recurrent_state, per_env
        )
        timestep = _Timestep(
            policy_step=group.actor_state.policy_step,
            first=group.first,
            step=step._replace(obs=None),
            score_residual=env_state.score_residual,
            env_action=group.env_action,
        )
        return handle, GroupState(env_state, first, actor_state, env_action), timestep

    def _promote_dtypes(
        self, params: PyTree, key: PRNGKeyArray, group: GroupState, inputs: GroupInputs
    ) -> GroupState:
        """Cast the previous policy call's results to the dtypes of the next, as `scan` requires.

        They differ if `initial_state` is an integer to which the policy adds floats, for example.
        """
        previous = group.actor_state
        specs = self._actor.select_actions.eval_shape(
            params,
            key,
            previous.policy_step.obs,
            group.first,
            previous.next_recurrent_state,
            inputs.per_env,
        )
        actor_state, env_action = jax.tree.map(_cast_like, (previous, group.env_action), specs)
        return group._replace(actor_state=actor_state, env_action=env_action)

    def _build_rollout(
        self, groups: list[GroupState], timesteps: _Timestep, next_groups: list[GroupState]
    ) -> Rollout:
        next_first = jnp.concatenate([group.first for group in next_groups])
        protocol = self._env_groups[0].protocol
        return assembly.build_rollout(
            timesteps.policy_step,
            assembly.concatenate_trees([group.actor_state.policy_step for group in next_groups]),
            assembly.concatenate_trees([group.actor_state.recurrent_state for group in groups]),
            assembly.select_step_fields(timesteps.step, timesteps.first, next_first, protocol),
        )


def _flatten_actions(stats: RolloutStats) -> PyTree:
    """Merge the leading axes of `stats.env_action`."""
    axis_count = stats.valid.ndim
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[axis_count:]), stats.env_action)


def _check_actions(decoder: ActionDecoder, stats: RolloutStats) -> None:
    """Raise the host driver's error for the first timestep that has an invalid action, if any."""
    actions = _flatten_actions(stats)
    is_valid = decoder.is_valid(decoder.split_heads(actions, stats.valid.size))
    num_envs = stats.valid.shape[-1]
    start = is_valid.argmin() // num_envs * num_envs
    timestep_actions = jax.tree.map(lambda leaf: leaf[start : start + num_envs], actions)
    decoder.validate(assembly.fetch_actions(timestep_actions), num_envs)


def _cast_like(leaf: Array, spec: jax.ShapeDtypeStruct) -> Array:
    return leaf if leaf.dtype == spec.dtype else leaf.astype(spec.dtype)
