"""The step from which the enclosing `Run` resumes. A collector derives its seeds from it."""

import contextlib
import contextvars
from collections.abc import Iterator

_start_step = contextvars.ContextVar("start_step", default=0)


def get_start_step() -> int:
    """Return the step of the innermost `use_start_step` block, or 0 outside any."""
    return _start_step.get()


@contextlib.contextmanager
def use_start_step(step: int) -> Iterator[None]:
    """Make `step` the default `start_step` of the collectors that start within the block."""
    previous_step = _start_step.get()
    _start_step.set(step)
    try:
        yield
    finally:
        _start_step.set(previous_step)  # Unlike a token, this works from any thread.
