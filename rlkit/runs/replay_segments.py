"""The files in which a replay buffer's frames are logged.

A segment is named ``STEP-SERIAL.gz``. It is a gzip stream of three ``.npy`` arrays:

1. ``[2, num_envs]``: each environment's `frames_written` before and after the segment.
2. ``[num_envs]``: each environment's `next_frame` after the segment.
3. ``[frame_count, frame_size]``: the frames, ordered by environment and then oldest first.
"""

import contextlib
import gzip
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlkit.errors import RunFolderError
from rlkit.runs import files
from rlkit.runs.checkpoints import Checkpoints

SEGMENT_PATTERN = rf"{files.STEP_PATTERN}-{files.STEP_PATTERN}\.gz"
NO_STEP = -1
"""A step that precedes every segment and every checkpoint."""


class SegmentName(NamedTuple):
    """The parts of a segment's file name, which sort in the order of writing."""

    step: int
    serial: int


class Segment(NamedTuple):
    """The contents of a segment file."""

    written_before: np.ndarray
    written_after: np.ndarray
    next_frame: np.ndarray
    frames: np.ndarray


def parse_segment_name(path: Path) -> SegmentName:
    step, serial = path.stem.split("-")
    return SegmentName(int(step), int(serial))


def write_segment(path: os.PathLike[str], segment: Segment) -> None:
    with (
        files.open_atomically(path) as raw_file,
        gzip.GzipFile("", "wb", compresslevel=1, fileobj=raw_file) as file,
    ):
        np.save(file, np.stack([segment.written_before, segment.written_after]))
        np.save(file, segment.next_frame)
        np.save(file, segment.frames)


def read_segment(path: Path) -> Segment:
    with _open_segment(path) as file:
        written_before, written_after = np.load(file)
        next_frame = np.load(file)
        frames = np.load(file)
        file.read()  # gzip verifies its checksum at the end of the stream.
    return Segment(written_before, written_after, next_frame, frames)


def read_frame_counters(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return a segment's `written_before` and `written_after`, without decompressing its frames."""
    with _open_segment(path) as file:
        written_before, written_after = np.load(file)
    return written_before, written_after


def make_missing_frames_error(
    problem: str, log_directory: Path, last_intact_step: int
) -> RunFolderError:
    """Return an error that states `problem` and how to recover from it.

    Args:
        problem: What is missing or corrupt.
        log_directory: The directory of the buffer's segments, ``RUN/replay/NAME``.
        last_intact_step: Checkpoints up to this step do not need the missing frames.
    """
    run_directory = log_directory.parents[1]
    steps = Checkpoints(run_directory).steps()
    intact_steps = [step for step in steps if step <= last_intact_step]
    if not intact_steps:
        return RunFolderError(
            f"{problem}; no checkpoint has all its frames, so start a new run with "
            f"--init-from {run_directory}"
        )
    affected = ", ".join(f"checkpoints/{step}" for step in steps if step > last_intact_step)
    return RunFolderError(f"{problem}; move {affected} away to use checkpoint {intact_steps[-1]}")


@contextlib.contextmanager
def _open_segment(path: Path) -> Iterator[gzip.GzipFile]:
    try:
        with gzip.open(path) as file:
            yield file
    except (OSError, EOFError, ValueError, zlib.error) as error:
        last_intact_step = parse_segment_name(path).step - 1
        problem = f"{path} is corrupt: {error}"
        raise make_missing_frames_error(problem, path.parent, last_intact_step) from error
