"""Durable writes that follow no symbolic link, and whose errors name the file."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from rlkit.errors import RunFolderError

STEP_PATTERN = "(0|[1-9][0-9]*)"
"""An integer as rlkit writes it in a file name."""

_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)


@contextlib.contextmanager
def report_write_errors(path: os.PathLike[str]) -> Iterator[None]:
    """Raise an `OSError` as a `RunFolderError` that names `path`. A full disk names no file."""
    try:
        yield
    except OSError as error:
        raise RunFolderError(f"cannot write {Path(path)}: {error.strerror or error}") from error


@contextlib.contextmanager
def open_atomically(path: os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a new file that replaces `path`, once it is complete and synced to disk."""

    def get_temporary_path() -> Path:  # `path` may be a `TrackedPath`.
        return Path(path).with_name(f".{Path(path).name}.tmp")

    with report_write_errors(path):
        get_temporary_path().unlink(missing_ok=True)
        try:
            with get_temporary_path().open("x+b") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            get_temporary_path().replace(path)
        finally:
            get_temporary_path().unlink(missing_ok=True)
        sync_directory(Path(path).parent)


def write_atomically(path: os.PathLike[str], data: bytes) -> None:
    """Replace `path` with `data`. A kill or power loss leaves the old or the new contents."""
    with open_atomically(path) as file:
        file.write(data)


@contextlib.contextmanager
def open_for_append(path: os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open `path` to append bytes. Raise `RunFolderError` if it is a symbolic link."""

    def open_without_following(name: str, flags: int) -> int:
        return os.open(name, flags | _NO_FOLLOW, 0o666)

    with report_write_errors(path), open(path, "ab", opener=open_without_following) as file:
        yield file


def make_directory(path: os.PathLike[str]) -> None:
    """Create `path`, whose parent must exist, unless it is a directory already."""
    with report_write_errors(path):
        if Path(path).is_symlink():
            raise OSError("it is a symbolic link")
        if not Path(path).is_dir():
            Path(path).mkdir()
            sync_directory(Path(path).parent)


def sync_directory(path: os.PathLike[str]) -> None:
    """Sync the entries of the directory `path` to disk, if the file system supports it."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def find_entries(
    directory: os.PathLike[str], pattern: str, *, is_directory: bool = False
) -> list[re.Match[str]]:
    """Return the full matches of `pattern` among the file or subdirectory names in `directory`."""
    try:
        with os.scandir(directory) as entries:
            names = [
                entry.name
                for entry in entries
                if (entry.is_dir() if is_directory else entry.is_file())
            ]
    except (FileNotFoundError, NotADirectoryError):
        return []
    matches = [re.fullmatch(pattern, name) for name in names]
    return [match for match in matches if match is not None]
