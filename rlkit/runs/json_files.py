"""Converts configs to JSON values, and reads untrusted JSON files."""

import collections
import dataclasses
import enum
import json
import os
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from rlkit.errors import ConfigError

MAX_DEPTH = 64


def convert_to_json(value: Any) -> Any:
    """Return `value` as it would be after a round trip through a JSON file.

    Raises:
        ConfigError: `value` contains NaN, an infinity, or an object that is not serialisable.
    """
    try:
        return json.loads(json.dumps(value, default=_encode_object, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"the config cannot be saved: {error}") from error


def read_json(path: Path, *, max_bytes: int) -> Any:
    """Parse `path`, which may be in UTF-8, UTF-16 or UTF-32.

    Raises:
        ValueError: The file is not JSON, repeats a key, exceeds `max_bytes`, or is nested deeper
            than `MAX_DEPTH`, which would overflow the stack of the code that handles the result.
    """
    with path.open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise ValueError(f"the file is larger than the limit of {max_bytes:,} bytes")
    depth_message = f"arrays and objects are nested more than {MAX_DEPTH} levels deep"
    try:
        value = json.loads(content, object_pairs_hook=_build_object)
    except RecursionError:
        raise ValueError(depth_message) from None
    except MemoryError:
        raise ValueError(f"parsing {len(content):,} bytes exhausted the memory") from None
    if _compute_depth(value) > MAX_DEPTH:
        raise ValueError(depth_message)
    return value


def _encode_object(value: Any) -> Any:
    """Convert one level of an object that `json.dumps` does not support."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, set | frozenset):  # Their iteration order varies between processes.
        return sorted(map(convert_to_json, value), key=json.dumps)
    return msgspec.to_builtins(value, enc_hook=_raise_unsupported_type)


def _raise_unsupported_type(value: Any) -> NoReturn:
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return result


def _compute_depth(value: Any) -> int:
    depth = 0
    level = [value]
    while containers := [item for item in level if isinstance(item, list | dict)]:
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    return depth
