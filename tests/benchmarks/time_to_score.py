"""Seconds from a training process's start until its last 20 games average a score."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def time_one(command, directory, score):
    """The seconds and the metrics line at which it got there, or else at which it ended."""
    if directory.exists():
        sys.exit(f"{directory} exists, so the start would not be cold; choose another --out")
    script, *flags = command.split()
    arguments = [EXAMPLES / script, *flags, "--run-dir", directory, "--log-seconds", "2"]
    start, games, seen = time.monotonic(), 0, 0
    cold = {"env": os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}, "text": True}
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, **cold) as child:
        for printed in child.stdout:
            if not printed.startswith("step "):  # One is printed after each metrics line.
                continue
            line = json.loads((directory / "metrics.jsonl").read_bytes().splitlines()[seen])
            seen, games, seconds = seen + 1, games + line["games"], time.monotonic() - start
            if games >= 20 and line["score_last_20"] >= score:
                child.send_signal(signal.SIGTERM)
                child.communicate()
                return seconds, line, True
    if child.returncode:
        sys.exit(child.returncode)
    return seconds, line, False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", default="ppo.py --env Pong --preset quick")
    parser.add_argument("--score", type=float, default=18)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--out", type=Path, default=Path("runs/time-to-score"))
    args = parser.parse_args()

    print("| Seed | Reached | Seconds | Steps | Last 20 games |\n|---|---|---|---|---|", flush=True)
    times = []
    for seed in args.seeds:
        command = f"{args.command} --seed {seed}"
        seconds, line, reached = time_one(command, args.out / f"seed-{seed}", args.score)
        times.append(seconds if reached else float("inf"))
        cells = seed, "yes" if reached else "no", f"{seconds:.0f}", f"{line['step']:,}"
        print("|", *(f"{x} |" for x in (*cells, line.get("score_last_20"))), flush=True)
    print(f"\nMedian: {statistics.median(times):.0f} s")


if __name__ == "__main__":
    main()
