"""A fault-tolerant `map` over any `concurrent.futures` executor."""

import concurrent.futures
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from typing import Any, Self

import jax

from rlkit.errors import ConfigError, RlkitError
from rlkit.runs.progress import print_message

_POLL_SECONDS = 0.2


class WorkerError(RlkitError):
    """Workers died repeatedly, and `Workers.map` exhausted its retries."""


class StopRequestedError(RlkitError):
    """`Workers.map` abandoned its tasks, because `should_stop` returned true."""


class Workers:
    """A worker pool that reruns the unfinished tasks when a worker dies. Use it in a ``with``.

    Args:
        make_executor: Called on entry, and again to replace a broken executor. If None, tasks run
            in this process.
        retries: The maximum number of consecutive replacement executors that finish no task.
        should_stop: Polled during `map`, which raises `StopRequestedError` once it returns true.

    Examples:
        >>> from concurrent.futures import ThreadPoolExecutor
        >>> from rlkit.experiment.populations import Workers
        >>> with Workers(ThreadPoolExecutor) as workers:
        ...     workers.map(abs, [-1, -2])
        [1, 2]
    """

    def __init__(
        self,
        make_executor: Callable[[], Executor] | None,
        *,
        retries: int = 3,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        self._make_executor = make_executor
        self._retries = retries
        self._should_stop = should_stop
        self._executor: Executor | None = None

    def map[T](self, function: Callable[[Any], T], tasks: Iterable[Any]) -> list[T]:
        """Apply a function to every task. An exception that it raises propagates, with no retry.

        Args:
            function: Called with one task. It must be picklable to run in another process.
            tasks: The arguments.

        Returns:
            The results, in the order of `tasks`.

        Raises:
            WorkerError: If workers keep dying after `retries` replacements.
            StopRequestedError: If `should_stop` returns true.
        """
        if self._make_executor is None:
            return [self._run_in_process(function, task) for task in tasks]
        pending = dict(enumerate(tasks))
        results: dict[int, T] = {}
        failure_count = 0
        while error := self._run_tasks(function, pending, results):
            self._raise_if_stop_requested()  # A job scheduler's signal also kills the workers.
            unfinished = {index: task for index, task in pending.items() if index not in results}
            made_progress = len(unfinished) < len(pending)
            failure_count = 1 if made_progress else failure_count + 1
            if failure_count > self._retries:
                raise WorkerError(
                    f"workers died {failure_count} times in a row, possibly out of memory: {error}"
                ) from error
            print_message(f"A worker died. Retrying {len(unfinished):,} unfinished tasks")
            pending = unfinished
            self._shut_down_executor()
            self._executor = self._make_executor()
        return [results[index] for index in range(len(results))]

    def __enter__(self) -> Self:
        self._executor = self._make_executor() if self._make_executor else None
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._shut_down_executor()

    def _run_tasks[T](
        self, function: Callable[[Any], T], tasks: dict[int, Any], results: dict[int, T]
    ) -> BrokenExecutor | None:
        """Add each finished task's result to `results`. Return the executor's error, if any."""
        if self._executor is None:
            raise RuntimeError("Workers.map must be called inside a `with workers:` block")
        futures: dict[int, Future[T]] = {}
        executor_error = None
        try:
            for index, task in tasks.items():
                self._raise_if_stop_requested()
                futures[index] = self._executor.submit(function, task)
        except BrokenExecutor as error:
            executor_error = error
        for index, future in futures.items():
            self._raise_if_stop_requested()
            while not concurrent.futures.wait([future], _POLL_SECONDS).done:
                self._raise_if_stop_requested()
            try:
                results[index] = future.result()
            except BrokenExecutor as error:
                executor_error = error
        return executor_error

    def _run_in_process[T](self, function: Callable[[Any], T], task: Any) -> T:
        self._raise_if_stop_requested()
        return function(task)

    def _raise_if_stop_requested(self) -> None:
        if self._should_stop():
            raise StopRequestedError("the tasks were abandoned because should_stop returned true")

    def _shut_down_executor(self) -> None:
        executor = self._executor
        self._executor = None
        if executor is None:
            return
        # `terminate_workers` was added in Python 3.14.
        if self._should_stop() and hasattr(executor, "terminate_workers"):
            executor.terminate_workers()
        else:
            executor.shutdown(cancel_futures=True)


def local_processes(count: int | None = None) -> Executor:
    """Create a pool of local processes in which JAX uses only the CPU.

    The workers ignore SIGINT, and exit if this process is killed.

    Args:
        count: The number of processes. By default, one per core available to this process.

    Returns:
        An executor. Pass ``functools.partial(local_processes, count)`` to `Workers`.

    Raises:
        ConfigError: If `count` is less than 1.
    """
    if count is not None and count < 1:
        raise ConfigError(f"count must be 1 or more, got {count}")
    context = multiprocessing.get_context("spawn")  # JAX is multithreaded, so fork is unsafe.
    return ProcessPoolExecutor(count or count_cores(), context, initializer=_init_worker)


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def restrict_jax_to_cpu() -> None:
    """Stop a worker from initialising the accelerator, which would preallocate its memory."""
    jax.config.update("jax_platforms", "cpu")


def _init_worker() -> None:
    restrict_jax_to_cpu()
    # A terminal sends SIGINT to the whole process group, but the parent controls shutdown.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the parent does. A pool's workers would otherwise block forever if it is killed."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)
