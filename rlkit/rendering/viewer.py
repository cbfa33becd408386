"""A live window. It runs in a child process, so it stays responsive while the caller is busy."""

import contextlib
import math
import os
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import IO, Self, cast

from rlkit.errors import ConfigError
from rlkit.rendering.images import Frame, check_frame

# The limits for a viewer without `fps`: its frame rate, and its fraction of the caller's time.
_MAX_FPS = 30
_MAX_TIME_FRACTION = 0.02
_TERMINATE_TIMEOUT_SECONDS = 2
# These suppress pygame's banner, and Wayland's error message outside a desktop session.
_DEFAULT_ENVIRON = {"PYGAME_HIDE_SUPPORT_PROMPT": "1", "XDG_RUNTIME_DIR": os.devnull}


class Viewer:
    """A window that is open inside a ``with`` block. Call `write` from one thread at a time.

    After the user closes the window, `write` does nothing.

    Args:
        title: The window's title.
        fps: If set, `write` blocks to limit the caller to this frame rate. Otherwise `write`
            returns immediately, and drops frames to keep the viewer at about 2% of the caller's
            time and at most 30 frames per second.

    Raises:
        ConfigError: If `fps` is not positive or, on entering the block, there is no display.
    """

    def __init__(self, title: str, fps: float | None = None) -> None:
        if fps is not None and not 0 < fps < math.inf:
            raise ConfigError(f"fps must be positive and finite, got {fps}")
        self.title = title
        self.fps = fps
        self._last_frame_time = -math.inf
        self._window = _Window()

    @property
    def ready(self) -> bool:
        """Whether `write` would accept a frame now. If not, the caller can skip rendering it."""
        window = self._window
        if self.fps or not window.is_open:
            return window.is_open
        # Use the lower cost, so that one slow frame, such as the first, does not freeze the window.
        frame_cost = min(window.previous_cost, window.latest_cost)
        interval = max(1 / _MAX_FPS, frame_cost / _MAX_TIME_FRACTION)
        return time.monotonic() >= self._last_frame_time + interval

    def write(self, frame: Frame, *, cost: float = 0) -> None:
        """Show a frame, unless the viewer is not `ready`.

        Args:
            frame: A uint8 RGB image, `[height, width, 3]`.
            cost: The seconds spent rendering `frame`. Without `fps`, it delays the next frame.
        """
        check_frame(frame)
        if not self.ready:
            return
        window = self._window
        with window.condition:
            now = time.monotonic()
            # Relative to the last frame's scheduled time, so that late wake-ups do not accumulate.
            frame_time = max(now, self._last_frame_time + 1 / self.fps) if self.fps else now
            window.condition.wait_for(lambda: not window.is_open, frame_time - now)
            copy_start = time.thread_time()
            window.pending_frame = frame.copy()
            window.previous_cost = window.latest_cost
            window.latest_cost = cost + time.thread_time() - copy_start
            self._last_frame_time = frame_time
            window.condition.notify_all()

    def __enter__(self) -> Self:
        self._window.open(self.title)
        self._finalizer = weakref.finalize(self, self._window.close)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._finalizer()


class _Window:
    """The child process, and the thread that sends it frames. Neither refers to the `Viewer`."""

    def __init__(self) -> None:
        self.condition = threading.Condition()
        self.is_open = False
        self.pending_frame: Frame | None = None
        # The costs of the last two frames, in seconds.
        self.previous_cost = 0.0
        self.latest_cost = 0.0

    def open(self, title: str) -> None:
        # Run it by path: `-m` would import JAX, and multiprocessing would rerun the user's script.
        self.process = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("viewer_process.py"), title],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_DEFAULT_ENVIRON | os.environ,
            start_new_session=True,  # The terminal's Ctrl-C does not reach another session.
        )
        self._frame_pipe = cast(IO[bytes], self.process.stdin)
        self._reply_pipe = cast(IO[bytes], self.process.stdout)
        self._sender = threading.Thread(target=self._send_frames, name="rlkit-viewer", daemon=True)
        try:
            reply = self._reply_pipe.readline().decode().strip()
            if reply != "open":
                raise ConfigError(f"cannot open a window: {reply or 'the viewer process failed'}")
            self.is_open = True
            self._sender.start()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._mark_closed()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_TERMINATE_TIMEOUT_SECONDS)
        self.process.kill()
        self.process.wait()
        # The garbage collector may call this method in the sender thread.
        if self._sender.is_alive() and self._sender is not threading.current_thread():
            self._sender.join()
        self._reply_pipe.close()
        with contextlib.suppress(OSError):  # Flushing a partly sent frame fails.
            self._frame_pipe.close()

    def _send_frames(self) -> None:
        """Run in the sender thread, so that a blocked window does not block the caller."""
        with contextlib.suppress(OSError, ValueError):  # A closed pipe raises `ValueError`.
            while (frame := self._wait_for_frame()) is not None:
                self._frame_pipe.write(b"%d %d\n" % frame.shape[:2])
                self._frame_pipe.write(frame.data)
                self._frame_pipe.flush()
                cpu_seconds = self._reply_pipe.readline()
                if not cpu_seconds:
                    break
                with self.condition:  # The child process used one of the cores for that long.
                    self.latest_cost += float(cpu_seconds) / (os.cpu_count() or 1)
        self._mark_closed()

    def _wait_for_frame(self) -> Frame | None:
        """Return the next frame, or None once the window is closed."""
        with self.condition:
            self.condition.wait_for(lambda: self.pending_frame is not None or not self.is_open)
            frame = self.pending_frame
            self.pending_frame = None
            return frame if self.is_open else None

    def _mark_closed(self) -> None:
        with self.condition:
            self.is_open = False
            self.condition.notify_all()
