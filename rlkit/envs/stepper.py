"""Agent steps of a `Pool` on the host, including those that step a subset of the environments."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from rlkit.envs import episodes
from rlkit.envs.actions import ActionDecoder
from rlkit.envs.backends import BackendStep, Pool, fire
from rlkit.envs.episodes import EpisodeState, StepProgress, StepRules
from rlkit.envs.observations import ObservationFormatter
from rlkit.envs.timestep import Step


class _EmulatorObservations(NamedTuple):
    """The observations from one emulator step of the environments at `indices`."""

    indices: np.ndarray
    obs: Any
    is_last: np.ndarray | None  # This completed the environment's agent step. None means all.


@dataclasses.dataclass(frozen=True)
class Stepper:
    """Applies `rlkit.envs.episodes` to a pool. The caller holds the `EpisodeState`.

    Attributes:
        pool: The environments.
        rules: The options of a step.
        decoder: Converts the actions.
        formatter: Converts the observations.
        reset_fire_steps: The number of emulator steps for which FIRE is held after a reset.
        on_emulator_step: Called with the pool and the indices that it has stepped or reset.
    """

    pool: Pool
    rules: StepRules
    decoder: ActionDecoder
    formatter: ObservationFormatter
    reset_fire_steps: int
    on_emulator_step: Callable[[Pool, np.ndarray], None] | None

    def reset(self) -> tuple[EpisodeState, Any]:
        """Start a new episode in every environment, and return the first observations too."""
        obs, lives = self.pool.reset()
        indices = np.arange(len(lives))
        if self.reset_fire_steps:
            result = fire.hold_fire(self.pool, indices, self.reset_fire_steps)
            obs, lives = result.obs, result.lives
        if self.on_emulator_step:
            self.on_emulator_step(self.pool, indices)
        return episodes.init_episodes(lives), self.formatter.format_batch(obs)

    def send(self, progress: StepProgress) -> np.ndarray:
        """Start an emulator step of the active environments, and return their indices."""
        (indices,) = progress.is_active.nonzero()
        if len(indices):
            self.pool.send(self.decoder.encode(progress.action[indices]), indices)
        return indices

    def recv(self, state: EpisodeState, progress: StepProgress) -> tuple[EpisodeState, Step]:
        """Wait for the emulator step that was sent, run its repeats, and return the record."""
        num_envs = len(progress.is_active)
        (indices,) = progress.is_active.nonzero()
        observations = []
        while len(indices):
            result = self.pool.recv()
            if self.reset_fire_steps:
                self._hold_fire_after_resets(result, indices, state.needs_reset[indices])
            if self.on_emulator_step:
                self.on_emulator_step(self.pool, indices)
            if len(indices) < num_envs:
                result = _expand_rows(result, indices, num_envs)
            state, progress = episodes.add_emulator_step(self.rules, state, progress, result)
            repeating_indices = self.send(progress)
            is_last = ~progress.is_active[indices] if len(repeating_indices) else None
            observations.append(_EmulatorObservations(indices, result.obs, is_last))
            indices = repeating_indices
        obs = self._merge_observations(observations, num_envs)
        return episodes.finish_step(self.rules, state, progress, obs)

    def _hold_fire_after_resets(
        self, result: BackendStep, indices: np.ndarray, is_reset: np.ndarray
    ) -> None:
        """Hold FIRE where `is_reset` is set, and overwrite those rows of `result`."""
        if is_reset.any():
            fire_result = fire.hold_fire(self.pool, indices[is_reset], self.reset_fire_steps)
            result.obs[is_reset] = fire_result.obs
            result.lives[is_reset] = fire_result.lives

    def _merge_observations(self, observations: list[_EmulatorObservations], num_envs: int) -> Any:
        """Return each environment's last observation, or zeros if it was paused."""
        if observations and len(observations[0].indices) == num_envs:
            # Reuse the backend's array. Without action repetition, nothing is copied.
            merged = self.formatter.format_batch(observations[0].obs)
            observations = observations[1:]
            if observations:
                merged = jax.tree.map(lambda leaf: np.require(leaf, requirements="W"), merged)
        else:
            merged = self.formatter.make_zeros(num_envs)
        for indices, obs, is_last in observations:
            if is_last is None:
                self._write_rows(merged, indices, obs)
            elif np.count_nonzero(is_last):
                last_obs = jax.tree.map(operator.itemgetter(is_last), obs)
                self._write_rows(merged, indices[is_last], last_obs)
        return merged

    def _write_rows(self, batch: Any, indices: np.ndarray, obs: Any) -> None:
        """Convert the pool's `obs`, and write them to the rows of `batch` at `indices`."""
        sources = jax.tree.leaves(self.formatter.format_batch(obs))
        for target, source in zip(jax.tree.leaves(batch), sources, strict=True):
            target[indices] = source


def _expand_rows(result: BackendStep, indices: np.ndarray, num_envs: int) -> BackendStep:
    """Give every field but `obs` a row for each environment, with no effect in the new rows."""

    def expand(array: np.ndarray, fill_value: float = 0) -> np.ndarray:
        expanded = np.empty(num_envs, array.dtype)
        expanded.fill(fill_value)  # Several times faster than `np.full`.
        expanded[indices] = array
        return expanded

    return BackendStep(
        obs=result.obs,
        reward=expand(result.reward),
        terminated=expand(result.terminated),
        truncated=expand(result.truncated),
        lives=expand(result.lives),
        raw_reward=None if result.raw_reward is None else expand(result.raw_reward),
        score=None if result.score is None else expand(result.score, np.nan),
    )
