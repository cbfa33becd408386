"""Validation of an output path, before the work that produces the file."""

import os
import tempfile
from collections.abc import Collection
from pathlib import Path

from rlkit.errors import ConfigError


def check_output_path(path: str | os.PathLike[str], suffixes: Collection[str]) -> Path:
    """Return `path` if it is writable and has one of `suffixes`. No file is left behind."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in suffixes:
        raise ConfigError(f"cannot write {path}: its name must end in {' or '.join(suffixes)}")
    try:
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
        if path.exists():
            path.open("ab").close()
    except OSError as error:
        reason = "its directory does not exist" if not path.parent.exists() else error.strerror
        raise ConfigError(f"cannot write {path}: {str(reason).lower()}") from error
    return path
