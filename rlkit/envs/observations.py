"""Conversion of a backend's observations to pytrees of images, vectors and an action mask."""

import functools
import math
import warnings
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

from rlkit.envs import layouts
from rlkit.envs.array_formats import BoxFormat, OneHotFormat, format_mask
from rlkit.envs.entries import ARRAY_SPACES, Entry, Path, build_tree, list_entries
from rlkit.envs.protocol import Protocol
from rlkit.errors import ConfigError
from rlkit.spaces import ACTION_MASK

_MASK_PATH = (ACTION_MASK,)


class ObservationFormatter:
    """Converts batches of observations from `space` to the form that the networks expect.

    Args:
        space: The observation space of one environment, including any `info` fields.
        protocol: The environment config.
        mask_size: The length that an action mask must have, or None for continuous actions.

    Attributes:
        shape: The shape of one converted observation, or a tree of shapes.
        dtype: Its dtype, or a tree of dtypes.
        limits: The converted lower bounds and upper bounds of `space`.
        has_images: At least one entry is an image.

    Raises:
        ConfigError: No entry is an array, an option names no entry, a layout is ambiguous, or the
            action mask does not match the actions.
    """

    def __init__(self, space: Space[Any], protocol: Protocol, mask_size: int | None) -> None:
        entries = _select_entries(space, protocol)
        self._mask_entries = [entry for entry in entries if entry.path[:1] == _MASK_PATH]
        self._formats = [
            (entry, _make_format(entry, protocol))
            for entry in entries
            if entry.path[:1] != _MASK_PATH
        ]
        limits = {entry.path: array_format.limits for entry, array_format in self._formats}
        if self._mask_entries:
            actual_size = sum(math.prod(entry.space.shape) for entry in self._mask_entries)
            _check_mask(protocol, actual_size, mask_size)
            limits[_MASK_PATH] = np.repeat([[False], [True]], actual_size, axis=1)

        self._limits_by_path = limits
        self.shape = build_tree({path: bounds.shape[1:] for path, bounds in limits.items()})
        self.dtype = build_tree({path: bounds.dtype for path, bounds in limits.items()})
        self.limits = (
            build_tree({path: bounds[0] for path, bounds in limits.items()}),
            build_tree({path: bounds[1] for path, bounds in limits.items()}),
        )
        self.has_images = any(bounds[0].ndim == 3 for bounds in limits.values())

    def format_batch(self, obs: Any) -> Any:
        """Convert a batch of NumPy arrays or JAX tracers. An array is a view where possible."""
        arrays: dict[Path, Any] = {
            entry.path: array_format(entry.select(obs)) for entry, array_format in self._formats
        }
        if self._mask_entries:
            arrays[_MASK_PATH] = format_mask([entry.select(obs) for entry in self._mask_entries])
        return build_tree(arrays)

    def make_zeros(self, batch_size: int) -> Any:
        """Return a converted batch of zeros."""
        zeros = {
            path: np.zeros((batch_size, *bounds.shape[1:]), bounds.dtype)
            for path, bounds in self._limits_by_path.items()
        }
        return build_tree(zeros)


def is_float_image(shape: tuple[int, ...], dtype: Any, protocol: Protocol | None) -> bool:
    """Return whether a converted entry is an image of floats that was scaled to 0 to 255."""
    return len(shape) == 3 and dtype != np.uint8 and not (protocol and protocol.city)


def _select_entries(space: Space[Any], protocol: Protocol) -> list[Entry]:
    """Return the entries of `space` that are arrays and that `protocol` does not drop."""
    entries = list(list_entries(space))
    entry_names = [entry.name for entry in entries]
    layout_names = layouts.parse_layouts(protocol.layout).keys() - {""}
    for option, names in (("drop_obs", protocol.drop_obs), ("layout", layout_names)):
        for name in names:
            if not any(entry.is_named_in([name]) for entry in entries):
                raise ConfigError(
                    f"{option} names {name!r}, but the observation entries of {protocol.env} are "
                    f"{entry_names}"
                )

    dropped_names = protocol.dropped_entries
    entries = [entry for entry in entries if not entry.is_named_in(dropped_names)]
    arrays = [entry for entry in entries if isinstance(entry.space, ARRAY_SPACES)]
    if all(entry.path[:1] == _MASK_PATH for entry in arrays):
        raise ConfigError(
            f"{protocol.env} has no observation entry that is an array and is not dropped: its "
            f"observation space is {space}; convert it with gymnasium.wrappers.TransformObservation"
        )
    for entry in entries:
        if not isinstance(entry.space, ARRAY_SPACES):
            _warn_dropped(protocol.env, entry.name, type(entry.space).__name__)
    return arrays


@functools.cache  # One run constructs its batch several times.
def _warn_dropped(env: str, entry_name: str, space_name: str) -> None:
    warnings.warn(
        f"{env}: dropping the observation entry {entry_name!r}, since a {space_name} is not an "
        f"array; confirm with drop_obs=[{entry_name!r}] (--drop-obs {entry_name})",
        stacklevel=1,
    )


def _make_format(entry: Entry, protocol: Protocol) -> BoxFormat | OneHotFormat:
    space = entry.space
    if isinstance(space, Discrete | MultiDiscrete):
        return OneHotFormat(space)
    if isinstance(space, MultiBinary):
        space = Box(0, 1, space.shape, np.bool_)
    if protocol.atari or protocol.city:
        return BoxFormat(space, "channels_first" if len(space.shape) > 1 else "flat", rescale=False)
    if protocol.legacy_obs:
        return BoxFormat(space, layouts.infer_legacy_layout(space), rescale=False)
    return BoxFormat(space, _select_layout(entry, space, protocol), rescale=True)


def _select_layout(entry: Entry, space: Box, protocol: Protocol) -> layouts.Layout:
    """Return the layout that `protocol` sets for `entry`, or else the inferred one."""
    rank = len(space.shape)
    if rank < 2:
        return "flat"
    chosen = layouts.parse_layouts(protocol.layout)
    for name, named_layout in chosen.items():
        if name and entry.is_named_in([name]):
            return named_layout
    layout = chosen.get("")
    # In a composite observation, a choice of channel axis does not turn a matrix into an image.
    is_matrix_entry = rank == 2 and bool(entry.path)
    if layout is None or (is_matrix_entry and layout != "flat"):
        layout = layouts.infer_layout(space)
    if layout is None:
        prefix = f"{entry.name}=" if entry.path else ""
        raise ConfigError(
            f"the channel axis of {entry.name} in {protocol.env}, of shape {space.shape}, is "
            f"ambiguous; pass --layout {prefix}channels_first, {prefix}channels_last or "
            f"{prefix}flat (layout='{prefix}channels_last' in Python)"
        )
    return layout


def _check_mask(protocol: Protocol, actual_size: int, expected_size: int | None) -> None:
    if expected_size is None:
        reason = "its actions are continuous"
    elif actual_size != expected_size:
        reason = f"it has {actual_size} elements, and the actions need {expected_size}"
    elif any(protocol.repetitions):
        reason = "action repetition could repeat an action after it becomes masked"
    else:
        return
    raise ConfigError(
        f"the {ACTION_MASK} of {protocol.env} cannot be applied: {reason}; pass action_mask=False "
        "(--no-action-mask) to ignore it"
    )
