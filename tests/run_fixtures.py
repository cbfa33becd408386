"""Writes run directories: with a trivial training loop, or directly with specified contents."""

import functools
import json

import numpy as np

from rlkit import Run

CONFIG = {"rate": 0.5, "sizes": (1, 2), "nested": {"depth": 3}}
# One script for all test files, so that each can resume what `train_counter` wrote.
make_run = functools.partial(Run, script={"name": "tests", "digest": "0"})


def train_counter(run_directory, steps, *, steps_per_update=10, config=CONFIG, **options):
    """Count the updates in the state, and return the count that was restored."""
    with make_run(run_directory, config, steps=steps, **options) as run:
        count = restored = run.restore(np.zeros(1))
        while not run.done:
            count = count + 1
            run.record(steps_per_update, metrics={"count": count[0]}, state=count)
    return restored.item()


def list_checkpoints(run_directory):
    return sorted(path.name for path in (run_directory / "checkpoints").iterdir())


def write_run(run_directory, lines, game="Pong", *, atari=None, **flags):
    """Write a format 1 run with the metrics `lines`, and with no protocol if `game` is None.

    Each line is a dict, or a tuple (step, score[, episode_count]).
    """

    def make_line(step, score, episode_count=1):
        line = {"step": step, "seconds": step / 10, "games": episode_count}
        if episode_count:
            line["score"] = score
        return line

    protocol = game and {
        "env": game,
        "backend": "envpool",
        "atari": None if "-v" in game else {"frame_skip": 4} | (atari or {}),
    }
    run_directory.mkdir(parents=True)
    config = {"format_version": 1, "flags": flags, "protocol": protocol}
    (run_directory / "config.json").write_text(json.dumps(config, indent=2))
    lines = [line if isinstance(line, dict) else make_line(*line) for line in lines]
    (run_directory / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return run_directory
