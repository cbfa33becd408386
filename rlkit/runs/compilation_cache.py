"""Enables JAX's persistent compilation cache for scripts, and limits its size."""

import contextlib
import os
from pathlib import Path

import jax
import platformdirs

_DEFAULT_MAX_BYTES = 2**30
_MAX_FILE_COUNT = 20_000
_UNLIMITED = -1


def enable_compilation_cache() -> None:
    """Use the user's cache directory, unless JAX's config sets another or disables the cache."""
    settings = jax.config.values
    max_bytes = settings["jax_compilation_cache_max_size"]
    is_disabled = not settings["jax_enable_compilation_cache"] or max_bytes == 0
    if is_disabled or settings["jax_compilation_cache_dir"] is not None:
        return
    directory = platformdirs.user_cache_path("rlkit") / "compiled"
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):  # JAX would warn at every compilation.
        return
    if max_bytes != _UNLIMITED:
        prune_cache(directory, max_bytes)
    elif "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
        prune_cache(directory, _DEFAULT_MAX_BYTES)
    jax.config.update("jax_compilation_cache_dir", str(directory))
    # With a size limit, JAX would read every entry at each write.
    jax.config.update("jax_compilation_cache_max_size", _UNLIMITED)
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.02)


def prune_cache(directory: Path, max_bytes: int) -> None:
    """Delete the least recently used files beyond the limits, and any that a kill left empty."""
    statuses = {}
    with os.scandir(directory) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # Another script may be pruning too.
                if entry.is_file(follow_symlinks=False):
                    statuses[entry.name] = entry.stat()

    def get_last_use(name: str) -> float:
        return max(statuses[name].st_atime, statuses[name].st_mtime)

    newest_first = sorted(statuses, key=get_last_use, reverse=True)
    total_bytes = 0
    for file_count, name in enumerate(newest_first, start=1):
        size_bytes = statuses[name].st_size
        total_bytes += size_bytes
        if size_bytes == 0 or total_bytes > max_bytes or file_count > _MAX_FILE_COUNT:
            with contextlib.suppress(OSError):
                (directory / name).unlink()
