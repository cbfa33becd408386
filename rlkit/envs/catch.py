"""`PixelCatch-v0`, a small environment with image observations that is quick to learn."""

from typing import Any

import gymnasium
import numpy as np

_GRID_SIZE = 9
_CELL_PIXELS = 4
_SCREEN_PIXELS = _GRID_SIZE * _CELL_PIXELS
_BALLS_PER_EPISODE = 10


class Catch(gymnasium.Env[np.ndarray, Any]):
    """Ten balls fall, one at a time, down random columns of a 9x9 grid of 36x36 pixels.

    Actions 0, 1 and 2 move a paddle in the bottom row by -1, 0 and +1 columns. Each catch has a
    reward of 1. Every ball is reachable, so the maximum score is 10. A uniformly random policy
    averages 10/9.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        shape = (_SCREEN_PIXELS, _SCREEN_PIXELS)
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(3)
        self._ball_row = 0
        self._ball_column = 0
        self._paddle_column = 0
        self._landed_count = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self._paddle_column = _GRID_SIZE // 2
        self._landed_count = 0
        self._spawn_ball()
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, Any]:
        column = self._paddle_column + int(action) - 1
        self._paddle_column = min(max(column, 0), _GRID_SIZE - 1)
        self._ball_row += 1
        reward = 0.0
        if self._ball_row == _GRID_SIZE - 1:
            reward = float(self._paddle_column == self._ball_column)
            self._landed_count += 1
            self._spawn_ball()
        # The ball count is not observed, so the end is a truncation and not a termination.
        truncated = self._landed_count == _BALLS_PER_EPISODE
        return self._get_observation(), reward, False, truncated, {}

    def render(self) -> Any:
        return self._get_observation()[..., None].repeat(3, axis=-1)

    def _spawn_ball(self) -> None:
        self._ball_row = 0
        self._ball_column = int(self.np_random.integers(_GRID_SIZE))

    def _get_observation(self) -> np.ndarray:
        screen = np.zeros((_GRID_SIZE, _CELL_PIXELS, _GRID_SIZE, _CELL_PIXELS), np.uint8)
        screen[self._ball_row, :, self._ball_column] = 255
        screen[-1, :, self._paddle_column] = 255
        return screen.reshape(_SCREEN_PIXELS, _SCREEN_PIXELS)
