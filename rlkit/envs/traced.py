"""`Envs` for traced code: `send` and `recv` as functions of an explicit state."""

import abc
import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree, UInt8

from rlkit.envs import episodes
from rlkit.envs.backends import BackendStep
from rlkit.envs.backends.envpool import EnvpoolPool
from rlkit.envs.backends.jax import JaxPool, make_env_keys
from rlkit.envs.effects import call_without_effects
from rlkit.envs.episodes import EpisodeState, StepProgress
from rlkit.envs.jax_batch import BatchState
from rlkit.envs.stepper import Stepper
from rlkit.envs.timestep import Step
from rlkit.envs.vector_env import Envs
from rlkit.errors import ConfigError

type Handle = UInt8[Array, " 8"] | None
"""A value whose data dependencies order the calls to envpool. A `JaxEnv` needs none."""


class TracedState(NamedTuple):
    """The state of a batch between two agent steps."""

    batch_state: BatchState | None  # None for envpool, which holds its own state.
    episodes: EpisodeState
    score_residual: Float[Array, " B"]  # Added to the float32 score, it gives the float64 sum.


def find_tracing_obstacle(envs: Envs) -> str | None:
    """Return the reason why `envs` cannot run inside a compiled program, or None if it can."""
    stepper = envs.make_stepper()
    if stepper.on_emulator_step:
        return "`watch` renders each step from Python"
    if any(envs.protocol.repetitions):
        return "action repetition steps subsets of the environments"
    if isinstance(stepper.pool, EnvpoolPool):
        return stepper.pool.find_xla_obstacle()
    if isinstance(stepper.pool, JaxPool):
        return None
    return "only envpool and a JaxEnv have an XLA interface, and it runs on neither"


def trace_envs(envs: Envs) -> "TracedEnvs":
    """Wrap `envs`, which must not be stepped directly afterwards."""
    if obstacle := find_tracing_obstacle(envs):
        raise ConfigError(f"cannot compile a rollout of {envs.protocol.env}: {obstacle}")
    stepper = envs.make_stepper()
    if isinstance(stepper.pool, JaxPool):
        return _TracedJaxEnvs(envs, stepper)
    return _TracedEnvpool(envs, stepper)


class TracedEnvs(abc.ABC):
    """A batch that steps inside a compiled program, with the same results as `Envs`.

    `send` and the next `recv` take the same `actions`. A program cannot raise an exception, so it
    replaces an invalid action by zero and the reward by NaN, and the caller reports it afterwards.
    """

    def __init__(self, envs: Envs, stepper: Stepper) -> None:
        self.protocol = envs.protocol
        self.num_envs = envs.num_envs
        self.decoder = stepper.decoder
        self._envs = envs
        self._stepper = stepper

    @abc.abstractmethod
    def reset(self, key: PRNGKeyArray | None = None) -> tuple[TracedState, PyTree]:
        """Start the first episodes. A `JaxEnv` combines any `key` with the environment seeds."""

    def get_handle(self) -> Handle:
        """Return the handle for the first call after `reset`."""
        return None

    def check_order(self, handle: Handle, call_index: Array) -> Handle:
        """Fail at run time if stateful emulators are not at `call_index`, which counts from 0."""
        return handle

    def send(
        self, handle: Handle, state: TracedState, actions: PyTree, *, skip: ArrayLike
    ) -> Handle:
        """Unless `skip` is set, start a step that emulators run in the background."""
        return handle

    def recv(
        self, handle: Handle, state: TracedState, actions: PyTree
    ) -> tuple[Handle, TracedState, Step]:
        """Complete the step, and return its record."""
        handle, batch_state, next_episodes, step = self._recv(handle, state, actions)
        rounding_error = _compute_sum_error(state.episodes.score, step.raw_reward)
        residual = jnp.where(state.episodes.needs_reset, 0, state.score_residual + rounding_error)
        is_valid = self.decoder.is_valid(self.decoder.split_heads(actions, self.num_envs, jnp))
        reward: Any = jnp.where(is_valid, step.reward, jnp.nan)
        step = step._replace(reward=reward)
        return handle, TracedState(batch_state, next_episodes, residual), step

    @abc.abstractmethod
    def _recv(
        self, handle: Handle, state: TracedState, actions: PyTree
    ) -> tuple[Handle, BatchState | None, EpisodeState, Step]: ...

    def _begin_step(self, state: EpisodeState, actions: PyTree) -> StepProgress:
        heads = self.decoder.split_heads(actions, self.num_envs, jnp)
        is_valid = self.decoder.is_valid(heads)
        safe_heads = tuple(jax.vmap(jnp.where, (0, 0, None))(is_valid, head, 0) for head in heads)
        action, repeats = self.decoder.decode(safe_heads)
        is_stepped = jnp.ones(self.num_envs, bool)
        return episodes.begin_step(self._stepper.rules, state, action, repeats, is_stepped)

    def _finish_step(
        self, state: EpisodeState, progress: StepProgress, result: BackendStep
    ) -> tuple[EpisodeState, Step]:
        """Complete an agent step that consists of the one emulator step `result`."""
        rules = self._stepper.rules
        state, progress = episodes.add_emulator_step(rules, state, progress, result)
        obs = self._stepper.formatter.format_batch(result.obs)
        return episodes.finish_step(rules, state, progress, obs)


