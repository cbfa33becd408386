"""Limits on the number of emulator threads."""

import os
from numbers import Integral

from rlkit.errors import ConfigError

MAX_THREADS = max(1024, os.cpu_count() or 1)


def check_thread_count(num_threads: int) -> None:
    if not isinstance(num_threads, Integral) or not 0 <= num_threads <= MAX_THREADS:
        raise ConfigError(
            f"num_threads must be an integer from 0 (one per core) to {MAX_THREADS}, "
            f"got {num_threads!r}"
        )


def limit_thread_count(num_threads: int, num_envs: int) -> int:
    """Cap `num_threads` at one per environment and one per core. Any more would be idle."""
    return int(min(num_threads, num_envs, os.cpu_count() or 1))
