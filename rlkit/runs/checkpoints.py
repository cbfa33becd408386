"""A run's checkpoints: one directory per step, committed by renaming."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxtyping import PyTree

from rlkit.runs import files, serialisation
from rlkit.runs.archives import Archive, open_archive, report_read_errors, write_archive
from rlkit.runs.directory import RunPath
from rlkit.runs.zarr_archives import ZarrArchive

_ARCHIVE_NAME = "checkpoint.npz"
_UNFINISHED_PATTERN = files.STEP_PATTERN + r"\.(partial|expired|orbax-checkpoint-tmp.*)"


class Checkpoints:
    """The ``checkpoints`` directory. Each checkpoint has a JSON index and named pytrees."""

    def __init__(self, run_directory: RunPath) -> None:
        self._directory = run_directory / "checkpoints"

    def steps(self) -> list[int]:
        """Return the steps of the committed checkpoints, oldest first."""
        matches = files.find_entries(self._directory, files.STEP_PATTERN, is_directory=True)
        return sorted(int(match[0]) for match in matches)

    def save(self, step: int, info: Mapping[str, Any], items: Mapping[str, PyTree]) -> None:
        """Write a checkpoint and sync it to disk. Raise `DivergedError` for non-finite `items`."""
        serialisation.check_finite(items, step)
        target = self._directory / str(step)
        with self._write_partial(step, info, items) as partial, files.report_write_errors(target):
            if step in self.steps():
                files.make_directory(target)  # Rejects a symbolic link.
                Path(partial / _ARCHIVE_NAME).replace(target / _ARCHIVE_NAME)
                files.sync_directory(target)
            else:
                Path(partial).rename(target)
                files.sync_directory(self._directory)

    def check_saving(self, step: int, info: Mapping[str, Any], items: Mapping[str, PyTree]) -> None:
        """Write a checkpoint, read it back and delete it, to detect a failure before training."""
        with self._write_partial(step, info, items):
            pass

    @contextlib.contextmanager
    def open(self, step: int) -> Iterator[Archive]:
        """Open the checkpoint at `step` in either format, and raise errors as `RunFolderError`."""
        directory = Path(self._directory / str(step))
        with report_read_errors(directory, "move it away to use the checkpoint before it"):
            if (directory / "index").exists() and not (directory / _ARCHIVE_NAME).exists():
                yield ZarrArchive(directory)
            else:
                with open_archive(directory / _ARCHIVE_NAME) as archive:
                    yield archive

    def read_index(self, step: int) -> dict[str, Any]:
        """Return the saved `info`, with the description of each item under ``"items"``."""
        with self.open(step) as archive:
            return archive.index

    def load(self, step: int, name: str) -> PyTree:
        """Return the item `name` as nested dicts and lists."""
        with self.open(step) as archive:
            return archive.load(name)

    def prune(self, keep_count: int) -> None:
        """Delete all but the newest `keep_count` checkpoints."""
        for step in self.steps()[:-keep_count]:
            # Rename first, so that a kill cannot leave a partly deleted checkpoint under this step.
            Path(self._directory / str(step)).rename(self._directory / f"{step}.expired")
        self.remove_unfinished()

    def remove_unfinished(self) -> None:
        """Delete the directories of checkpoints that were partly written or partly deleted."""
        for match in files.find_entries(self._directory, _UNFINISHED_PATTERN, is_directory=True):
            shutil.rmtree(Path(self._directory / match[0]), ignore_errors=True)

    @contextlib.contextmanager
    def _write_partial(
        self, step: int, info: Mapping[str, Any], items: Mapping[str, PyTree]
    ) -> Iterator[RunPath]:
        partial = self._directory / f"{step}.partial"
        files.make_directory(self._directory)
        try:
            files.make_directory(partial)
            write_archive(partial / _ARCHIVE_NAME, info, items)
            yield partial
        finally:
            self.remove_unfinished()
