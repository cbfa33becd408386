"""Checkpointing and logging of POET states in a run directory."""

import json
from collections.abc import Iterable

import jax
import numpy as np
from jaxtyping import PyTree

from rlkit.analysis import plots
from rlkit.evolution import Niche, Poet, PoetState, Transfer
from rlkit.experiment.populations import niche_files
from rlkit.experiment.populations.lineage_plot import draw_tree
from rlkit.policy import Policy
from rlkit.rollout import Tally
from rlkit.runs.progress import print_message
from rlkit.runs.run import Run


class Journal:
    """Logs, checkpoints and restores POET states. `examples/poet.py` shows its use.

    Args:
        run: The run to write to. Call the methods inside its ``with`` block.
        poet: The source of the episode statistics and of the ES schedules that are logged.
    """

    def __init__(self, run: Run, poet: Poet) -> None:
        self._run = run
        self._poet = poet
        self._published_state: PoetState | None = None
        self._logged_niche_count = 0
        self._logged_transfer_count = 0

    def restore(self, initial: PoetState) -> PoetState:
        """Load the latest checkpoint.

        Args:
            initial: The state of a new run. Saved agents must have the shapes of its agents.

        Returns:
            The saved state if the run is resumed, and otherwise `initial`.
        """
        state = self._load_state(initial) if self._run.resumed else initial
        self._logged_niche_count = len(state.niches)
        self._logged_transfer_count = len(state.transfers)
        return state

    def record(self, state: PoetState, policy: Policy | None = None) -> None:
        """Record an iteration's episodes and metrics, and print its admissions and transfers.

        The run writes metrics and checkpoints at its configured intervals.

        Args:
            state: The state after the iteration.
            policy: The policy to save with it, if any.
        """
        returns, lengths = self._poet.trials.take_episodes()
        self._log_events(state)
        self._run.record(
            Tally(sum(lengths), returns, lengths),
            self._compute_metrics(state),
            policy=policy,
            lineage=json.dumps(niche_files.serialise_lineage(state)),
            # Stacking keeps the number of checkpointed arrays independent of the niche count.
            agents=_stack_trees(state.agents.values()),
            champions=_stack_trees(state.champions),
        )

    def publish(self, state: PoetState) -> None:
        """Checkpoint the last recorded state, then write the niche files and ``tree.png``.

        Args:
            state: The state last passed to `record`.
        """
        self._run.save()
        if state is not self._published_state:
            niche_files.write_state(self._run.directory, state, self._published_state)
            plots.save(draw_tree(state), self._run.directory / "tree.png")
            self._published_state = state

    def _load_state(self, initial: PoetState) -> PoetState:
        lineage = json.loads(self._run.load("lineage"))
        niches = tuple(Niche(**fields) for fields in lineage["niches"])
        active_indices = [index for index, niche in enumerate(niches) if niche.retired is None]
        template = next(iter(initial.agents.values()))
        agents = self._restore_trees("agents", template, len(active_indices))
        champions = self._restore_trees("champions", template.params, len(niches))
        return PoetState(
            seed=lineage["seed"],
            iteration=lineage["iteration"],
            niches=niches,
            agents=dict(zip(active_indices, agents, strict=True)),
            champions=tuple(champions),
            transfers=tuple(Transfer(**fields) for fields in lineage["transfers"]),
        )

    def _restore_trees(self, name: str, template: PyTree, count: int) -> list[PyTree]:
        """Restore the checkpoint item `name`, and unstack it into `count` pytrees."""
        stacked = self._run.restore(_stack_trees([template] * count), name)
        stacked_leaves, structure = jax.tree.flatten(stacked)
        return [
            jax.tree.unflatten(structure, leaves) for leaves in zip(*stacked_leaves, strict=True)
        ]

    def _compute_metrics(self, state: PoetState) -> dict[str, float]:
        metrics: dict[str, float] = {
            "iteration": state.iteration,
            "niches": len(state.niches),
            "active_niches": len(state.agents),
            "transfers": sum(not transfer.vetoed for transfer in state.transfers),
        }
        for index, agent in state.agents.items():
            niche_metrics = {
                "score": state.niches[index].score,
                "best_score": state.niches[index].best_score,
                "learning_rate": float(self._poet.es.step_size(agent)),
                "noise_std": float(self._poet.es.std(agent)),
            }
            for name, value in niche_metrics.items():
                if value is not None:
                    metrics[f"niche_{index}/{name}"] = value
        return metrics

    def _log_events(self, state: PoetState) -> None:
        """Print the admissions and transfers since the previous call."""
        prefix = f"Iteration {state.iteration}"
        for index in range(self._logged_niche_count, len(state.niches)):
            niche = state.niches[index]
            print_message(
                f"{prefix}: admitted niche {index}, child of {niche.parent}: {niche.config}"
            )
        for transfer in state.transfers[self._logged_transfer_count :]:
            event = f"vetoed a {transfer.kind}" if transfer.vetoed else transfer.kind
            print_message(
                f"{prefix}: {event} transfer from niche {transfer.source} to {transfer.target}, "
                f"scoring {transfer.score:.1f} over {transfer.incumbent_score:.1f}"
            )
        self._logged_niche_count = len(state.niches)
        self._logged_transfer_count = len(state.transfers)


def _stack_trees(trees: Iterable[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)
