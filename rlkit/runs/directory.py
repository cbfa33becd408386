"""The directory that a run writes to: its path, its lock, and its identity if it is renamed."""

import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from rlkit.errors import ConfigError, RunFolderError
from rlkit.runs.locking import LOCK_FILENAME, lock_directory

# `Path` has already reduced the two slashes of a URL to one.
_URL_PREFIX = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")
# Entries that are opened in place. All others are replaced by a rename, which follows no link.
_WRITTEN_ENTRIES = (
    LOCK_FILENAME,
    "metrics.jsonl",
    "metrics.discarded.jsonl",
    "checkpoints",
    "checkpoints/[0-9]*",
    "policies",
    "replay",
    "replay/*",
    "niches",
    "tree.png",
)


@dataclasses.dataclass(frozen=True)
class TrackedPath:
    """A path under a run directory, whose location is looked up again at each use."""

    get_root: Callable[[], Path]
    relative_path: Path = dataclasses.field(default_factory=Path)

    def __truediv__(self, name: str) -> "TrackedPath":
        return TrackedPath(self.get_root, self.relative_path / name)

    def __fspath__(self) -> str:
        return os.fspath(self.get_root() / self.relative_path)

    def __str__(self) -> str:
        return os.fspath(self)


type RunPath = Path | TrackedPath


def resolve_run_directory(path: str | os.PathLike[str]) -> Path:
    """Return `path` as an absolute local path, or raise `ConfigError` if it cannot be one."""
    text = os.fspath(path)
    if _URL_PREFIX.match(text):
        raise ConfigError(
            f"the run directory {text!r} is a URL; pass a local path, such as that of a mounted "
            "bucket, or copy the run to one"
        )
    if "\0" in text:
        raise ConfigError(f"the run directory {text!r} contains a null character")
    try:
        return Path(text).expanduser().absolute()
    except RuntimeError as error:
        raise ConfigError(f"cannot expand the ~ of the run directory {text!r}: {error}") from error


class RunDirectory:
    """A run directory that may be renamed during training.

    While locked, it is identified by its open lock file, since another run may reuse its path.

    Attributes:
        last_path: Where the directory was at the last `get_path`.
        root: The directory as a `TrackedPath`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.last_path = resolve_run_directory(path)
        self.root = TrackedPath(self.get_path)
        self._lock_descriptor: int | None = None

    def get_path(self) -> Path:
        """Return the current path. Raise `RunFolderError` if the locked directory is gone."""
        descriptor = self._lock_descriptor
        if descriptor is None or _is_same_file(descriptor, self.last_path / LOCK_FILENAME):
            return self.last_path
        lock_path = _find_open_file(descriptor)
        if lock_path is None or lock_path.name != LOCK_FILENAME:
            raise RunFolderError(
                f"{self.last_path}, or its {LOCK_FILENAME}, was deleted or moved to another "
                "file system during training; nothing more is written there"
            )
        self.last_path = lock_path.parent
        return self.last_path

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Create the directory, keep other processes from training in it, and track renames."""
        with lock_directory(self.last_path):
            descriptor = os.open(self.last_path / LOCK_FILENAME, os.O_RDONLY)
            self._lock_descriptor = descriptor
            try:
                yield
            finally:
                self._lock_descriptor = None
                os.close(descriptor)

    def check_entries(self) -> None:
        """Raise `RunFolderError` if a write could leave the directory, or block on a device."""
        for pattern in _WRITTEN_ENTRIES:
            parent_name, _, name_pattern = pattern.rpartition("/")
            parent = self.get_path() / parent_name
            if not parent.is_dir():
                continue
            for path in parent.iterdir():
                if path.match(name_pattern):
                    _check_entry(path)

    def clear_if_unused(self, get_log_paths: Callable[[], list[Path]]) -> None:
        """Delete the files of a run that never trained, unless the directory has other files."""
        with contextlib.suppress(OSError, RunFolderError):  # The caller is handling another error.
            directory = self.get_path()
            (directory / "checkpoints").rmdir()
            paths = [*get_log_paths(), directory / "config.json"]
            if set(directory.iterdir()) <= {*paths, directory / LOCK_FILENAME}:
                for path in paths:
                    path.unlink()


def _check_entry(path: Path) -> None:
    if path.is_symlink() or path.is_junction():
        raise RunFolderError(
            f"{path} is a symbolic link, and a run writes only inside its directory; "
            "replace the link with a copy of its target"
        )
    if path.is_fifo() or path.is_socket() or path.is_char_device() or path.is_block_device():
        raise RunFolderError(f"{path} is neither a regular file nor a directory; delete it")


def _is_same_file(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except (FileNotFoundError, NotADirectoryError):
        return False


def _find_open_file(descriptor: int) -> Path | None:
    """Return the current path of an open file, or None if it has none that can be found."""
    try:
        if sys.platform == "darwin":
            import fcntl

            path_bytes = fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024))
            path = Path(os.fsdecode(path_bytes.partition(b"\0")[0]))
        else:
            path = Path(f"/proc/self/fd/{descriptor}").readlink()
    except OSError:
        return None
    return path if _is_same_file(descriptor, path) else None
