"""The `ale` backend: ale-py's vector environment."""

from typing import Any, NamedTuple

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.spaces import Box

from rlkit.envs import names
from rlkit.envs.backends import BackendStep, EnvInfo
from rlkit.envs.backends.single_atari import SingleAtari, get_obs_shape
from rlkit.envs.protocol import Atari

_NO_FRAME_LIMIT = 2**31 - 2  # ale-py adds 1 to the limit, in 32 bits.


class _VectorStep(NamedTuple):
    obs: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    lives: np.ndarray


class AlePool:
    """A `Pool` over `AtariVectorEnv`, which can neither step a subset nor render.

    This class also applies the time limit, because at its limit ale-py stops before it reads the
    last frame.

    Args:
        game: The Atari title.
        atari: The emulator and preprocessing options.
        needs_subsets: Use one single-threaded vector environment for each environment.
        needs_rendering: Step a second set of emulators, with the same seeds and actions, whose
            observations are the unprocessed frames.
    """

    def __init__(
        self, game: str, atari: Atari, *, needs_subsets: bool, needs_rendering: bool
    ) -> None:
        self._game = game
        self._atari = atari
        self._needs_subsets = needs_subsets
        self._needs_rendering = needs_rendering
        self._obs_shape = get_obs_shape(atari)

    def get_info(self) -> EnvInfo:
        action_space = self._make_vector_env(num_envs=1, num_threads=1).single_action_space
        return EnvInfo(Box(0, 255, self._obs_shape, np.uint8), action_space)

    def start(self, seeds: list[int], num_threads: int) -> None:
        num_envs = len(seeds)
        vector_count = num_envs if self._needs_subsets else 1
        vector_size = num_envs // vector_count
        if self._needs_subsets:
            num_threads = 1
        self._seeds: list[np.ndarray | None] = list(np.reshape(seeds, (vector_count, vector_size)))
        self._vector_envs = [self._make_vector_env(vector_size, num_threads) for _ in self._seeds]
        self._step_counts = np.zeros(num_envs, np.int64)
        self._was_done = np.zeros(num_envs, bool)
        self._was_truncated = np.zeros(num_envs, bool)

        self._render_envs: list[Any] = []
        if self._needs_rendering:
            height, width, _ = SingleAtari(self._game, self._atari).render().shape
            options = {"img_height": height, "img_width": width, "grayscale": False, "stack_num": 1}
            self._render_envs = [
                self._make_vector_env(vector_size, num_threads, **options) for _ in self._seeds
            ]
            self._frames = np.zeros((num_envs, height, width, 3), np.uint8)

    def reset(self) -> tuple[np.ndarray, np.ndarray]:
        obs, lives = self._reset_envs(self._vector_envs)
        if self._render_envs:
            frame_stacks, _ = self._reset_envs(self._render_envs)
            self._frames[:] = frame_stacks[:, 0]
        self._seeds = [None] * len(self._seeds)  # Later resets continue the random sequence.
        self._step_counts[:] = 0
        self._was_done[:] = False
        self._was_truncated[:] = False
        return self._move_channels_first(obs), lives

    def send(self, actions: np.ndarray, indices: np.ndarray) -> None:
        self._indices = indices
        self._vector_indices = indices if self._needs_subsets else [0]
        action_batches = actions.reshape(len(self._vector_indices), -1)
        for vector_index, action_batch in zip(self._vector_indices, action_batches, strict=True):
            self._vector_envs[vector_index].send(action_batch)
            if self._render_envs:
                self._render_envs[vector_index].send(action_batch)

    def recv(self) -> BackendStep:
        indices = self._indices
        obs, reward, terminated, lives = self._receive_step(self._vector_envs)
        if self._render_envs:
            self._frames[indices] = self._receive_step(self._render_envs).obs[:, 0]
        self._step_counts[indices] += 1
        self._step_counts[indices[self._was_done[indices]]] = 0
        truncated = (self._step_counts[indices] == self._atari.max_steps) & ~terminated
        self._was_truncated[indices] = truncated
        self._was_done[indices] = terminated | truncated
        return BackendStep(self._move_channels_first(obs), reward, terminated, truncated, lives)

    def render(self, indices: np.ndarray) -> np.ndarray:
        return self._frames[indices]

    def close(self) -> None:
        # `AtariVectorEnv.close` leaves the threads running. The destructor joins them.
        del self._vector_envs, self._render_envs

    def _make_vector_env(self, num_envs: int, num_threads: int, **overrides: Any) -> Any:
        atari = self._atari
        options: dict[str, Any] = {
            "repeat_action_probability": atari.sticky_actions,
            "frameskip": atari.skip_range[0],
            "maxpool": True,
            "noop_max": atari.noop_max,
            "use_fire_reset": atari.fire_reset,
            "img_height": atari.frame_size,
            "img_width": atari.frame_size,
            "stack_num": atari.stack,
            "grayscale": not atari.rgb,
            "full_action_space": atari.full_action_set,
            "max_num_frames_per_episode": _NO_FRAME_LIMIT,
            "autoreset_mode": "NextStep",
            "episodic_life": False,  # It would reset the emulator at each life loss.
            "life_loss_info": False,  # It would make a life loss look like the end of the episode.
            "reward_clipping": False,
        }
        rom_id = names.get_rom_ids()[self._game]
        return AtariVectorEnv(rom_id, num_envs, num_threads=num_threads, **options | overrides)

    def _reset_envs(self, vector_envs: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Return the observations and the lives."""
        results = [env.reset(seed=seed) for env, seed in zip(vector_envs, self._seeds, strict=True)]
        obs = np.concatenate([obs for obs, _ in results])
        lives = np.concatenate([info["lives"] for _, info in results])
        return obs, lives

    def _receive_step(self, vector_envs: list[Any]) -> _VectorStep:
        """Wait for the pending step, and reset the environments that the last step truncated."""
        steps = []
        reset_masks = self._was_truncated[self._indices].reshape(len(self._vector_indices), -1)
        for vector_index, reset_mask in zip(self._vector_indices, reset_masks, strict=True):
            obs, reward, terminated, _, info = vector_envs[vector_index].recv()
            if reset_mask.any():
                obs, info = vector_envs[vector_index].reset(options={"reset_mask": reset_mask})
                reward = reward * ~reset_mask
                terminated = terminated & ~reset_mask
            steps.append(_VectorStep(obs, reward, terminated, info["lives"]))
        if len(steps) == 1:
            return steps[0]
        return _VectorStep(*map(np.concatenate, zip(*steps, strict=True)))

    def _move_channels_first(self, obs: np.ndarray) -> np.ndarray:
        if not self._atari.rgb:
            return obs
        return np.moveaxis(obs, -1, 2).reshape(-1, *self._obs_shape)
