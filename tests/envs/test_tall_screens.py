"""Atari games whose screens have more than 210 rows, on whichever envpool is installed."""

import functools

import ale_py
import envpool
import numpy as np
import pytest

from rlkit import envs
from rlkit.envs import names
from rlkit.envs.backends.envpool import supports_screen
from rlkit.envs.protocol import TALL_SCREEN_GAMES

FRAME_SIZE = 10  # It divides 210, 250 and 160, so resizing by area is a mean of blocks.
STEP_COUNT = 20


def load_emulator(game):
    emulator = ale_py.ALEInterface()
    emulator.setFloat("repeat_action_probability", 0)
    emulator.loadROM(names.get_rom_path(game))
    return emulator


@functools.cache
def emulate_king_kong():
    """Return the max-pooled greyscale screen after FIRE and `STEP_COUNT` no-op steps."""
    emulator = load_emulator("KingKong")
    emulator.reset_game()
    emulator.act(ale_py.Action.FIRE)
    screens = []
    for _ in range(4 * STEP_COUNT):
        emulator.act(ale_py.Action.NOOP)
        screens.append(emulator.getScreenGrayscale())
    return np.maximum(screens[-2], screens[-1])


@pytest.mark.parametrize(
    ("backend", "crop_screen", "row_count"),
    [(None, False, 250), ("envpool", False, 250), ("envpool", True, 210), ("ale", True, 210)],
)
def test_observation_has_the_rows_that_the_protocol_records(backend, crop_screen, row_count):
    options = {"noop_max": 0, "frame_size": FRAME_SIZE, "crop_screen": crop_screen}
    with envs.make("KingKong", 1, backend=backend, **options) as pool:
        pool.reset()
        steps = [pool.step([0]) for _ in range(STEP_COUNT)]
    blocks = emulate_king_kong()[:row_count].reshape(FRAME_SIZE, -1, FRAME_SIZE, 160 // FRAME_SIZE)
    np.testing.assert_allclose(steps[-1].obs[0, -1], blocks.mean(axis=(1, 3)), atol=1)


def test_default_backend_is_envpool_only_where_it_renders_the_whole_screen():
    pool = envpool.make_gymnasium("KingKong-v5", num_envs=1, render_mode="rgb_array")
    pool.reset()
    renders_whole_screen = pool.render().shape[1] == 250
    assert supports_screen("KingKong", crop_screen=False) == renders_whole_screen
    assert envs.resolve("KingKong").backend == ("envpool" if renders_whole_screen else "ale")
    assert envs.resolve("KingKong", crop_screen=True).backend == "envpool"


@pytest.mark.slow
def test_tall_screen_games_match_the_emulator():
    heights = {game: load_emulator(game).getScreenDims()[0] for game in names.get_rom_ids()}
    assert {game for game, height in heights.items() if height != 210} == TALL_SCREEN_GAMES
