"""Validation of a policy's actions, and their conversion to an environment's action space."""

import functools
import operator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

from rlkit.envs.arrays import get_array_module
from rlkit.errors import ActionError, ConfigError
from rlkit.spaces import Continuous, HeadSizes

# Some environments write "unbounded" as the largest float32.
_MAX_FINITE_BOUND = 1e30


def make_repetition_table(max_repetition: int, nb_choices: int) -> tuple[int, ...]:
    """Return `nb_choices` evenly spaced repeat counts that end at `max_repetition`."""
    if max_repetition < 0 or not 1 <= nb_choices <= max_repetition + 1:
        raise ConfigError(
            "max_repetition must be non-negative, and nb_choices from 1 to max_repetition + 1; "
            f"got max_repetition={max_repetition}, nb_choices={nb_choices}"
        )
    if nb_choices == 1:
        return (max_repetition,)
    return tuple(index * max_repetition // (nb_choices - 1) for index in range(nb_choices))


class ActionDecoder:
    """Converts a policy's actions to environment actions and repeat counts.

    `split_heads` checks shapes and dtypes. `is_valid`, `decode` and `encode` are array code, which
    accepts NumPy arrays and JAX tracers. `validate` combines the checks, for concrete values.

    Args:
        space: The action space of one environment. An integer `Box` counts as `MultiDiscrete`.
        repetitions: The repeat counts among which the policy chooses.

    Attributes:
        heads: What a policy head takes, with the repetition index last if there is a choice.
        num_actions: The number of actions in the single-integer form, or None unless `space` is
            `Discrete`.
        mask_size: The length of an action mask, or None if the actions are continuous.

    Raises:
        ConfigError: `space` is not supported, or is continuous with a choice of repeat counts.
    """

    def __init__(self, space: Space[Any], repetitions: tuple[int, ...] = (0,)) -> None:
        self._space: Any = space
        self._repetitions = np.array(repetitions, np.int32)
        self._has_repetition_head = len(repetitions) > 1
        self.heads: HeadSizes
        self.num_actions: int | None = None
        self.mask_size: int | None = None

        if isinstance(space, Box) and space.dtype.kind == "f":
            if self._has_repetition_head:
                raise ConfigError(
                    f"a choice of repeat counts requires discrete actions, got {space}; pass "
                    "nb_choices=1 (--nb-choices 1) for a fixed count"
                )
            self.heads = Continuous(tuple(space.low.ravel()), tuple(space.high.ravel()))
            self._centre, self._radius = _compute_action_scaling(space)
            return

        sizes, self._start = _describe_choices(space)
        self.mask_size = sum(sizes)
        self._head_sizes = (*sizes, len(repetitions)) if self._has_repetition_head else sizes
        self.heads = self._head_sizes
        if isinstance(space, Discrete):
            self.num_actions = sizes[0] * len(repetitions)
            if not self._has_repetition_head:
                self.heads = self.num_actions

    def split_heads(self, actions: Any, num_envs: int, xp: ModuleType = np) -> tuple[Any, ...]:
        """Check the shapes and dtypes of `actions`, and return one array for each head.

        Args:
            actions: As in `Envs.step`.
            num_envs: The batch size.
            xp: `numpy`, or `jax.numpy` if `actions` may be traced.

        Raises:
            ActionError: The number of heads, a shape or a dtype is wrong.
        """
        if isinstance(self.heads, Continuous):
            shape = (num_envs, self.heads.size)
            return (_convert_array("actions", actions, shape, "real numbers", xp),)

        head_count = len(self._head_sizes)
        if self._is_sequence_of_heads(actions):
            if len(actions) != head_count:
                raise ActionError(
                    f"actions must have {head_count} heads, of sizes {self._head_sizes}; "
                    f"got {len(actions)}"
                )
            return tuple(
                _convert_array(self._get_head_name(index), head, (num_envs,), "integers", xp)
                for index, head in enumerate(actions)
            )
        if self.num_actions is None:
            return tuple(
                _convert_array("actions", actions, (num_envs, head_count), "integers", xp).T
            )
        return (_convert_array("actions", actions, (num_envs,), "integers", xp),)

    def is_valid(self, heads: tuple[Any, ...]) -> Any:
        """Return whether each environment's action is in range and finite, as booleans `[B]`."""
        xp = get_array_module(heads[0])
        if isinstance(self.heads, Continuous):
            return xp.isfinite(heads[0]).all(axis=-1)
        limits = zip(heads, self._get_limits(heads), strict=True)
        return functools.reduce(operator.and_, [(x >= 0) & (x < size) for x, size in limits])

    def validate(self, actions: Any, num_envs: int) -> tuple[np.ndarray, ...]:
        """Return `split_heads` of concrete `actions`. Raise `ActionError` unless all are valid."""
        heads = self.split_heads(actions, num_envs)
        if np.count_nonzero(self.is_valid(heads)) == num_envs:
            return heads
        if isinstance(self.heads, Continuous):
            raise ActionError(f"actions must be finite, got {heads[0]}")
        limits = self._get_limits(heads)
        index = next(
            index
            for index, head in enumerate(heads)
            if head.min() < 0 or head.max() >= limits[index]
        )
        raise ActionError(
            f"{self._get_head_name(index)} must be from 0 to {limits[index] - 1}, "
            f"got {heads[index]}"
        )

    def decode(self, heads: tuple[Any, ...]) -> tuple[Any, Any]:
        """Return `Step.action` and `Step.repeats` for valid `heads`, in new arrays.

        The action is int32 `[B]` for `Discrete`, int32 `[B, K]` for ``K`` choices, and float32
        `[B, D]`, within the bounds, for `Box`. Integers count from 0.
        """
        xp = get_array_module(heads[0])
        if isinstance(self.heads, Continuous):
            scaled = self._centre[None] + self._radius[None] * heads[0]
            action = xp.clip(
                scaled, self._space.low.reshape(1, -1), self._space.high.reshape(1, -1)
            )
            return action.astype(np.float32), xp.full(action.shape[:1], self._repetitions[0])

        choices = [head.astype(np.int32) for head in heads]
        if not self._has_repetition_head:
            repeats = xp.full(choices[0].shape, self._repetitions[0])
        else:
            if len(choices) == 1:
                choices = list(xp.divmod(choices[0], len(self._repetitions)))
            repeats = xp.asarray(self._repetitions)[choices.pop()]
        action = xp.stack(choices, axis=-1) if self.num_actions is None else choices[0]
        return action, repeats

    def encode(self, action: Any) -> Any:
        """Convert an action from `decode` to the offset, shape and dtype of the action space."""
        if self.num_actions is not None:
            return action + self._start
        xp = get_array_module(action)
        space = self._space
        dtype = space.dtype if xp is np else jax.dtypes.canonicalize_dtype(space.dtype)
        action = action.reshape(action.shape[0], *space.shape)
        if isinstance(self.heads, Continuous):
            # Rounding to float32 may have crossed a float64 bound.
            return xp.clip(action.astype(dtype), space.low[None], space.high[None])
        return (action + self._start[None]).astype(dtype)

    def sample(self, rng: np.random.Generator, num_envs: int, mask: np.ndarray | None) -> Any:
        """Sample uniformly random actions among those that `mask`, `[B, mask_size]`, allows."""
        if isinstance(self.heads, Continuous):
            return rng.uniform(-1, 1, (num_envs, self.heads.size)).astype(np.float32)
        sizes = self._head_sizes if self.num_actions is None else (self.num_actions,)
        if mask is None:
            heads = [rng.integers(size, size=num_envs) for size in sizes]
        else:
            # Allowed actions score from 1 to 2, and masked ones from 0 to 1.
            scores = rng.random(mask.shape) + mask
            heads = [head.argmax(axis=1) for head in np.split(scores, np.cumsum(sizes)[:-1], 1)]
        return tuple(heads) if self.num_actions is None else heads[0]

    def _is_sequence_of_heads(self, actions: Any) -> bool:
        if self.num_actions is None:
            return isinstance(actions, tuple)
        is_sequence = isinstance(actions, tuple | list)
        return self._has_repetition_head and is_sequence and all(map(np.ndim, actions))

    def _get_limits(self, heads: tuple[Any, ...]) -> tuple[int, ...]:
        is_single_integer = self.num_actions is not None and len(heads) == 1
        return (self.num_actions or 0,) if is_single_integer else self._head_sizes

    def _get_head_name(self, index: int) -> str:
        if self._has_repetition_head and index == len(self._head_sizes) - 1:
            return "repetition indices"
        return f"actions[{index}]" if self.num_actions is None else "actions"


def _describe_choices(space: Space[Any]) -> tuple[tuple[int, ...], Any]:
    """Return the size of each discrete choice of `space`, and the lowest values."""
    if isinstance(space, Discrete):
        return (int(space.n),), int(space.start)
    if isinstance(space, MultiBinary):
        return (2,) * int(np.prod(space.shape)), np.zeros(space.shape, np.int32)
    if isinstance(space, MultiDiscrete):
        return tuple(space.nvec.ravel().tolist()), space.start
    if isinstance(space, Box) and space.is_bounded():
        low = space.low.astype(np.int64)
        return tuple((space.high - low + 1).ravel().tolist()), low
    raise ConfigError(
        "the action space must be Discrete, MultiDiscrete, MultiBinary, a float Box or a bounded "
        f"integer Box, got {space}; convert it with gymnasium.wrappers.TransformAction"
    )


def _compute_action_scaling(space: Box) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the half-width of each component: 0 and 1 where it is unbounded."""
    bounds = np.stack([space.low.ravel(), space.high.ravel()]).astype(np.float64)
    is_bounded = (np.abs(bounds) < _MAX_FINITE_BOUND).all(axis=0)
    low, high = np.where(is_bounded, bounds, [[-1], [1]])
    return (high + low) / 2, (high - low) / 2


def _convert_array(
    name: str, values: Any, shape: tuple[int, ...], element_type: str, xp: ModuleType
) -> Any:
    """Check that `values` has `shape` and holds "integers" or "real numbers"."""
    try:
        array = xp.asarray(values)
    except (TypeError, ValueError) as error:
        raise ActionError(f"{name} must be an array of shape {shape}: {error}") from None
    if array.shape != shape:
        raise ActionError(f"{name} must have shape {shape}, got {array.shape}")
    is_integer = array.dtype.kind in "iu"
    if not is_integer and (
        element_type == "integers" or not jnp.issubdtype(array.dtype, jnp.floating)
    ):
        raise ActionError(f"{name} must be {element_type}, got {array.dtype}")
    return array
