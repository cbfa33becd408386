"""The `envpool` backend, in synchronous mode, where the row order is independent of the threads."""

import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import envpool
import jax
import numpy as np
from envpool.registration import registry
from gymnasium.spaces import Box
from jax.experimental import io_callback

from rlkit.envs import entries
from rlkit.envs.arrays import get_array_module
from rlkit.envs.backends import BackendStep, EnvInfo, minigrid
from rlkit.envs.protocol import TALL_SCREEN_GAMES, Atari, Protocol
from rlkit.errors import ConfigError

# In these modules the time limit only ends the episode. In others it may also affect the rewards.
_PLAIN_TIME_LIMIT_MODULES = ("envpool.classic_control", "envpool.box2d")
_MINIGRID_MODULE = "envpool.minigrid"
# The options that configure the pool instead of one environment.
_POOL_OPTIONS = (
    "num_envs",
    "batch_size",
    "num_threads",
    "max_num_players",
    "thread_affinity_offset",
    "base_path",
    "seed",
    "env_seed",
    "gym_reset_return_info",
)
_NO_TIME_LIMIT = 2**31 - 1
_VERSION = tuple(int(part) for part in envpool.__version__.split(".")[:2])
_FIRST_UNCROPPED_VERSION = (1, 4)
# Earlier versions write 64-bit values into the 32-bit buffers of a JAX program.
_FIRST_64_BIT_XLA_VERSION = (1, 4)

# `warnings.catch_warnings` is not thread-safe, and a collector's groups start concurrently.
_warning_filter_lock = threading.Lock()


def supports_env(env_id: str) -> bool:
    """Return whether envpool implements `env_id`."""
    return env_id in registry.specs


def observes_one_array(env_id: str) -> bool:
    """Return whether the observation space of envpool's `env_id` is a `Box`."""
    spec = _make_spec(env_id)
    with _ignore_precision_warnings():
        return isinstance(spec.gymnasium_observation_space, Box)


def supports_screen(game: str, *, crop_screen: bool) -> bool:
    """Return whether the installed envpool observes the rows that `crop_screen` selects."""
    always_crops = _VERSION < _FIRST_UNCROPPED_VERSION
    return game not in TALL_SCREEN_GAMES or crop_screen == always_crops


def get_time_limit(env_id: str) -> int | None:
    """Return the `max_episode_steps` with which envpool registered `env_id`."""
    _, _, registered_options = registry.specs[env_id]
    return registered_options.get("max_episode_steps")


