"""Policies saved without the learner state: the best evaluated one, and evenly spaced snapshots."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from rlkit.errors import RunFolderError
from rlkit.policy import Policy
from rlkit.runs import files, serialisation
from rlkit.runs.archives import Archive, open_archive, report_read_errors, write_archive
from rlkit.runs.directory import RunPath

MAX_INTERVAL_COUNT = 16
"""The maximum number of intervals in the steps so far. Each interval keeps its first snapshot."""


class PolicySnapshots:
    """The files ``policies/STEP.npz`` and ``policies/best.npz``."""

    def __init__(self, run_directory: RunPath) -> None:
        self._directory = run_directory / "policies"

    def list_steps(self) -> list[int]:
        matches = files.find_entries(self._directory, files.STEP_PATTERN + r"\.npz")
        return sorted(int(match[1]) for match in matches)

    @contextlib.contextmanager
    def open(self, name: int | Literal["best"]) -> Iterator[Archive]:
        path = Path(self._get_path(name))
        advice = "delete it to use the other saved policies"
        with report_read_errors(path, advice), open_archive(path) as archive:
            yield archive

    def save(self, name: int | Literal["best"], step: int, policy: Policy, **info: float) -> None:
        serialisation.check_finite(policy.params, step)
        files.make_directory(self._directory)
        index = {**info, "step": step, "policy": policy.describe()}
        write_archive(self._get_path(name), index, {"policy": policy.params})

    def delete(self, step: int) -> None:
        Path(self._get_path(step)).unlink(missing_ok=True)

    def has_best(self) -> bool:
        return Path(self._get_path("best")).exists()

    def _get_path(self, name: int | Literal["best"]) -> RunPath:
        return self._directory / f"{name}.npz"


class SnapshotWriter:
    """Keeps evenly spaced snapshots of a run of any length, by doubling the interval as it grows.

    Args:
        run_directory: The locked run directory.
        checkpoint_step: The step that training resumes from, or None in a new run. Later snapshots
            are of training that was lost, and are deleted.
        min_interval_steps: The interval at the start of the run.
    """

    def __init__(
        self, run_directory: RunPath, checkpoint_step: int | None, min_interval_steps: int
    ) -> None:
        self._snapshots = PolicySnapshots(run_directory)
        self._interval_steps = min_interval_steps
        self._steps: list[int] = []
        for step in self._snapshots.list_steps():
            if checkpoint_step is None or step > checkpoint_step:
                self._snapshots.delete(step)
            else:
                self._steps.append(step)

    def is_due(self, step: int) -> bool:
        """Widen the interval as `step` requires, and return whether it is in a new interval."""
        while step > MAX_INTERVAL_COUNT * self._interval_steps:
            self._interval_steps *= 2
        if not self._steps:
            return True
        return step // self._interval_steps > self._steps[-1] // self._interval_steps

    def save(self, step: int, policy: Policy) -> None:
        """Save a snapshot, and delete all but the first snapshot of each interval."""
        self._snapshots.save(step, step, policy)
        first_steps: dict[int, int] = {}
        for saved_step in [*self._steps, step]:
            first_step = first_steps.setdefault(saved_step // self._interval_steps, saved_step)
            if saved_step != first_step:
                self._snapshots.delete(saved_step)
        self._steps = list(first_steps.values())

    def save_if_best(self, step: int, policy: Policy, eval_score: float) -> None:
        """Save `policy` as the best, unless the saved best has at least `eval_score`."""
        with contextlib.suppress(RunFolderError), self._snapshots.open("best") as archive:
            if archive.index["eval_score"] >= eval_score:
                return
        self._snapshots.save("best", step, policy, eval_score=eval_score)
