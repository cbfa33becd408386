"""Replay buffers in run directories."""

import contextlib
import shutil
from collections import namedtuple

import jax
import numpy as np
import pytest
from helpers import read_all_files

from rlkit import Run, replay
from rlkit.errors import ConfigError, RunFolderError
from rlkit.runs import replay_log
from rlkit.runs.checkpoints import Checkpoints

LAYOUT = replay.layout(60, 3, (2, 5), np.uint8, stack=2)
Steps = namedtuple("Steps", "obs next_obs action reward first valid")
ADD_FUNCTIONS = {replay: jax.jit(replay.add), replay.host: replay.host.add}


@pytest.fixture(autouse=True)
def use_small_segments(monkeypatch):
    monkeypatch.setattr(replay_log, "_MIN_SEGMENT_BYTES", 100)
    monkeypatch.setattr(replay_log, "_FRAMES_PER_CHUNK", 8)


@jax.jit
def make_rollout(obs):
    ones = jax.numpy.ones((4, 3), bool)
    columns = {"action": 1 * ones, "reward": 1.0 * ones, "first": ~ones, "valid": ones}
    return Steps(obs=obs[:-1], next_obs=obs[-1], **columns), 0.9 * ones


def train(run_directory, steps, *, replay_module=replay, crash=False, seed=0):
    """Return the buffer that was restored, and a copy of the buffer after each step."""
    rng = np.random.default_rng([seed, steps])
    history = {}
    with Run(run_directory, {}, steps=steps, checkpoint_steps=5, keep_checkpoints=2) as run:
        buffer = run.restore(replay_module.init(LAYOUT), "replay")
        restored = jax.tree.map(np.array, buffer)
        while not run.done:
            obs = rng.integers(256, size=(5, 3, 2, 5), dtype=np.uint8)
            for t in range(1, 5):  # Rings then fill at different speeds.
                obs[t, :2, 0] = obs[t - 1, :2, 1]
            buffer = ADD_FUNCTIONS[replay_module](buffer, *make_rollout(obs))
            run.record(1, replay=buffer)
            history[run.step] = jax.tree.map(np.array, buffer)
        if crash:
            raise KeyboardInterrupt(history)
    return restored, history


def get_segment_step(path):
    return int(path.stem.split("-")[0])


def list_segments(run_directory):
    return sorted(run_directory.glob("replay/replay/*"), key=get_segment_step)