class EnvpoolPool:
    """A `Pool` over one envpool instance."""

    def __init__(self, protocol: Protocol) -> None:
        self._protocol = protocol
        self._is_atari = protocol.atari is not None
        self._env_id = f"{protocol.env}-v5" if self._is_atari else protocol.env
        self._options: dict[str, Any] = {}
        self._time_limit: int | None = None  # Set if this class applies it instead of envpool.
        self._info_fields: list[str] = []
        if protocol.atari:
            self._options = _make_atari_options(protocol.atari)
            return
        if not supports_env(self._env_id):
            raise ConfigError(f"envpool has no environment {self._env_id!r}")
        _check_env_args(self._env_id, protocol.env_args)
        self._options = dict(protocol.env_args)
        if _needs_own_time_limit(self._env_id):
            # envpool reports a termination on the last allowed step as a truncation, so its limit
            # is raised until it is unreachable.
            self._time_limit = self._options.get("max_episode_steps", get_time_limit(self._env_id))
            if self._time_limit:
                self._options["max_episode_steps"] = self._time_limit + 2

    def get_info(self) -> EnvInfo:
        """Return the spaces, and select the `info` fields that `recv` adds to an observation."""
        spec = _make_spec(self._env_id, **self._options)
        _check_single_agent(self._env_id, spec)
        with _ignore_precision_warnings():
            space = spec.gymnasium_observation_space
            action_space = spec.gymnasium_action_space
        if _get_module_name(self._env_id) == _MINIGRID_MODULE:
            space = minigrid.correct_space(space)
        info_spaces = _get_info_spaces(spec)
        self._info_fields = entries.select_info_fields(self._protocol, space, info_spaces)
        space = entries.add_info_spaces(
            space, {name: info_spaces[name] for name in self._info_fields}
        )
        return EnvInfo(space, action_space, spec.config.max_episode_steps < _NO_TIME_LIMIT)

    def start(self, seeds: list[int], num_threads: int) -> None:
        self.get_info()
        self._pool: Any = envpool.make_gymnasium(
            self._env_id,
            num_envs=len(seeds),
            seed=seeds,
            num_threads=num_threads,
            render_mode="rgb_array",
            **self._options,
        )
        with _ignore_precision_warnings():
            _ = self._pool.observation_space  # envpool caches it, and reads it in every step.

    def reset(self) -> tuple[Any, np.ndarray]:
        obs, info = self._pool.reset()
        return self._add_info_fields(obs, info), _get_lives(info)

    def send(self, actions: np.ndarray, indices: np.ndarray) -> None:
        self._pool.send(actions, indices)

    def recv(self) -> BackendStep:
        obs, reward, terminated, truncated, info = self._pool.recv()
        if self._time_limit:
            was_truncated = info["elapsed_step"] > self._time_limit
            if np.count_nonzero(was_truncated):
                obs = self._reset_rows(obs, info["env_id"], was_truncated)
                reward, terminated = _clear_rows(reward, terminated, was_truncated)
        return self._convert_step(obs, reward, terminated, truncated, info)

    def find_xla_obstacle(self) -> str | None:
        """Return the reason why the XLA methods cannot be used, or None if they can."""
        if sys.platform != "linux":
            return "envpool's XLA interface requires Linux"
        spec = _make_spec(self._env_id, **self._options)
        for name, array in (spec.state_array_spec | spec.action_array_spec).items():
            if not all(isinstance(size, int) and size >= 0 for size in array.shape[1:]):
                return f"envpool's XLA interface cannot transfer {name!r}, whose shape varies"
            is_narrowed = jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype
            if is_narrowed and _VERSION < _FIRST_64_BIT_XLA_VERSION:
                return f"{name!r} is {array.dtype}, for which XLA requires envpool 1.4"
        return None

    def get_xla_handle(self) -> np.ndarray:
        """Return the first handle for `send_xla` or `recv_xla`."""
        handle, _, _, _ = self._pool.xla()
        return np.asarray(handle)

    def send_xla(self, handle: Any, actions: jax.Array) -> Any:
        """Trace `send` for the whole batch. The program must not run after `close`."""
        _, _, send, _ = self._pool.xla()
        return send(handle, actions)

    def recv_xla(self, handle: Any) -> tuple[Any, BackendStep]:
        """Trace `recv` for the whole batch."""
        _, recv, _, _ = self._pool.xla()
        handle, (obs, reward, terminated, truncated, info) = recv(handle)
        if self._time_limit:
            was_truncated = info["elapsed_step"] > self._time_limit
            handle, obs = self._reset_rows_xla(handle, obs, was_truncated)
            reward, terminated = _clear_rows(reward, terminated, was_truncated)
        return handle, self._convert_step(obs, reward, terminated, truncated, info)

    def render(self, indices: np.ndarray) -> np.ndarray:
        try:
            return np.asarray(self._pool.render(indices))
        except RuntimeError as error:
            raise ConfigError(f"envpool cannot render {self._env_id}: {error}") from error

    def close(self) -> None:
        del self._pool  # envpool's `close` leaves the threads running. The destructor joins them.

    def _reset_rows(self, obs: Any, env_ids: np.ndarray, is_reset: np.ndarray) -> np.ndarray:
        """Reset the environments where `is_reset` is set, and replace their rows of `obs`."""
        obs = np.array(obs)
        obs[is_reset], _ = self._pool.reset(env_ids[is_reset])
        return obs

    def _reset_rows_xla(self, handle: Any, obs: jax.Array, is_reset: jax.Array) -> tuple[Any, Any]:
        """Trace `_reset_rows`. It needs a callback, because the XLA calls move whole batches."""
        env_ids = np.arange(len(obs), dtype=np.int32)

        def reset_on_host(handle: Any, obs: Any, is_reset: Any) -> tuple[Any, np.ndarray]:
            return handle, self._reset_rows(obs, env_ids, np.asarray(is_reset))

        return jax.lax.cond(
            is_reset.any(),
            lambda: io_callback(reset_on_host, (handle, obs), handle, obs, is_reset),
            lambda: (handle, obs),
        )

    def _convert_step(
        self, obs: Any, reward: Any, terminated: Any, truncated: Any, info: dict[str, Any]
    ) -> BackendStep:
        """Correct the flags of one step of NumPy or traced arrays."""
        if self._is_atari:
            # Only `info` reports a termination on the last allowed step.
            terminated = (terminated | truncated) & (info["terminated"] == 1)
        elif self._time_limit:
            truncated = (info["elapsed_step"] == self._time_limit) & ~terminated
        obs = self._add_info_fields(obs, info)
        return BackendStep(obs, reward, terminated, truncated, _get_lives(info))

    def _add_info_fields(self, obs: Any, info: dict[str, Any]) -> Any:
        return entries.add_info_fields(obs, {name: info[name] for name in self._info_fields})


