"""Saves and restores the items that a training loop records, including replay frames."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from jaxtyping import PyTree

from rlkit.errors import ConfigError, RunFolderError
from rlkit.policy import Policy
from rlkit.replay import Replay
from rlkit.runs import serialisation
from rlkit.runs.checkpoints import Checkpoints
from rlkit.runs.directory import RunPath
from rlkit.runs.policy_snapshots import PolicySnapshots
from rlkit.runs.replay_log import ReplayLogs, remove_frames


def find_resume_step(run_directory: Path) -> int | None:
    """Return the step of the newest checkpoint, or None if a new run may use the directory.

    Raises:
        RunFolderError: There is no checkpoint, but a new run would overwrite saved policies.
    """
    checkpoint_steps = Checkpoints(run_directory).steps()
    if checkpoint_steps:
        return checkpoint_steps[-1]
    snapshots = PolicySnapshots(run_directory)
    # A run creates `checkpoints` on entry, and saves a checkpoint before its first best policy.
    # In either case below, the user has therefore removed the checkpoints and kept the policies.
    is_archived = snapshots.list_steps() and not (run_directory / "checkpoints").exists()
    if is_archived or snapshots.has_best():
        raise RunFolderError(
            f"{run_directory} has no checkpoint to resume from, and a new run would replace its "
            "saved policies; choose another directory, or move `policies` away"
        )
    return None


class Checkpointer:
    """Manages the checkpoints of a `Run` for the duration of its ``with`` block.

    Args:
        run_directory: The run directory.
        saved_step: The step of the checkpoint to resume from, or None in a new run.
        keep_count: The number of newest checkpoints to keep.

    Attributes:
        resumed_index: The index of the checkpoint that training resumes from; empty in a new run.
        replay_logs: The frame logs of the replay buffers among the items.
    """

    def __init__(self, run_directory: RunPath, saved_step: int | None, keep_count: int) -> None:
        self._run_directory = run_directory
        self._saved_step = saved_step
        self._keep_count = keep_count
        self._checkpoints = Checkpoints(run_directory)
        self._is_resumed = saved_step is not None
        self.resumed_index = {} if saved_step is None else self._checkpoints.read_index(saved_step)
        self.replay_logs = ReplayLogs(run_directory, saved_step)
        saved_names = set(self.resumed_index.get("items", ()))
        # "policy" duplicates the learner's parameters, so it need only be restored if it is alone.
        self._unrestored_names = (saved_names - {"policy"}) or saved_names
        self._restored_names: set[str] = set()

    def load(self, name: str) -> PyTree:
        """Return the saved item as nested dicts and lists, or None in a new run."""
        self._unrestored_names.discard(name)
        if not self._is_resumed or self._saved_step is None:
            return None
        return self._checkpoints.load(self._saved_step, name)

    def restore(self, initial: PyTree, name: str) -> PyTree:
        """Return the saved item in the containers of `initial`, or `initial` in a new run."""
        saved = self.load(name)
        self._restored_names.add(name)
        if not self._is_resumed:
            return initial
        source = f"{name!r} in checkpoint {self._saved_step} of {Path(self._run_directory)}"
        if isinstance(initial, Replay):
            metadata = serialisation.restore_structure(saved, initial.ledger, source)
            return self.replay_logs.restore_frames(name, initial._replace(ledger=metadata))
        return serialisation.restore_structure(saved, initial, source)

    def check_names(self, names: Collection[str]) -> None:
        """Raise an error if a checkpoint of the items in `names` would lose a saved item."""
        if self._unrestored_names:
            raise RunFolderError(
                f"{Path(self._run_directory)} is being resumed, and its "
                f"{min(self._unrestored_names)!r} would be lost: "
                "call restore() or load() with that name before record()"
            )
        omitted_names = self._restored_names - {*names, "policy"}
        if omitted_names:
            raise ConfigError(
                f"{min(omitted_names)!r} was restored, so pass it to record() to be saved"
            )

    def check_saving(self, step: int, policy: Policy | None, items: Mapping[str, PyTree]) -> None:
        """Write a trial checkpoint, to raise now if the directory or an item cannot be saved."""
        self._checkpoints.remove_unfinished()
        info, trees = _build_contents({}, policy, items)
        self._checkpoints.check_saving(step, info, trees)

    def save(
        self, step: int, info: Mapping[str, Any], policy: Policy | None, items: Mapping[str, PyTree]
    ) -> None:
        """Flush the replay frames, commit a checkpoint, and only then prune older files."""
        self.replay_logs.flush(step, items)
        info, trees = _build_contents(info, policy, items)
        self._checkpoints.save(step, info, trees)
        self._saved_step = step
        self._checkpoints.prune(self._keep_count)
        self.replay_logs.prune(oldest_step=self._checkpoints.steps()[0])


def _build_contents(
    info: Mapping[str, Any], policy: Policy | None, items: Mapping[str, PyTree]
) -> tuple[dict[str, Any], dict[str, PyTree]]:
    """Return a checkpoint's JSON entries and its named pytrees."""
    trees = remove_frames(items)
    if policy is None:
        return {**info, "policy": None}, trees
    return {**info, "policy": policy.describe()}, {**trees, "policy": policy.params}
