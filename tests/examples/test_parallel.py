"""The examples on four virtual devices, and as two real processes."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from helpers import flatten_params, read_metrics, run_example

import rlkit
from rlkit.experiment.flags import DeviceFlags

slow = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"
# The CPU's collectives would otherwise listen on the address of this machine's name.
LOOPBACK_LAUNCHER = """
import functools, runpy, sys
from jaxlib import _jax
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
# SGD without clipping, so that a wrongly scaled gradient changes the parameters.
SMALL_RUN_FLAGS = (
    "--env CartPole-v1 --num-envs 8 --widths 8 --rollout-length 10 --optimiser sgd --clip none "
    "--learning-rate 1e-2 --anneal-steps 1e9 --initialiser glorot_uniform"
)
# Timings differ, and hosts report the episodes that end in one rollout in a different order.
IGNORED_METRICS = {"seconds", "steps_per_second", "score_running", "score_last_10"}


@pytest.fixture
def start_two_hosts():
    processes = []

    def start_two_hosts(name, run_directory, flags, device_count=1, second_host_flags=""):
        with socket.create_server(("127.0.0.1", 0)) as server:
            free_port = server.getsockname()[1]
        flags += f" --coordinator 127.0.0.1:{free_port} --hosts 2"
        script = [sys.executable, "-c", LOOPBACK_LAUNCHER, EXAMPLES / f"{name}.py"]
        variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
        for host_flags in (f"{flags} --host 0", f"{flags} --host 1 {second_host_flags}"):
            process = subprocess.Popen(
                [*script, *host_flags.split(), "--run-dir", run_directory],
                env=os.environ | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            processes.append(process)
        return processes[-2:]

    yield start_two_hosts
    for process in processes:
        process.kill()
        process.communicate()


def wait_for_exit(processes, expected_code=0):
    """Return the output of each process."""
    outputs = [process.communicate(timeout=200)[0] for process in processes]
    assert [process.returncode for process in processes] == [expected_code] * len(outputs), outputs
    return outputs


def assert_same_run(actual_directory, expected_directory):
    actual_params = flatten_params(rlkit.load_policy(actual_directory).params)
    expected_params = flatten_params(rlkit.load_policy(expected_directory).params)
    np.testing.assert_allclose(actual_params, expected_params, atol=1e-5)
    lines = zip(read_metrics(actual_directory), read_metrics(expected_directory), strict=True)
    for actual_line, expected_line in lines:
        names = actual_line.keys() - IGNORED_METRICS
        actual = {name: actual_line[name] for name in names}
        expected = {name: expected_line[name] for name in names}
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-4)


@slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ppo", "--minibatches 3"),
        ("ppo", "--recurrent --recurrent-size 4 --lag 1"),
        ("pqn", ""),
        ("paac", "--max-repetition 2"),
        ("one_step", "--method sarsa"),
    ],
)
def test_four_devices_match_one_device_and_resume_on_one(tmp_path, capsys, name, flags):
    flags = f"{SMALL_RUN_FLAGS} {flags} --steps 200"
    run_example(name, tmp_path / "four", f"{flags} --data-parallel")
    run_example(name, tmp_path / "one", flags)
    assert "Device: 4 x cpu" in capsys.readouterr().out
    assert_same_run(tmp_path / "four", tmp_path / "one")
    for run_name in ("four", "one"):
        run_example(name, tmp_path / run_name, "--steps 400")
    assert_same_run(tmp_path / "four", tmp_path / "one")


@slow
@pytest.mark.parametrize(("name", "device_count"), [("ppo", 1), ("one_step", 2)])
def test_two_hosts_match_one_host_with_two_groups(tmp_path, start_two_hosts, name, device_count):
    """Groups have distinct seeds and random keys, so a match shows that hosts do too."""
    for steps in (200, 400):
        flags = f"{SMALL_RUN_FLAGS} --steps {steps} --evaluate-steps 150 --evaluate-games 2"
        hosts = start_two_hosts(name, tmp_path / "two", flags, device_count)
        run_example(name, tmp_path / "one", f"{flags} --groups 2")
        assert all(("Resuming" in output) == (steps == 400) for output in wait_for_exit(hosts))
        assert_same_run(tmp_path / "two", tmp_path / "one")


@slow
def test_es_on_two_hosts_of_two_devices_matches_one_device(tmp_path, start_two_hosts):
    for steps in (1000, 2500):
        flags = f"--env CartPole-v1 --pairs 16 --num-envs 16 --widths 4 --steps {steps}"
        hosts = start_two_hosts("es", tmp_path / "two", flags, device_count=2)
        run_example("es", tmp_path / "one", flags)
        wait_for_exit(hosts)
        assert_same_run(tmp_path / "two", tmp_path / "one")


@slow
def test_signal_to_one_host_saves_and_stops_both(tmp_path, start_two_hosts):
    first, second = start_two_hosts(
        "ppo", tmp_path, f"{SMALL_RUN_FLAGS} --steps 1e9 --log-seconds 0.5"
    )
    next(line for line in first.stdout if line.startswith("step "))
    second.send_signal(signal.SIGTERM)
    outputs = wait_for_exit([first, second], expected_code=128 + signal.SIGTERM)
    step = rlkit.experiment.saved_steps(tmp_path)[-1]
    assert all(f"Stopped at step {step:,}" in output for output in outputs)


@slow
def test_hosts_with_different_flags_exit_with_an_error(tmp_path, start_two_hosts):
    hosts = start_two_hosts("ppo", tmp_path, SMALL_RUN_FLAGS, second_host_flags="--seed 1")
    outputs = wait_for_exit(hosts, expected_code=1)
    assert any("seed was 0 and is now 1" in output for output in outputs)
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            f"{SMALL_RUN_FLAGS} --num-envs 6 --data-parallel",
            "6 environments do not divide evenly among 4",
        ),
        ("--hosts 2", "--hosts needs --coordinator"),
        ("--coordinator 127.0.0.1:1 --hosts 2 --host 2", "--host must be below --hosts"),
        ("--coordinator 127.0.0.1", "must be ADDRESS:PORT"),
    ],
)
def test_invalid_device_flags_exit_with_an_error(tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        run_example("ppo", tmp_path, flags)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("resolved", "expected"),
    [(["127.0.1.1", "192.0.2.7"], "192.0.2.7:8476"), (["2001:db8::1"], "[2001:db8::1]:8476")],
)
def test_named_coordinator_listens_on_one_address(tmp_path, monkeypatch, resolved, expected):
    records = [(None, None, None, "", (address, 0)) for address in resolved]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: records)
    initialize = mock.Mock()
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    with DeviceFlags(run_dir=tmp_path, coordinator="first-host:8476", hosts=2).connection():
        assert initialize.call_args.kwargs["coordinator_bind_address"] == expected