def _clear_rows(reward: Any, terminated: Any, is_reset: Any) -> tuple[Any, Any]:
    """Return `reward` and `terminated`, which are zero where `is_reset` is set."""
    return get_array_module(reward).where(is_reset, 0, reward), terminated & ~is_reset


@contextlib.contextmanager
def _ignore_precision_warnings() -> Iterator[None]:
    """Ignore gymnasium's warning about the float64 bounds of envpool's float32 spaces."""
    with _warning_filter_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Box (low|high)'s precision lowered")
        yield


def _make_spec(env_id: str, **options: Any) -> Any:
    try:
        return envpool.make_spec(env_id, **options)
    except (ImportError, AssertionError, TypeError, ValueError) as error:
        raise ConfigError(f"envpool cannot load {env_id}: {error}") from error


def _make_atari_options(atari: Atari) -> dict[str, Any]:
    return {
        "repeat_action_probability": atari.sticky_actions,
        "frame_skip": atari.frame_skip,
        "noop_max": max(atari.noop_max, 1),  # 0 causes a segfault, and 1 gives a fixed start.
        "use_fire_reset": atari.fire_reset,
        "img_height": atari.frame_size,
        "img_width": atari.frame_size,
        "use_inter_area_resize": True,
        "stack_num": atari.stack,
        "gray_scale": not atari.rgb,
        "full_action_space": atari.full_action_set,
        "max_episode_steps": atari.max_steps,
        # envpool's `episodic_life` drops rewards, and can reset the emulator without reporting it.
        "episodic_life": False,
        "reward_clip": False,
    }


def _needs_own_time_limit(env_id: str) -> bool:
    """Return whether `env_id` has a plain time limit, and no separate flag for termination."""
    if _get_module_name(env_id) not in _PLAIN_TIME_LIMIT_MODULES:
        return False
    return "terminated" not in _make_spec(env_id).state_array_spec


def _get_module_name(env_id: str) -> str:
    module_name, _, _ = registry.specs[env_id]
    return str(module_name)


def _check_env_args(env_id: str, env_args: dict[str, Any]) -> None:
    if not env_args:
        return
    names = [name for name in _make_spec(env_id).config._fields if name not in _POOL_OPTIONS]
    for name in env_args:
        if name not in names:
            raise ConfigError(f"envpool's {env_id} has no argument {name!r}; it has {names}")
    time_limit = env_args.get("max_episode_steps", 1)
    if not isinstance(time_limit, int) or time_limit < 1:
        raise ConfigError(f"max_episode_steps must be a positive integer, got {time_limit!r}")


def _get_info_spaces(spec: Any) -> dict[str, Box]:
    """Return the space of each `info` field that is not nested."""
    return {
        key.removeprefix("info:"): entries.make_info_space(_get_shape(array), np.dtype(array.dtype))
        for key, array in spec.state_array_spec.items()
        if key.startswith("info:") and "." not in key
    }


def _get_shape(array_spec: Any) -> tuple[int, ...]:
    """Return the shape for one player. The axis of size -1 is the player axis."""
    return tuple(size for size in array_spec.shape if size != -1)


def _check_single_agent(env_id: str, spec: Any) -> None:
    """Raise `ConfigError` unless a step takes one action and returns one scalar reward."""
    player_count = spec.config.max_num_players
    if player_count > 1:
        raise ConfigError(f"{env_id} has {player_count} players, and rlkit requires exactly one")
    reward_shape = _get_shape(spec.state_array_spec["reward"])
    if reward_shape:
        raise ConfigError(
            f"{env_id} has a vector reward of shape {reward_shape}, and rlkit requires a scalar"
        )


def _get_lives(info: dict[str, np.ndarray]) -> np.ndarray:
    return info["lives"] if "lives" in info else np.zeros(info["env_id"].shape, np.int32)
