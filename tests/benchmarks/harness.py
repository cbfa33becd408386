"""Interleaved timing of several implementations, in samples of about a second.

A shared machine's speed drifts by tens of percent within a minute. Short samples expose every
implementation to the same drift, so the ratio within a round is steady even when the rates are not.
"""

import contextlib
import multiprocessing
import os
import sys
import time
from typing import NamedTuple

WARM_UP_TICKS = 3
PAUSE_SECONDS = 0.1  # The last implementation's threads spin before they sleep.


class Case(NamedTuple):
    """A row of the table. `implementations` has "rlkit", and optionally a peer and "bare".

    With `use_subprocesses`, they are as in `run_interleaved`, and otherwise as in `run_in_process`.
    """

    row: str
    input: str
    unit: str
    implementations: dict
    use_subprocesses: bool = False


class Clock:
    """An implementation calls `tick` after each unit of work. It blocks there between samples."""

    def __init__(self, pipe, sample_seconds):
        self.pipe, self.turn_seconds = pipe, sample_seconds
        self.start, self.steps, self.ticks = time.perf_counter(), 0, 0

    def tick(self, steps, finish=lambda: None):
        """`finish` waits for work still in flight, which must count towards this sample."""
        self.steps += steps
        self.ticks += 1
        if self.ticks == WARM_UP_TICKS or (
            self.ticks > WARM_UP_TICKS and time.perf_counter() - self.start >= self.turn_seconds
        ):
            finish()
            self.pipe.send((self.steps, time.perf_counter() - self.start))
            if not self.pipe.recv():
                sys.exit()
            self.start, self.steps = time.perf_counter(), 0


def _serve(implementation, pipe, sample_seconds):
    with open(os.devnull, "w") as quiet, contextlib.redirect_stdout(quiet):  # noqa: PTH123
        implementation(Clock(pipe, sample_seconds).tick)


def run_interleaved(implementations, rounds, sample_seconds=1.0):
    """Each implementation's steps per second in each round, and its start-up seconds."""
    spawn = multiprocessing.get_context("spawn")
    pipes, processes, startup = {}, [], {}
    try:
        for name, implementation in implementations.items():
            pipes[name], child_pipe = spawn.Pipe()
            processes.append(
                spawn.Process(target=_serve, args=(implementation, child_pipe, sample_seconds))
            )
            processes[-1].start()
            child_pipe.close()
            startup[name] = pipes[name].recv()[1]
        rates = {name: [] for name in implementations}
        for _ in range(rounds):
            for name, pipe in pipes.items():
                time.sleep(PAUSE_SECONDS)
                pipe.send(True)
                steps, seconds = pipe.recv()
                rates[name].append(steps / seconds)
        return rates, startup
    finally:
        for pipe in pipes.values():
            with contextlib.suppress(OSError):
                pipe.send(False)
        for process in processes:
            process.join()


def run_in_process(implementations, rounds, sample_seconds):
    """The same in this process, for generators that yield the size of each piece of work."""
    with contextlib.ExitStack() as stack:
        generators, startup = {}, {}
        for name, implementation in implementations.items():
            start, generators[name] = time.perf_counter(), implementation()
            stack.callback(generators[name].close)
            for _ in range(2):  # Some peers compile again for their second call.
                next(generators[name])
            startup[name] = time.perf_counter() - start
        rates = {name: [] for name in generators}
        for _ in range(rounds):
            for name, work in generators.items():
                time.sleep(PAUSE_SECONDS)
                start, done = time.perf_counter(), 0
                while (seconds := time.perf_counter() - start) < sample_seconds:
                    done += next(work)
                rates[name].append(done / seconds)
    return rates, startup


def adapt_generator(implementation, tick):
    """Adapt a generator to the callback interface of `run_interleaved`."""
    for done in implementation():
        tick(done)
