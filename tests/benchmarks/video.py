"""The cost of recording and rendering Seaquest. It needs Linux and a display."""

import itertools
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from rlkit import envs
from rlkit.rendering.screens import Screens
from rlkit.rendering.video import Video
from rlkit.rendering.viewer import Viewer

RNG = np.random.default_rng(0)
MINUTE = 900  # Frames.


def time_steps(batch, steps):
    start = time.perf_counter()
    for _ in range(steps):
        batch.step(RNG.integers(batch.num_actions, size=batch.num_envs))
    return time.perf_counter() - start


def get_resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def measure_recording(path, minutes=15):
    frames = []
    with envs.make(
        "Seaquest", 1, watch=lambda moved, render: frames.extend(render(moved))
    ) as batch:
        batch.reset()
        time_steps(batch, MINUTE - 1)
    start, memory = time.process_time(), []
    with Video(path, 15) as video:
        for _ in range(minutes):
            for frame in frames:
                video.write(frame)
            memory.append(get_resident_megabytes())
    print(
        f"{path.suffix}: {path.stat().st_size / minutes / 1e3:.0f} kB a minute, "
        f"{1e3 * (time.process_time() - start) / video.frames:.1f} ms of CPU a frame, "
        f"memory {memory[-1] - memory[0]:+.1f} MB from minute 1 to {minutes}"
    )


def measure_viewer(count, round_count=20, steps=100):
    """Interleave short samples with and without the viewer, so that other load affects both."""
    with Viewer("benchmark") as viewer:
        screens, frame_counter = Screens(count, viewer=viewer), itertools.count()
        write = viewer.write
        viewer.write = lambda *args, **options: (next(frame_counter), write(*args, **options))
        with envs.make("Seaquest", 32, watch=screens) as batch:
            batch.reset()
            seconds = np.zeros((round_count, 2))
            for round_index, watched in np.ndindex(seconds.shape):
                screens.viewer = viewer if watched else None
                seconds[round_index, watched] = time_steps(batch, steps)
    slower = np.median(seconds[:, 1] / seconds[:, 0]) - 1
    fps = next(frame_counter) / seconds[:, 1].sum()
    print(f"rendering {count} of 32 environments: {slower:+.1%} time, {fps:.1f} frames a second")


if __name__ == "__main__":
    measure_viewer(1)
    measure_viewer(32)
    with tempfile.TemporaryDirectory() as directory:
        measure_recording(Path(directory, "video.gif"))
        measure_recording(Path(directory, "video.mp4"))
