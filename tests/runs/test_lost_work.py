"""What was recorded can be read back, whatever happens to the directory or the process."""

import contextlib
import errno
import io
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import read_all_files, read_metrics
from run_fixtures import CONFIG, list_checkpoints, make_run, train_counter

from rlkit import load_policy
from rlkit.errors import ConfigError, RunFolderError
from rlkit.runs import archives

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.parametrize("url", ["gs://b/x", Path("gs://b/x"), "s3://b/x", "file:///x"])
def test_url_is_rejected_before_anything_is_created(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="is a URL"):
        make_run(url, CONFIG, steps=10)
    with pytest.raises(ConfigError, match="is a URL"):
        load_policy(url)
    assert not list(tmp_path.iterdir())


def test_directory_that_cannot_hold_checkpoints_is_rejected_on_entry(tmp_path):
    train_counter(tmp_path, 10)
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "checkpoints").touch()
    with pytest.raises(RunFolderError, match=r"cannot write .*checkpoints"):
        make_run(tmp_path, CONFIG, steps=10).__enter__()


@pytest.mark.parametrize("state", [len, np.array([len])])
def test_item_that_cannot_be_saved_fails_at_the_first_record(tmp_path, state):
    with make_run(tmp_path, CONFIG, steps=10**6) as run, pytest.raises(TypeError, match="be saved"):
        run.record(1, state=state)


def test_checkpoint_that_fails_verification_replaces_nothing(tmp_path, monkeypatch):
    train_counter(tmp_path, 10)
    write_array = np.lib.format.write_array
    with make_run(tmp_path, CONFIG, steps=20, keep_checkpoints=1) as run:
        run.record(10, state=run.restore(np.zeros(1)))
        with monkeypatch.context() as patch:
            patch.setattr(np.lib.format, "write_array", lambda f, x, **_: write_array(f, x + 1))
            with pytest.raises(RunFolderError, match="does not read back"):
                run.save()
        assert (list_checkpoints(tmp_path), run.saved_step) == (["10"], 10)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "bool", "complex64", "int4"])
def test_archive_round_trips_dtypes_and_layouts(tmp_path, dtype):
    matrix = np.arange(6).reshape(2, 3).astype(jnp.dtype(dtype))
    expected = [matrix, matrix.T, matrix[:, ::2], np.asarray(matrix[0, 1])]
    archives.write_archive(tmp_path / "a.npz", {}, {"../any name": expected})
    with archives.open_archive(tmp_path / "a.npz") as archive:
        actual = archive.load("../any name")
    assert [(x.dtype, x.tolist()) for x in actual] == [(x.dtype, x.tolist()) for x in expected]


@pytest.mark.parametrize("steps", [0, 2])
def test_record_of_zero_steps_is_saved(tmp_path, steps):
    with make_run(tmp_path, CONFIG, steps=10) as run:
        run.record(steps, state=1)
        run.save()
        run.record(0, state=2)
    with make_run(tmp_path, CONFIG, steps=10) as run:
        assert (run.step, run.restore(0)) == (steps, 2)
        run.record(0, state=3)
    with make_run(tmp_path, CONFIG, steps=10) as run:
        assert run.restore(0) == 3


