"""A small MDP with known values, for testing a whole training loop.

The environment ``Probes-v0`` has eight states and two actions. Each episode starts in a random
probe, which isolates one property of the loop, so one short run covers them all.

To test a script that learns action values, train it with ``--env Probes-v0 --gamma 0.5
--steps 2e4``. Then::

    policy = rlkit.load_policy(run_directory)
    q = policy.apply(policy.params, probes.OBSERVATIONS)
    probes.check(q.max(-1), q, gamma=0.5)
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float

from rlkit._checks import check_positive
from rlkit.errors import ConfigError

__all__ = ["OBSERVATIONS", "check"]


class ProbeState(NamedTuple):
    """A state of the MDP: the reward for either action, and each action's next state."""

    reward: float
    next_state_indices: tuple[int, int]
    terminates: bool = False
    truncates: bool = False


class _ValueProbe(NamedTuple):
    """A state's true value, and the usual cause of a wrong estimate."""

    name: str
    state_index: int
    expected_value: float
    cause: str


STATES = (
    # 0, termination: the final observation has a non-zero value, which must be ignored.
    ProbeState(1, (0, 0), terminates=True),
    # 1 to 3, discount: the reward is two steps after state 1.
    ProbeState(0, (2, 2)),
    ProbeState(0, (3, 3)),
    ProbeState(1, (7, 7), terminates=True),
    # 4, truncation: only the time limit ends the episode.
    ProbeState(-1, (4, 4), truncates=True),
    # 5 and 6, credit assignment: opposite actions lead to state 3, which is rewarded a step later.
    ProbeState(0, (7, 3)),
    ProbeState(0, (3, 7)),
    # 7: terminates without a reward.
    ProbeState(0, (7, 7), terminates=True),
)
INITIAL_STATE_INDICES = (0, 1, 4, 5, 6)

OBSERVATIONS = np.eye(len(STATES), dtype=np.float32)
"""The one-hot observation of each state, shape ``[8, 8]``."""


def check(
    values: Float[ArrayLike, " 8"] | None,
    preferences: Float[ArrayLike, "8 2"],
    *,
    gamma: float,
    tolerance: float = 0.1,
) -> None:
    """Compare an agent trained on ``Probes-v0`` with the optimal values and actions.

    The true values include no entropy or other bonus.

    Args:
        values: The agent's state value, or maximum action value, for each of `OBSERVATIONS`, shape
            ``[8]``. Pass None for an agent without values, to check only its actions.
        preferences: The agent's logits or action values for `OBSERVATIONS`, shape ``[8, 2]``.
        gamma: The discount that the agent was trained with, in ``(0, 1)``. A value near 0.5 is
            learned fastest.
        tolerance: The maximum absolute error of a value.

    Raises:
        AssertionError: If any probe fails. The message names each, with its usual cause.
        ConfigError: If a shape is wrong, or `gamma` or `tolerance` is out of range.

    Examples:
        The optimal action values pass. An agent that treats the time limit in state 4 as a
        termination learns -1 instead of -1 / (1 - 0.5):

        >>> import numpy as np
        >>> from rlkit.testing import probes
        >>> q = np.array(
        ...     [[1, 1], [0.25, 0.25], [0.5, 0.5], [1, 1], [-2, -2], [0, 0.5], [0.5, 0], [0, 0]]
        ... )
        >>> probes.check(q.max(-1), q, gamma=0.5)
        >>> q[4] = -1
        >>> probes.check(q.max(-1), q, gamma=0.5)
        Traceback (most recent call last):
        AssertionError: the agent failed these probes:
        - truncation: state 4 has value -1.00, expected -2.00. The loop does not bootstrap ...
    """
    __tracebackhide__ = True
    state_count = len(STATES)
    values_shape = (state_count,) if values is None else np.shape(values)
    preferences = np.asarray(preferences)
    if values_shape != (state_count,) or preferences.shape != (state_count, 2):
        raise ConfigError(
            "values and preferences must have shapes (8,) and (8, 2), "
            f"got {values_shape} and {preferences.shape}"
        )
    check_positive(tolerance=tolerance, or_zero=True)
    if not 0 < gamma < 1:
        raise ConfigError(f"gamma must be between 0 and 1, got {gamma}")

    failures = []
    if values is not None:
        failures += _collect_value_failures(np.asarray(values), gamma, tolerance)
    is_optimal = preferences[5, 1] > preferences[5, 0] and preferences[6, 0] > preferences[6, 1]
    if not is_optimal:
        failures.append("credit: the agent does not prefer the action with a delayed reward.")
    if failures:
        raise AssertionError("\n- ".join(["the agent failed these probes:", *failures]))


def _collect_value_failures(values: np.ndarray, gamma: float, tolerance: float) -> list[str]:
    discount_cause = "does not apply the discount once per step"
    value_probes = [
        _ValueProbe("reward", 3, 1, "has not learned, or pairs rewards with the wrong timestep"),
        _ValueProbe("termination", 0, 1, "bootstraps at a termination, or trains on reset steps"),
        _ValueProbe("discount", 2, gamma, discount_cause),
        _ValueProbe("discount", 1, gamma**2, discount_cause),
        _ValueProbe(
            "truncation", 4, -1 / (1 - gamma), "does not bootstrap from the final observation"
        ),
    ]
    failures = []
    for probe in value_probes:
        actual_value = values[probe.state_index]
        is_close = abs(actual_value - probe.expected_value) <= tolerance  # False for NaN.
        if not is_close:
            failures.append(
                f"{probe.name}: state {probe.state_index} has value {actual_value:.2f}, expected "
                f"{probe.expected_value:.2f}. The loop {probe.cause}."
            )
    return failures