class _TracedJaxEnvs(TracedEnvs):
    def __init__(self, envs: Envs, stepper: Stepper) -> None:
        super().__init__(envs, stepper)
        self._batch = cast(JaxPool, stepper.pool).batch

    def reset(self, key: PRNGKeyArray | None = None) -> tuple[TracedState, PyTree]:
        seeds = np.array(self._envs.seeds, np.uint32)
        if key is None:
            env_keys = make_env_keys(seeds)
        else:
            env_keys = jax.vmap(jax.random.fold_in, (None, 0))(key, seeds)
        batch_state, obs = self._batch.reset(env_keys, np.zeros_like(seeds))
        episode_state = episodes.init_episodes(np.zeros(self.num_envs, np.int32))
        state = TracedState(batch_state, episode_state, episode_state.score)
        return state, self._stepper.formatter.format_batch(obs)

    def _recv(
        self, handle: Handle, state: TracedState, actions: PyTree
    ) -> tuple[Handle, BatchState | None, EpisodeState, Step]:
        progress = self._begin_step(state.episodes, actions)
        batch_state, result = self._batch.step(
            state.batch_state, self.decoder.encode(progress.action), state.episodes.needs_reset
        )
        return handle, batch_state, *self._finish_step(state.episodes, progress, result)


class _TracedEnvpool(TracedEnvs):
    """envpool's XLA calls move whole batches, so a step that needs a subset calls `Stepper`."""

    _is_started = False
    _call_count = 0

    def reset(self, key: PRNGKeyArray | None = None) -> tuple[TracedState, PyTree]:
        if isinstance(key, jax.core.Tracer) or self._is_started:
            raise ConfigError(
                f"the emulators of {self.protocol.env} hold state, so call init once, outside jit "
                "and vmap; to start again, call make_rollout_functions again"
            )
        self._is_started = True
        self._stepper, episode_state, obs = self._envs.start_stepper()
        return TracedState(None, episode_state, episode_state.score), obs

    def get_handle(self) -> Handle:
        return jnp.array(self._pool.get_xla_handle())

    def check_order(self, handle: Handle, call_index: Array) -> Handle:
        # This callback also keeps the emulators alive for as long as a program refers to them.
        def count_call(handle: Array, call_index: Array) -> Array:
            if int(call_index) != self._call_count:
                raise RuntimeError(
                    f"the emulators of {self.protocol.env} have run {self._call_count} rollouts, "
                    f"but this state has run {int(call_index)}; pass the latest state to collect"
                )
            self._call_count += 1
            return handle

        return io_callback(count_call, handle, handle, call_index)

    def send(
        self, handle: Handle, state: TracedState, actions: PyTree, *, skip: ArrayLike
    ) -> Handle:
        action = self.decoder.encode(self._begin_step(state.episodes, actions).action)
        send_action = functools.partial(call_without_effects, self._pool.send_xla, handle, action)
        if skip is False:
            return cast(Handle, send_action())
        return cast(Handle, jax.lax.cond(skip, lambda: handle, send_action))

    @property
    def _pool(self) -> EnvpoolPool:
        return cast(EnvpoolPool, self._stepper.pool)

    def _recv(
        self, handle: Handle, state: TracedState, actions: PyTree
    ) -> tuple[Handle, BatchState | None, EpisodeState, Step]:
        results = call_without_effects(self._recv_step, handle, state, actions)
        handle, (next_episodes, step) = results
        return handle, None, next_episodes, step

    def _recv_step(
        self, handle: Handle, state: TracedState, actions: PyTree
    ) -> tuple[Handle, tuple[EpisodeState, Step]]:
        def recv_in_program() -> tuple[Handle, tuple[EpisodeState, Step]]:
            next_handle, result = self._pool.recv_xla(handle)
            progress = self._begin_step(state.episodes, actions)
            return next_handle, self._finish_step(state.episodes, progress, result)

        def recv_by_callback() -> tuple[Handle, tuple[EpisodeState, Step]]:
            specs = jax.eval_shape(recv_in_program)
            progress = self._begin_step(state.episodes, actions)
            callback = functools.partial(_recv_on_host, self._stepper, specs)
            return io_callback(callback, specs, handle, state.episodes, progress)

        needs_subset = self._needs_subset(state.episodes)
        if needs_subset is None:
            return recv_in_program()
        return jax.lax.cond(needs_subset, recv_by_callback, recv_in_program)

    def _needs_subset(self, state: EpisodeState) -> Bool[Array, ""] | None:
        """Return whether this step holds FIRE in any environment, or None if no step can."""
        conditions = []
        if self._stepper.reset_fire_steps:
            conditions.append(state.needs_reset)
        if self._stepper.rules.life_loss_fire_steps > 1:
            conditions.append(state.needs_fire)
        return jnp.stack(conditions).any() if conditions else None


def _recv_on_host(stepper: Stepper, specs: PyTree, *arguments: Any) -> PyTree:
    handle, state, progress = jax.tree.map(np.asarray, arguments)
    results = handle, stepper.recv(state, progress)
    return jax.tree.map(lambda leaf, spec: np.asarray(leaf, spec.dtype), results, specs)


def _compute_sum_error(first: Array, second: ArrayLike) -> Array:
    """Return the exact rounding error of ``first + second`` (Knuth's two-sum)."""
    total = first + second
    rounded_second = total - first
    return (first - (total - rounded_second)) + (second - rounded_second)
