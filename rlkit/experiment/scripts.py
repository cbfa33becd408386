"""Process set-up and error reporting for command-line scripts."""

import contextlib
import os
import sys
from collections.abc import Iterator

from rlkit.errors import ConfigError, RlkitError
from rlkit.runs.compilation_cache import enable_compilation_cache
from rlkit.runs.memory_limits import limit_malloc_arenas
from rlkit.runs.progress import reserve_standard_streams


@contextlib.contextmanager
def script() -> Iterator[None]:
    """Set up the process for a script, and report expected errors without a traceback.

    It enables JAX's persistent compilation cache, and turns off the preallocation of GPU memory
    unless `XLA_PYTHON_CLIENT_PREALLOCATE` is set. `launch` enters it for a training script.

    Raises:
        SystemExit: With status 2 for a `ConfigError`, 1 for any other `RlkitError` or an
            `OSError`, and 130 for a `KeyboardInterrupt`. An error's message goes to stderr.

    Examples:
        >>> import rlkit
        >>> with rlkit.experiment.script():
        ...     rlkit.load_policy("runs/missing")
        Traceback (most recent call last):
        SystemExit: 1
    """
    limit_malloc_arenas()
    reserve_standard_streams()
    # Several scripts can then share a GPU. JAX reads this when it first uses a device.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        enable_compilation_cache()
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except (RlkitError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
