"""A stoppable thread that runs jobs in order, and returns their results or exceptions."""

import atexit
import queue
import threading
import warnings
from collections.abc import Callable

# How long `stop` waits for a step in progress, so that a blocked environment cannot hang the exit.
_JOIN_TIMEOUT_SECONDS = 5.0
# Polling lets the main thread handle a SIGINT that the system delivered to another thread.
_POLL_INTERVAL_SECONDS = 0.1
_THREAD_NAME = "rlkit-collector"

type StopCheck = Callable[[], None]
"""A function that is called periodically, and raises to cancel the work in progress."""


class _StoppedError(Exception):
    """Cancels the current job after `WorkerThread.stop`."""


def is_worker_thread() -> bool:
    """Return whether the caller is running in a `WorkerThread`."""
    return threading.current_thread().name == _THREAD_NAME


class WorkerThread[T]:
    """A daemon thread with a job queue. It exits after the first job that raises.

    `ThreadPoolExecutor` is unsuitable, because Python joins its threads at exit without a timeout.

    Args:
        cleanup: Called in the thread when it exits, for any reason.
    """

    def __init__(self, cleanup: Callable[[], None]) -> None:
        self._jobs: queue.SimpleQueue[Callable[[StopCheck], T] | None] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[T | BaseException] = queue.SimpleQueue()
        self._is_stopping = False
        self._cleanup = cleanup
        self._thread = threading.Thread(target=self._run_jobs, name=_THREAD_NAME, daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # A daemon thread that is killed inside XLA aborts the process.

    def submit(self, job: Callable[[StopCheck], T]) -> None:
        """Queue `job`. Its argument raises once `stop` has been called."""
        self._jobs.put(job)

    def get_result(self, check_stop: StopCheck = lambda: None) -> T:
        """Wait for the oldest job, and return its result or raise its exception."""
        while True:
            check_stop()
            try:
                result = self._results.get(timeout=_POLL_INTERVAL_SECONDS)
            except queue.Empty:
                continue
            if isinstance(result, BaseException):
                raise result
            return result

    def stop(self, *, warn_on_error: bool = True) -> None:
        """Cancel the jobs and join the thread. `warn_on_error` reports unretrieved exceptions."""
        atexit.unregister(self.stop)
        self._is_stopping = True
        self._jobs.put(None)
        self._thread.join(_JOIN_TIMEOUT_SECONDS)
        while warn_on_error and not self._results.empty():
            result = self._results.get()
            if isinstance(result, BaseException):
                warnings.warn(f"a prefetched rollout failed: {result!r}", stacklevel=2)

    def _check_stop(self) -> None:
        if self._is_stopping:
            raise _StoppedError

    def _run_jobs(self) -> None:
        try:
            while (job := self._jobs.get()) and not self._is_stopping:
                self._results.put(job(self._check_stop))
        except _StoppedError:
            pass
        except BaseException as error:
            self._results.put(error)
        finally:
            self._cleanup()
