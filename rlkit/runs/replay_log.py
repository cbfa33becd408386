"""Saves replay frames incrementally during training, so a checkpoint waits only for the newest.

Each buffer has a directory of segments, in the format that `replay_segments` describes. Segments
are never modified, and a checkpoint is committed after the segments that it needs. Every committed
checkpoint can therefore be restored, whenever the process is killed.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int, PyTree

from rlkit.errors import ConfigError, RunFolderError
from rlkit.replay import Replay
from rlkit.runs import files
from rlkit.runs.directory import RunPath
from rlkit.runs.replay_segments import (
    NO_STEP,
    SEGMENT_PATTERN,
    Segment,
    make_missing_frames_error,
    parse_segment_name,
    read_frame_counters,
    read_segment,
    write_segment,
)

_MIN_SEGMENT_BYTES = 2**25
# Frames are copied to and from the device in chunks of one shape, so each copy compiles once.
_FRAMES_PER_CHUNK = 512


def remove_frames(items: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """Return `items` with each replay buffer replaced by its metadata, for a checkpoint."""
    return {name: item.ledger if isinstance(item, Replay) else item for name, item in items.items()}


class ReplayLogs:
    """Logs the frames of every replay buffer among a run's items, on one background thread.

    Args:
        run_directory: The locked run directory.
        checkpoint_step: The step that training resumes from, or None in a new run.
    """

    def __init__(self, run_directory: RunPath, checkpoint_step: int | None) -> None:
        self._directory = run_directory / "replay"
        self._checkpoint_step = NO_STEP if checkpoint_step is None else checkpoint_step
        self._logs: dict[str, _BufferLog] = {}
        self._recorded_names: set[str] = set()
        self._executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="rlkit-frames")
        self._pending_write: Future[None] | None = None

    def append_frames(self, step: int, items: Mapping[str, PyTree]) -> None:
        """Start writing a segment for each buffer that has enough new frames."""
        self._start_writes(step, items, _MIN_SEGMENT_BYTES)

    def flush(self, step: int, items: Mapping[str, PyTree]) -> None:
        """Write all new frames, and block until they are synced to disk."""
        self._start_writes(step, items, min_bytes=1)
        self._wait_for_write()

    def restore_frames(self, name: str, buffer: Replay) -> Replay:
        """Read the frames that `buffer.ledger` refers to into `buffer.frames`, which is donated."""
        return self._get_log(name).restore_frames(buffer)

    def prune(self, oldest_step: int) -> None:
        """Delete the segments that no checkpoint from `oldest_step` on needs."""
        for name in self._recorded_names:
            # A corrupt segment that only an old checkpoint needs must not stop training.
            with contextlib.suppress(RunFolderError):
                self._get_log(name).prune(oldest_step)

    def close(self) -> None:
        self._executor.shutdown()

    def _get_log(self, name: str) -> "_BufferLog":
        if name not in self._logs:
            self._logs[name] = _BufferLog(self._directory, name, self._checkpoint_step)
        return self._logs[name]

    def _start_writes(self, step: int, items: Mapping[str, PyTree], min_bytes: int) -> None:
        for name, item in items.items():
            if not isinstance(item, Replay):
                continue
            log = self._get_log(name)
            self._recorded_names.add(name)
            write = log.prepare_segment(step, item, min_bytes)
            if write is not None:
                self._wait_for_write()
                self._pending_write = self._executor.submit(write)

    def _wait_for_write(self) -> None:
        """A failed write raises on every call, so no checkpoint follows a missing segment."""
        if self._pending_write is not None:
            self._pending_write.result()


class _BufferLog:
    """The segments of one replay buffer, which has a ring of frames for each environment."""

    def __init__(self, parent_directory: RunPath, name: str, checkpoint_step: int) -> None:
        if name in ("", "..") or Path(name).name != name:
            raise ConfigError(f"the name of a replay buffer must be a file name, got {name!r}")
        self._name = name
        self._parent_directory = parent_directory
        self._directory = parent_directory / name
        self._checkpoint_step = checkpoint_step
        self._ring_size = 0
        self._last_serial = 0
        self._uncommitted_names: set[str] = set()
        # The buffer's `frames_written` at the end of the last segment, and at the last record.
        self._logged_counts: np.ndarray | None = None
        self._recorded_counts: np.ndarray | None = None

    def prepare_segment(
        self, step: int, buffer: Replay, min_bytes: int
    ) -> Callable[[], None] | None:
        """Copy the new frames to the host, and return a function that writes them.

        Returns None, and copies nothing, if the new frames take fewer than `min_bytes`.
        """
        _, self._ring_size, frame_size = buffer.frames.shape
        written_after = np.array(buffer.ledger.frames_written)
        if self._recorded_counts is None:
            self._prepare_directory()
        else:
            self._check_counts_increase(self._recorded_counts, written_after)
        self._recorded_counts = written_after

        written_before = self._logged_counts
        if written_before is None:
            written_before = np.zeros_like(written_after)
        new_counts = written_after - written_before
        frame_bytes = frame_size * buffer.frames.dtype.itemsize
        if int(new_counts.sum()) * frame_bytes < min_bytes:
            return None

        next_frame = np.array(buffer.ledger.next_frame)
        env_indices, ring_indices = _compute_frame_indices(new_counts, next_frame, self._ring_size)
        frame_count = len(env_indices)
        frame_chunks = [
            np.asarray(buffer.frames[env_indices[chunk], ring_indices[chunk]])
            for chunk in _split_into_chunks(frame_count)
        ]
        self._logged_counts = written_after
        self._last_serial += 1
        path = self._directory / f"{step}-{self._last_serial}.gz"

        def write() -> None:
            frames = np.concatenate(frame_chunks)[:frame_count]
            write_segment(path, Segment(written_before, written_after, next_frame, frames))

        return write

    def restore_frames(self, buffer: Replay) -> Replay:
        """Apply the checkpoint's segments to `buffer.frames`, and check that none is missing."""
        frames = buffer.frames
        num_envs, self._ring_size, _ = frames.shape
        expected_counts = np.array(buffer.ledger.frames_written)
        self._logged_counts = expected_counts
        self._uncommitted_names = self._find_uncommitted_names(expected_counts)

        last_counts = None
        last_intact_step = NO_STEP
        restored_counts = np.zeros(num_envs, np.int64)
        for path in self._find_required_segments(self._checkpoint_step):
            segment = read_segment(path)
            if last_counts is not None and (segment.written_before != last_counts).any():
                problem = f"replay frames are missing before {path}"
                raise make_missing_frames_error(problem, path.parent, last_intact_step)
            frames = _apply_segment(frames, segment)
            last_counts = segment.written_after
            last_intact_step = parse_segment_name(path).step
            restored_counts = restored_counts + (segment.written_after - segment.written_before)

        problem = f"replay frames are missing from {self._directory}"
        lacks_newest_frames = last_counts is not None and (last_counts != expected_counts).any()
        if lacks_newest_frames:
            raise make_missing_frames_error(problem, Path(self._directory), last_intact_step)
        lacks_oldest_frames = (restored_counts < np.minimum(expected_counts, self._ring_size)).any()
        if lacks_oldest_frames:
            raise make_missing_frames_error(problem, Path(self._directory), NO_STEP)
        return buffer._replace(frames=frames)

    def prune(self, oldest_step: int) -> None:
        paths = self._list_segments(oldest_step)
        required_count = len(self._find_required_segments(oldest_step))
        self._delete_segments(paths[: len(paths) - required_count])

    def _list_segments(self, max_step: float = math.inf) -> list[Path]:
        """Return the paths of the segments up to `max_step`, oldest first."""
        matches = files.find_entries(self._directory, SEGMENT_PATTERN)
        names = {match[0] for match in matches} - self._uncommitted_names
        directory = Path(self._directory)
        paths = sorted((directory / name for name in names), key=parse_segment_name)
        return [path for path in paths if parse_segment_name(path).step <= max_step]

    def _delete_segments(self, paths: list[Path]) -> None:
        for path in paths:
            Path(self._directory / path.name).unlink(missing_ok=True)

    def _find_required_segments(self, step: int) -> list[Path]:
        """Return the fewest segments up to `step` that fill each ring or start from empty rings."""
        paths = self._list_segments(step)
        frame_counts = np.int64(0)
        for segment_count, path in enumerate(reversed(paths), start=1):
            written_before, written_after = read_frame_counters(path)
            frame_counts = frame_counts + (written_after - written_before).astype(np.int64)
            if np.min(frame_counts) >= self._ring_size or not written_before.any():
                return paths[-segment_count:]
        return paths

    def _find_uncommitted_names(self, frames_written: np.ndarray) -> set[str]:
        """Return the segments that have the checkpoint's step, but were written after it."""
        paths = [
            path
            for path in self._list_segments(self._checkpoint_step)
            if parse_segment_name(path).step == self._checkpoint_step
        ]
        for index, path in enumerate(paths):
            written_before, _ = read_frame_counters(path)
            if np.array_equal(written_before, frames_written):
                return {later_path.name for later_path in paths[index:]}
        return set()

    def _check_counts_increase(self, previous: np.ndarray, current: np.ndarray) -> None:
        increments = (current - previous).astype(np.int32)  # The counters wrap around at 2**32.
        if (increments < 0).any():
            raise ConfigError(
                f"the replay buffer {self._name!r} is older than the one that was "
                "last recorded; record a new or emptied buffer under another name"
            )

    def _prepare_directory(self) -> None:
        """Create the directory, and delete what an earlier process wrote after its checkpoint."""
        files.make_directory(self._parent_directory)
        files.make_directory(self._directory)
        committed_paths = self._list_segments(self._checkpoint_step)
        serials = [parse_segment_name(path).serial for path in committed_paths]
        self._last_serial = max(serials, default=0)

        self._uncommitted_names = set()
        committed_names = {path.name for path in committed_paths}
        stale_paths = [path for path in self._list_segments() if path.name not in committed_names]
        self._delete_segments(stale_paths)
        for match in files.find_entries(self._directory, rf"\.{SEGMENT_PATTERN}\.tmp"):
            Path(self._directory / match[0]).unlink()
        files.sync_directory(self._directory)


