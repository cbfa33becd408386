"""The lock that allows only one process at a time to train in a run directory."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from rlkit.errors import RunFolderError

LOCK_FILENAME = ".lock"


@contextlib.contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it. The operating system releases the lock of a killed process.

    Raises:
        RunFolderError: Another process holds the lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    try:
        acquired_lock = filelock.FileLock(directory / LOCK_FILENAME, blocking=False).acquire()
    except filelock.Timeout:
        raise RunFolderError(f"another process is training in {directory}") from None
    with acquired_lock:
        yield
