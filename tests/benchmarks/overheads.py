"""Figures that are not rates: start-up, the share of time that a run's records take, and growth."""

import contextlib
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from training import CHECKOUT, REPLAY, run_example


def measure_start(name):
    """The median of three starts after one that fills the compilation cache."""
    times = []
    for _ in range(4):
        with tempfile.TemporaryDirectory() as directory:
            flags = "--env", "Pong", "--steps", "1", "--run-dir", directory
            start_time = time.time()
            command = sys.executable, CHECKOUT / "examples" / f"{name}.py", *flags
            subprocess.run(command, check=True, capture_output=True)
            # Its one line is written as soon as the update's metrics are ready.
            times.append(Path(directory, "metrics.jsonl").stat().st_mtime - start_time)
    return f"{statistics.median(times[1:]):.1f} s to the end of the first update"


def measure_bookkeeping(name, flags, seconds=20):
    """Time in `Run.record`, plus that of a checkpoint in every five minutes."""
    import jax

    import rlkit

    record, calls = rlkit.Run.record, []

    def timed(run, tally, metrics, **items):
        jax.block_until_ready((metrics, items))
        start_time = time.perf_counter()
        record(run, tally, metrics, **items)
        calls.append((start_time, time.perf_counter()))
        if len(calls) > 3 and (trained := start_time - calls[2][0]) > seconds:
            run.save()
            saving, spent = time.perf_counter() - calls[-1][1], sum(b - a for a, b in calls[3:])
            sys.exit(f"metrics {spent / trained:.2%}, checkpoints {saving / 300:.2%} of the time")

    rlkit.Run.record = timed
    try:
        run_example(name, flags, lambda *_: None)
    except SystemExit as result:
        return result.code


def measure_cost(name, flags, first, last):
    """Seconds a step between two step counts, and the peak memory by the second, in MB."""
    marks, done = [], 0

    def tick(steps, finish):
        nonlocal done
        done += steps
        if done >= (last if marks else first):
            finish()
            marks.append((time.perf_counter(), done))
        if len(marks) == 2:
            sys.exit()

    with contextlib.suppress(SystemExit):
        run_example(name, flags, tick)
    (start_time, before), (ended, after) = marks
    # `ru_maxrss` would include the parent's peak, which a subprocess inherits.
    peak_kibibytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    peak = int(peak_kibibytes) * 1024 / 1e6
    return (ended - start_time) / (after - before), peak


def measure_tenfold(usual, larger):
    (a, a_peak), (b, b_peak) = (
        run_in_subprocess(measure_cost, *usual),
        run_in_subprocess(measure_cost, *larger),
    )
    return f"{a * 1e6:,.0f} to {b * 1e6:,.0f} µs a step, {a_peak:,.0f} to {b_peak:,.0f} MB"


def run_in_subprocess(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _discard_stdout) as pool:
        return pool.submit(function, *args).result()


def _discard_stdout():
    sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115


def list_cases():
    """Each is a row, its input, and a function that returns its result as text."""
    yield "start", "PAAC, Pong, warm cache", partial(measure_start, "paac")
    for name, env, more in [
        ("paac", "Pong", ""),
        ("dqn", "Pong", REPLAY),
        ("paac", "CartPole-v1", ""),
    ]:
        measure = partial(
            run_in_subprocess, measure_bookkeeping, name, f"--env {env} --steps 1e9 {more}"
        )
        yield "bookkeeping", f"{name}, {env}", measure

    def paac(envs):
        return "paac", f"--env Pong --num-envs {envs}", 5_000, 25_000

    def dqn(size):  # With few updates, so that the buffer's own work is a large part.
        return (
            "dqn",
            f"--env Pong {REPLAY} --buffer-size {size} --steps-per-update 64",
            1_000,
            15_000,
        )

    def cartpole(steps):
        return "paac", "--env CartPole-v1 --steps 1e9", steps - 200_000, steps

    yield "tenfold-envs", "PAAC, 32 to 320", partial(measure_tenfold, paac(32), paac(320))
    yield "tenfold-buffer", "DQN, 100,000 to 1M", partial(measure_tenfold, dqn(1e5), dqn(1e6))
    longer = partial(measure_tenfold, cartpole(250_000), cartpole(2_500_000))
    yield "tenfold-length", "PAAC on CartPole, 250,000 to 2.5M steps", longer