def test_new_files_are_synced_before_old_ones_are_pruned(tmp_path, monkeypatch):
    synced_inodes, synced_at_pruning = [], []
    fsync, rename = os.fsync, os.rename

    def record_fsync(descriptor):
        synced_inodes.append(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def record_rename(source, target):
        if str(target).endswith(".expired"):
            synced_at_pruning.extend(synced_inodes)
        rename(source, target)

    with make_run(tmp_path, CONFIG, steps=20, keep_checkpoints=1, checkpoint_steps=10) as run:
        run.record(10, state=np.ones(1))
        monkeypatch.setattr(os, "fsync", record_fsync)
        monkeypatch.setattr(os, "rename", record_rename)
        run.record(10, state=np.ones(1))
    paths = [tmp_path / "metrics.jsonl", tmp_path / "checkpoints", *tmp_path.glob("checkpoints/**")]
    paths += tmp_path.glob("checkpoints/20/*")
    assert {path.stat().st_ino for path in paths} <= set(synced_at_pruning)


def test_unrelated_files_among_checkpoints_are_ignored_and_kept(tmp_path):
    train_counter(tmp_path, 10)
    unrelated_paths = [
        tmp_path / "checkpoints" / name for name in ("10 (1)", "099", "٣٣", "notes.expired")
    ]
    for path in unrelated_paths:
        path.mkdir()
    (tmp_path / "checkpoints/77").touch()
    assert train_counter(tmp_path, 30, checkpoint_steps=10, keep_checkpoints=1) == 1
    assert list_checkpoints(tmp_path) == sorted(
        ["30", "77", *(path.name for path in unrelated_paths)]
    )


def test_full_disk_is_reported_with_the_file(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with make_run(tmp_path, CONFIG, steps=10**6) as run, monkeypatch.context() as patch:
        run.record(1, state=1)
        patch.setattr(os, "fsync", fail)
        with pytest.raises(RunFolderError, match=r"metrics\.jsonl: No space left"):
            run.save()


def test_run_that_failed_before_training_leaves_its_directory_empty(tmp_path):
    with contextlib.suppress(ConfigError), make_run(tmp_path, {"rate": -1}, steps=10):
        raise ConfigError("rate must be positive")
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]
    assert train_counter(tmp_path, 10) == 0


def test_renamed_run_continues_in_the_renamed_directory(tmp_path):
    old_path, new_path = tmp_path / "run", tmp_path / "renamed"
    with make_run(old_path, CONFIG, steps=100, checkpoint_steps=10, keep_checkpoints=1) as run:
        run.record(10, state=np.zeros(1))
        old_path.rename(new_path)
        train_counter(old_path, 20, config={"other": 1}, checkpoint_steps=10)
        other_run_files = read_all_files(old_path)
        run.record(10, state=np.full(1, 7.0))
        assert run.directory == new_path
    assert read_all_files(old_path) == other_run_files
    assert train_counter(new_path, 20) == 7
    assert [line["step"] for line in read_metrics(new_path)] == [10, 20]


def test_deleted_run_does_not_write_into_a_new_run_at_its_path(tmp_path):
    path = tmp_path / "run"
    run = make_run(path, CONFIG, steps=100, checkpoint_steps=10).__enter__()
    run.record(10, state=np.zeros(1))
    shutil.rmtree(path)
    train_counter(path, 20)
    other_run_files = read_all_files(path)
    with pytest.raises(RunFolderError, match="was deleted"):
        run.record(10, state=np.zeros(1))
    with pytest.raises(RunFolderError, match="was deleted"):
        run.__exit__(None)
    assert read_all_files(path) == other_run_files


@pytest.mark.parametrize("name", ["stdout", "stderr"])
@pytest.mark.parametrize("is_none", [True, False])
def test_training_needs_no_output_stream(tmp_path, monkeypatch, name, is_none):
    closed_stream = io.StringIO()
    closed_stream.close()
    monkeypatch.setattr(sys, name, None if is_none else closed_stream)
    train_counter(tmp_path, 20)
    assert list_checkpoints(tmp_path) == ["20"]


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU])
def test_scheduler_warning_signal_saves_a_checkpoint(tmp_path, number):
    previous_handler = signal.signal(number, signal.SIG_DFL)
    with make_run(tmp_path, CONFIG, steps=100) as run:
        run.record(1, state=0)
        assert callable(signal.getsignal(number))  # Otherwise the signal would kill pytest.
        signal.raise_signal(number)
        assert run.stop_requested
    signal.signal(number, previous_handler)
    assert (run.interrupted, list_checkpoints(tmp_path)) == (number, ["1"])


@pytest.mark.slow
def test_second_sigterm_ends_a_process_that_is_blocked_in_native_code(tmp_path):
    script = """
        import ctypes, psutil, rlkit, sys
        with rlkit.Run(sys.argv[1], {}, steps=10) as run:
            run.record(1, state=1)
            run.save()
            print("children", len(psutil.Process().children()), flush=True)
            mutex = ctypes.create_string_buffer(128)
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(mutex)
    """
    command = [sys.executable, "-c", textwrap.dedent(script), tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert next(x for x in process.stdout if x.startswith("children")) == "children 0\n"
            for _ in range(2):
                time.sleep(0.5)
                process.terminate()
            assert process.wait(timeout=10) == 128 + signal.SIGTERM
        finally:
            process.kill()
    assert list_checkpoints(tmp_path) == ["1"]


@pytest.mark.slow
def test_dqn_saves_with_limited_address_space_and_closed_streams(tmp_path):
    command = ["bash", "-c", 'ulimit -v 2097152; exec "$@" >&- 2>&-', "bash", sys.executable]
    flags = ["--env", "CartPole-v1", "--steps", "300", "--run-dir", tmp_path]
    subprocess.run([*command, REPOSITORY / "examples/dqn.py", *flags], check=True)
    assert load_policy(tmp_path).protocol.env == "CartPole-v1"
    assert (tmp_path / ".lock").read_bytes() == b""