def assert_trees_equal(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("replay_module", [replay, replay.host])
def test_resume_restores_the_saved_buffer_exactly(tmp_path, replay_module):
    saved = None
    for steps in (1, 3, 24, 26, 26):
        restored, history = train(tmp_path, steps, replay_module=replay_module)
        if saved:
            assert_trees_equal(restored, saved)
        saved = history.get(steps)


def test_frames_written_after_the_last_checkpoint_are_dropped(tmp_path):
    for steps, checkpoint_step in [(4, 0), (14, 10), (19, 15)]:
        with pytest.raises(KeyboardInterrupt) as crash:
            train(tmp_path, steps, crash=True, seed=checkpoint_step)
        assert get_segment_step(list_segments(tmp_path)[-1]) > checkpoint_step
        if checkpoint_step:
            [history] = crash.value.args
            restored, _ = train(tmp_path, checkpoint_step)
            assert_trees_equal(restored, history[checkpoint_step])


def test_pruning_keeps_the_segments_of_every_kept_checkpoint(tmp_path):
    _, history = train(tmp_path, 40)
    oldest_step = get_segment_step(list_segments(tmp_path)[0])
    assert 25 < oldest_step < 35
    assert "frames" not in Checkpoints(tmp_path).load(40, "replay")
    shutil.rmtree(tmp_path / "checkpoints" / "40")
    assert_trees_equal(train(tmp_path, 35)[0], history[35])


@pytest.mark.parametrize("fault", ["flip", "truncate", "last", "middle", "first", "all"])
def test_missing_or_corrupt_segment_raises(tmp_path, fault):
    train(tmp_path, 5)
    paths = sorted(tmp_path.glob("replay/replay/*"))
    data = paths[1].read_bytes()
    if fault == "flip":
        paths[1].write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    elif fault == "truncate":
        paths[1].write_bytes(data[:-9])
    deleted_paths = {"last": paths[-1:], "middle": paths[1:2], "first": paths[:1], "all": paths}
    for path in deleted_paths.get(fault, []):
        path.unlink()
    before = read_all_files(tmp_path / "replay")
    message = "are missing" if fault in deleted_paths else "is corrupt"
    with pytest.raises(RunFolderError, match=message) as error:
        train(tmp_path, 9)
    assert "--init-from" in str(error.value)
    assert read_all_files(tmp_path / "replay") == before


@pytest.mark.parametrize("fault", ["truncate", "delete"])
@pytest.mark.parametrize("segment_index", [-1, -2])
def test_corrupt_recent_segment_invalidates_only_the_newest_checkpoint(
    tmp_path, fault, segment_index
):
    _, history = train(tmp_path, 10)
    path = list_segments(tmp_path)[segment_index]
    if fault == "delete":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(RunFolderError, match=r"move checkpoints/10 away to use checkpoint 5$"):
        train(tmp_path, 12)
    shutil.rmtree(tmp_path / "checkpoints" / "10")
    restored, later_history = train(tmp_path, 12)
    assert_trees_equal(restored, history[5])
    assert_trees_equal(train(tmp_path, 12)[0], later_history[12])


def test_corrupt_segment_of_an_old_checkpoint_does_not_stop_training(tmp_path):
    train(tmp_path, 40)
    with Run(tmp_path, {}, steps=50, keep_checkpoints=3) as run:
        buffer = run.restore(replay.init(LAYOUT), "replay")
        list_segments(tmp_path)[0].write_bytes(b"")
        run.record(1, replay=buffer)
    assert_trees_equal(train(tmp_path, 41)[0], buffer)


def test_no_checkpoint_follows_a_failed_write(tmp_path, monkeypatch):
    _, history = train(tmp_path, 5)
    with monkeypatch.context() as patch:
        patch.setattr(np, "save", lambda *_: open(tmp_path, "wb"))  # noqa: PTH123, SIM115
        with pytest.raises(RunFolderError, match=r"cannot write .*\.gz"):
            train(tmp_path, 12)
    assert_trees_equal(train(tmp_path, 5)[0], history[5])


def test_unrelated_files_among_segments_are_ignored_and_kept(tmp_path):
    _, history = train(tmp_path, 5)
    unrelated_paths = [tmp_path / "replay/replay" / name for name in ("6010-3 (1).gz", "1-copy.gz")]
    for path in unrelated_paths:
        path.touch()
    assert_trees_equal(train(tmp_path, 30)[0], history[5])
    assert all(path.exists() for path in unrelated_paths)


@pytest.mark.parametrize("is_saved", [True, False])
def test_frames_recorded_without_steps_match_their_checkpoint(tmp_path, is_saved):
    _, history = train(tmp_path, 2)
    obs = np.random.default_rng(0).integers(256, size=(5, 3, 2, 5), dtype=np.uint8)
    with contextlib.suppress(KeyboardInterrupt), Run(tmp_path, {}, steps=9) as run:
        buffer = ADD_FUNCTIONS[replay](
            run.restore(replay.init(LAYOUT), "replay"), *make_rollout(obs)
        )
        run.record(0, replay=buffer)
        if not is_saved:
            raise KeyboardInterrupt
    assert len(list(tmp_path.glob("replay/replay/2-*"))) == 2
    restored, later_history = train(tmp_path, 3)
    assert_trees_equal(restored, buffer if is_saved else history[2])
    assert_trees_equal(train(tmp_path, 3)[0], later_history[3])


def test_unrestorable_buffer_is_rejected(tmp_path):
    train(tmp_path, 2)
    with Run(tmp_path, {}, steps=9) as run:
        buffer = run.restore(replay.init(LAYOUT), "replay")
        with pytest.raises(ConfigError, match="must be a file name"):
            run.record(1, replay=buffer, **{"../outside": buffer})
        with pytest.raises(ConfigError, match="emptied buffer"):
            run.record(1, replay=replay.init(LAYOUT))
        run.record(1, replay=buffer)
