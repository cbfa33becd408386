"""`run_training`: results, callbacks, signals, threads and leaks."""

import ctypes
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.extend
import psutil
import pytest
from helpers import import_example, read_metrics
from run_fixtures import list_checkpoints

from rlkit.experiment import flags, run_training


def train(config, run):
    with run:
        count = run.restore(0)
        while not run.done:
            count += 1
            run.record(10, {"count": count}, state=count)


@pytest.fixture
def config(tmp_path):
    return flags.RunFlags(run_dir=tmp_path, steps=50)


def test_result_has_the_metrics_and_nothing_is_printed(config, tmp_path, capfd):
    lines = []
    result = run_training(train, config, on_metrics=lines.append)
    assert (result.directory, result.step, result.finished) == (tmp_path, 50, True)
    assert [line["count"] for line in lines] == [1, 2, 3, 4, 5]
    assert result.metrics == lines == read_metrics(tmp_path)
    assert capfd.readouterr() == ("", "")
    run_training(train, config, verbose=True)
    assert "Resuming from step 50" in capfd.readouterr().out


def test_stopped_run_is_saved_and_resumes(config, tmp_path):
    result = run_training(train, config, should_stop=lambda line: line["count"] == 2)
    assert (result.step, result.finished, list_checkpoints(tmp_path)) == (20, False, ["20"])
    assert [line["count"] for line in run_training(train, config).metrics] == [1, 2, 3, 4, 5]


def test_callback_exception_propagates_after_a_save(config, tmp_path):
    with pytest.raises(ZeroDivisionError):
        run_training(train, config, on_metrics=lambda line: 1 / (line["count"] - 3))
    assert list_checkpoints(tmp_path) == ["30"]


def test_sigint_raises_keyboard_interrupt_after_a_save(config, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_training(train, config, on_metrics=lambda line: signal.raise_signal(signal.SIGINT))
    assert list_checkpoints(tmp_path) == ["10"]


def test_concurrent_calls_with_one_config_get_separate_directories(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    config = flags.RunFlags(steps=20)
    barrier = threading.Barrier(3, timeout=30)

    def train_in_lockstep(_):
        return run_training(train, config, on_metrics=lambda line: barrier.wait())

    with ThreadPoolExecutor(3) as executor:
        results = list(executor.map(train_in_lockstep, range(3)))
    assert {result.directory for result in results} == set(tmp_path.glob("runs/test_training-*"))
    assert [result.step for result in results] == [20, 20, 20]
    assert len({result.directory for result in results}) == 3
    assert config.run_dir is None
    assert capfd.readouterr() == ("", "")


def count_resources():
    gc.collect()
    process = psutil.Process()
    return {
        "threads": threading.active_count(),
        "native threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "children": len(process.children()),
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "arrays": len(jax.live_arrays()),
        "programs": len(jax.extend.backend.get_backend().live_executables()),
    }


def measure_resident_bytes():
    """Exclude the pages that glibc has freed but kept, whose number depends on earlier tests."""
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("name", "call_count"),
    [
        pytest.param("paac", 3, marks=pytest.mark.integration),
        pytest.param("paac", 50, marks=pytest.mark.slow),
        pytest.param("dqn", 3, marks=pytest.mark.slow),
        pytest.param("ppo", 3, marks=pytest.mark.slow),
    ],
)
def test_repeated_calls_leak_nothing(name, call_count, tmp_path, capfd):
    script = import_example(name)
    options = {"env": "CartPole-v1", "steps": 200, "num_envs": 4, "widths": (8,)}
    options |= {"evaluate_steps": 150, "evaluate_games": 2}
    if name == "dqn":
        options |= {"learning_starts": 50, "buffer_size": 500}

    def train_seed(seed):
        config = script.Config(run_dir=tmp_path / str(seed), seed=seed, **options)
        assert run_training(script.train, config).finished

    for seed in range(2):
        train_seed(seed)
    expected = count_resources()
    resident_bytes = measure_resident_bytes()
    for seed in range(2, 2 + call_count):
        train_seed(seed)
    assert count_resources() == expected
    growth_bytes = measure_resident_bytes() - resident_bytes
    assert growth_bytes < 50e6
    assert capfd.readouterr() == ("", "")
