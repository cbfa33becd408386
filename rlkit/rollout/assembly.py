"""The conversion of timesteps to a `Rollout` and a `Tally`, which both drivers call."""

from collections import Counter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, PyTree

from rlkit._records import Rollout, StaticInt, Tally
from rlkit.envs import Protocol, Step
from rlkit.errors import DivergedError
from rlkit.exploration import DIVERGED
from rlkit.rollout.actor import PolicyStep

# The fields of `Step` that `Rollout` also has.
_STEP_FIELDS = ("reward", "raw_reward", "terminated", "truncated", "game_over", "valid", "elapsed")


class StepCounts(NamedTuple):
    """The sums over a rollout's valid steps, as NumPy or JAX arrays. See `Tally`."""

    steps: Any
    emulator_steps: Any
    choices: dict[str, Any]  # A histogram for each head.


def select_step_fields(
    steps: Step, first: ArrayLike, next_first: ArrayLike, protocol: Protocol
) -> dict[str, Any]:
    """Return the fields of `Rollout` that do not come from the policy. `steps` is `[T, B]`."""
    fields = {name: getattr(steps, name) for name in _STEP_FIELDS}
    max_repetition = StaticInt(max(protocol.repetitions))
    return fields | {"first": first, "next_first": next_first, "max_repetition": max_repetition}


def build_rollout(
    policy_steps: PolicyStep,
    next_policy_step: PolicyStep,
    initial_state: PyTree,
    step_fields: dict[str, Any],
) -> Rollout:
    """Combine the policy's results, `[T, B, ...]` and `[B, ...]`, with `select_step_fields`."""
    return Rollout(
        obs=policy_steps.obs,
        action=policy_steps.action,
        extras=policy_steps.extras,
        initial_state=initial_state,
        next_obs=next_policy_step.obs,
        next_action=next_policy_step.action,
        next_extras=next_policy_step.extras,
        **step_fields,
    )


def concatenate_trees(trees: list[PyTree]) -> PyTree:
    """Concatenate the corresponding leaves along their first axis."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)


def count_steps(
    valid: Any, elapsed: Any, action: Any, repeats: Any = None, num_actions: int | None = None
) -> StepCounts:
    """Sum these fields of `Step`. `repeats` is None unless the policy chooses them.

    JAX arrays have one axis and no `repeats`, and a discrete `action` requires `num_actions`.
    """
    choices = {}
    has_one_discrete_action = action.ndim == valid.ndim
    if has_one_discrete_action:
        choices["actions"] = _count_values(action, valid, num_actions)
    if repeats is not None:
        choices["repeats"] = _count_values(repeats, valid)
    return StepCounts(valid.sum(), elapsed.sum(), choices)


def make_tally(
    counts: StepCounts, game_over: ArrayLike, length: ArrayLike, *score_terms: ArrayLike
) -> Tally:
    """Add the episodes to `counts`, which are on the host. A score is the sum of `score_terms`."""
    [end_indices] = np.asarray(game_over).ravel().nonzero()
    scores = np.zeros(len(end_indices))
    for term in score_terms:
        scores += np.asarray(term).take(end_indices)
    return Tally(
        steps=int(counts.steps),
        scores=scores.tolist(),
        lengths=np.asarray(length).take(end_indices).tolist(),
        emulator_steps=int(counts.emulator_steps),
        choices={name: _make_counter(histogram) for name, histogram in counts.choices.items()},
    )


def fetch_actions(actions: PyTree) -> PyTree:
    """Copy actions to the host, and raise `DivergedError` if any is `DIVERGED` or NaN."""
    leaves, structure = jax.tree.flatten(actions)
    heads = [np.asarray(leaf) for leaf in leaves]
    if any(np.count_nonzero(_is_diverged(head)) for head in heads):
        raise DivergedError("the policy's outputs are not finite, so it cannot choose actions")
    return jax.tree.unflatten(structure, heads)


def _count_values(values: Any, valid: Any, size: int | None = None) -> Any:
    """Return the histogram of the valid `values`, which are non-negative integers."""
    if isinstance(values, np.ndarray):
        return np.bincount(values[valid])
    return jnp.bincount(values, valid.astype(int), length=size)


def _make_counter(histogram: np.ndarray) -> Counter[int]:
    counts = histogram.tolist()
    return Counter({value: count for value, count in enumerate(counts) if count})


def _is_diverged(actions: np.ndarray) -> np.ndarray:
    return actions == DIVERGED if actions.dtype.kind in "iub" else np.isnan(actions)
