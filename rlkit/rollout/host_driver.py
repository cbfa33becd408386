"""The host driver: a Python loop over timesteps, with a thread for each group of environments."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray, PyTree

from rlkit._records import Rollout, Tally
from rlkit.envs import Envs, Step
from rlkit.rollout import assembly
from rlkit.rollout.actor import Actor, GroupInputs, PolicyStep, starts_episode
from rlkit.rollout.worker_thread import StopCheck, WorkerThread

_NO_OBS = np.empty(0)


@dataclasses.dataclass
class _Group:
    """Environments that share a thread and a policy call."""

    envs: Envs
    inputs: GroupInputs
    first: Any = None  # Where the latest observation starts an episode.
    actor_state: Any = None  # An `ActorState`, after the first reset.


class _TrajectorySegment(NamedTuple):
    """One group's part of a rollout. Each list has one element per timestep."""

    initial_state: PyTree
    policy_steps: list[PolicyStep]
    firsts: list[np.ndarray]
    env_steps: list[Step]


class HostDriver:
    """Runs each group independently, so that one group's emulation overlaps another's inference.

    The groups share no mutable state, so rollouts do not depend on thread timing.

    Args:
        env_groups: This host's environments, not yet started.
        group_inputs: The constants and the initial key counter of each group.
        actor: The policy.
        length: The number of timesteps in a rollout.
        redraw: Resample the first action of each rollout.
        sharding: The device to which the policy's inputs and outputs are committed, or None.
    """

    def __init__(
        self,
        env_groups: list[Envs],
        group_inputs: list[GroupInputs],
        *,
        actor: Actor,
        length: int,
        redraw: bool,
        sharding: jax.sharding.Sharding | None,
    ) -> None:
        self._groups = list(map(_Group, env_groups, jax.device_put(group_inputs)))
        self._actor = actor
        self._length = length
        self._redraw = redraw
        self._threads: list[WorkerThread[_TrajectorySegment]] = []
        self._act = _compile_act(actor, sharding)

    def collect(
        self, params: PyTree, key: PRNGKeyArray, check_stop: StopCheck = lambda: None
    ) -> tuple[Rollout, Tally]:
        """Collect one rollout. `check_stop` is called at every step, and may raise to cancel.

        After any exception the groups are unsynchronised, and only `close` may be called.
        """
        # A leaf on the host would otherwise be transferred at every step.
        params = jax.tree.map(lambda x: x if isinstance(x, Array) else jax.device_put(x), params)
        if len(self._groups) == 1:
            segment = self._collect_segment(self._groups[0], params, key, check_stop)
            return self._merge_segments([segment])
        if not self._threads:
            self._threads = [WorkerThread(cleanup=group.envs.close) for group in self._groups]
        for thread, group in zip(self._threads, self._groups, strict=True):
            thread.submit(functools.partial(self._collect_segment, group, params, key))
        return self._merge_segments([thread.get_result(check_stop) for thread in self._threads])

    def close(self) -> None:
        """Stop the threads and the emulators. The driver cannot be used afterwards."""
        for thread in self._threads:  # Each closes its group, even after a timeout.
            thread.stop(warn_on_error=False)
        if not self._threads:
            for group in self._groups:
                group.envs.close()

    def _collect_segment(
        self, group: _Group, params: PyTree, key: Array, check_stop: StopCheck
    ) -> _TrajectorySegment:
        def select_actions(obs: PyTree, recurrent_state: PyTree) -> PyTree:
            (group.actor_state, key_counter), env_actions = self._act(
                params, key, group.inputs, obs, group.first, recurrent_state
            )
            group.inputs = GroupInputs(group.inputs.per_env, key_counter)
            return env_actions

        envs = group.envs
        if group.actor_state is None:
            group.first = np.ones(envs.num_envs, bool)
            actions = select_actions(envs.reset(), self._actor.tile_initial_state(envs.num_envs))
            envs.send(assembly.fetch_actions(actions))
        elif self._redraw:
            previous = group.actor_state
            actions = select_actions(previous.policy_step.obs, previous.recurrent_state)
            envs.send(assembly.fetch_actions(actions))

        segment = _TrajectorySegment(group.actor_state.recurrent_state, [], [], [])
        for t in range(self._length):
            check_stop()
            segment.policy_steps.append(group.actor_state.policy_step)
            segment.firsts.append(group.first)
            step = envs.recv()
            group.first = starts_episode(step)
            actions = select_actions(step.obs, group.actor_state.next_recurrent_state)
            # Sending the last actions too keeps the emulators busy during the update.
            if t < self._length - 1 or not self._redraw:
                envs.send(assembly.fetch_actions(actions))
            segment.env_steps.append(step._replace(obs=_NO_OBS))  # The device has a copy.
        return segment

    def _merge_segments(self, segments: list[_TrajectorySegment]) -> tuple[Rollout, Tally]:
        def stack_time_major(arrays: Any) -> np.ndarray:
            rows = np.concatenate(arrays)
            return rows.reshape(self._length, len(rows) // self._length, *rows.shape[1:])

        protocol = self._groups[0].envs.protocol
        env_steps = _interleave([segment.env_steps for segment in segments])
        steps = Step(*map(stack_time_major, zip(*env_steps, strict=True)))
        first = stack_time_major(_interleave([segment.firsts for segment in segments]))
        next_first = np.concatenate([group.first for group in self._groups])
        rollout = _assemble_rollout(
            _interleave([segment.policy_steps for segment in segments]),
            [group.actor_state.policy_step for group in self._groups],
            [segment.initial_state for segment in segments],
            assembly.select_step_fields(steps, first, next_first, protocol),
        )
        repeats = steps.repeats if len(protocol.repetitions) > 1 else None
        counts = assembly.count_steps(steps.valid, steps.elapsed, steps.action, repeats)
        return rollout, assembly.make_tally(counts, steps.game_over, steps.length, steps.score)


def _compile_act(actor: Actor, sharding: jax.sharding.Sharding | None) -> Callable[..., Any]:
    if sharding is None:
        return jax.jit(actor.act)
    action_sharding = sharding
    if jax.default_backend() == "gpu":  # This saves a separate device-to-host copy.
        action_sharding = sharding.with_memory_kind("pinned_host")
    return jax.jit(actor.act, in_shardings=sharding, out_shardings=(sharding, action_sharding))


def _interleave[T](sequences: list[list[T]]) -> list[T]:
    """Flatten ``sequences[group][t]`` in time-major order."""
    return [item for timestep in zip(*sequences, strict=True) for item in timestep]


@jax.jit
def _assemble_rollout(
    policy_steps: list[PolicyStep],
    next_policy_steps: list[PolicyStep],
    initial_states: list[PyTree],
    step_fields: dict[str, Any],
) -> Rollout:
    """Concatenate the groups' device arrays, and transfer `step_fields`, in one call."""

    def split_time_axis(leaf: Array) -> Array:
        return leaf.reshape(*step_fields["valid"].shape, *leaf.shape[1:])

    return assembly.build_rollout(
        jax.tree.map(split_time_axis, assembly.concatenate_trees(policy_steps)),
        assembly.concatenate_trees(next_policy_steps),
        assembly.concatenate_trees(initial_states),
        step_fields,
    )