def _compute_frame_indices(
    counts: Int[np.ndarray, " E"], next_frame: Int[np.ndarray, " E"], ring_size: int
) -> tuple[Int[np.ndarray, " N"], Int[np.ndarray, " N"]]:
    """Return the environment and ring indices of the newest ``counts[e]`` frames of each ring."""
    counts = np.minimum(counts, ring_size).astype(np.int64)
    env_indices = np.repeat(np.arange(len(counts)), counts)
    offsets = np.arange(len(env_indices)) - counts.cumsum()[env_indices]  # From -count to -1.
    ring_indices = (next_frame[env_indices] + offsets) % ring_size
    return env_indices, ring_indices


def _split_into_chunks(count: int) -> Int[np.ndarray, "chunks chunk_size"]:
    """Return ``range(count)`` in rows of equal length, padded by repeating the last index."""
    padded_count = count + -count % _FRAMES_PER_CHUNK
    return np.arange(padded_count).clip(max=count - 1).reshape(-1, _FRAMES_PER_CHUNK)


def _apply_segment(frames: Any, segment: Segment) -> Any:
    """Copy `segment` into the rings: in place for a NumPy array, or else by donating `frames`."""
    counts = segment.written_after - segment.written_before
    env_indices, ring_indices = _compute_frame_indices(counts, segment.next_frame, frames.shape[1])
    for chunk in _split_into_chunks(len(segment.frames)):
        indices = (env_indices[chunk], ring_indices[chunk])
        if isinstance(frames, np.ndarray):
            frames[indices] = segment.frames[chunk]
        else:
            frames = _scatter_on_device(frames, indices, segment.frames[chunk])
    return frames


@functools.partial(jax.jit, donate_argnums=0)
def _scatter_on_device(frames: Array, indices: tuple[Array, Array], values: Array) -> Array:
    return frames.at[indices].set(values)
