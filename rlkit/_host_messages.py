"""The encoding of values that hosts exchange: MessagePack, with tags for Python's containers.

Decoding imports nothing and calls no constructor of a user's class, so a message is only data.
"""

import dataclasses
import enum
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

_COLLECTIONS = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_MAPPINGS = {cls.__name__: cls for cls in (dict, Counter)}


def encode_message(value: Any) -> bytes:
    """Serialise `value`. Raise `TypeError` if it contains an unsupported type."""
    return msgspec.msgpack.encode(_encode(value))


def decode_message(message: bytes) -> Any:
    """Deserialise the result of `encode_message`. Raise `ValueError` if it is malformed."""
    return _decode(msgspec.msgpack.decode(message))


def _encode(value: Any) -> Any:
    """Return a MessagePack primitive, or a list of a type tag and its payload."""
    cls = type(value)
    class_name = [cls.__module__, cls.__qualname__]
    if value is None or cls in (bool, float, str, bytes):
        return value
    if cls is int:
        return value if value.bit_length() < 64 else ["int", hex(value)]
    if cls in _COLLECTIONS.values():
        return [cls.__name__, [_encode(item) for item in value]]
    if isinstance(value, dict):
        tag = "Counter" if isinstance(value, Counter) else "dict"
        return [tag, [_encode(item) for item in value.items()]]
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return ["key", _encode(jax.random.key_data(value)), str(jax.random.key_impl(value))]
    if isinstance(value, jax.Array):
        return ["jax", _encode(np.asarray(value))]
    if isinstance(value, np.generic):
        return ["scalar", _encode(np.asarray(value))]
    if isinstance(value, np.ndarray) and not (value.dtype.hasobject or value.dtype.fields):
        dtype = value.dtype.str if value.dtype.kind in "SU" else value.dtype.name
        return ["array", dtype, value.shape, value.astype(dtype, copy=False).tobytes()]
    if isinstance(value, Path):
        return ["path", str(value)]
    if isinstance(value, enum.Enum):
        return ["enum", class_name, value.name]
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        return ["namedtuple", class_name, [_encode(item) for item in value]]
    if dataclasses.is_dataclass(cls):
        items = [_encode(getattr(value, field.name)) for field in dataclasses.fields(cls)]
        return ["dataclass", class_name, items]
    raise TypeError(
        f"hosts exchange only data, and cannot send a {cls.__qualname__}; use numbers, strings, "
        "arrays, enums, built-in containers, named tuples or dataclasses"
    )


def _decode(node: Any) -> Any:
    match node:
        case None | bool() | int() | float() | str() | bytes():
            return node
        case ["int", digits]:
            return int(digits, 16)
        case [tag, items] if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](map(_decode, items))
        case [tag, items] if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(map(_decode, items)))
        case ["key", key_data, implementation]:
            return jax.random.wrap_key_data(_decode(key_data), impl=implementation)
        case ["jax", array]:
            return jnp.asarray(_decode(array))
        case ["scalar", array]:
            return _decode(array)[()]
        case ["array", dtype, shape, content]:
            return np.frombuffer(content, np.dtype(dtype)).reshape(shape).copy()
        case ["path", text]:
            return Path(text)
        case ["enum" | "namedtuple" | "dataclass" as tag, [module_name, qualified_name], payload]:
            return _decode_instance(tag, _find_class(module_name, qualified_name), payload)
    raise ValueError(f"another host sent a malformed message: {node!r:.100}")


def _decode_instance(tag: str, cls: Any, payload: Any) -> Any:
    """Build an instance of `cls` without calling its constructor."""
    if tag == "enum" and issubclass(cls, enum.Enum):
        return cls[payload]
    if tag == "namedtuple" and issubclass(cls, tuple):
        return tuple.__new__(cls, map(_decode, payload))
    if tag == "dataclass" and dataclasses.is_dataclass(cls):
        instance: Any = object.__new__(cls)  # type: ignore[arg-type]
        for field, item in zip(dataclasses.fields(cls), payload, strict=True):
            object.__setattr__(instance, field.name, _decode(item))
        return instance
    raise ValueError(f"another host sent the class {cls.__qualname__} with the wrong tag {tag!r}")


def _find_class(module_name: str, qualified_name: str) -> Any:
    """Look up a class in a module that is already imported. `vars` triggers no lazy import."""
    scope: Any = sys.modules.get(module_name)
    for name in qualified_name.split("."):
        scope = vars(scope).get(name) if hasattr(scope, "__dict__") else None
    if not isinstance(scope, type):
        raise ValueError(
            f"another host sent a {module_name}.{qualified_name}, which is not a class that this "
            "host has imported"
        )
    return scope
