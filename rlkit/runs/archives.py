"""Named pytrees and an index in JSON, in one ``.npz`` file that holds no pickles.

The member ``index.json`` has the description of each item from `serialisation.encode_tree`. Leaf L
of the item at position N in that index is the member ``N/L.npy``.
"""

import contextlib
import functools
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import numpy as np
from jaxtyping import PyTree

from rlkit.errors import RunFolderError
from rlkit.runs import serialisation
from rlkit.runs.episode_statistics import EpisodeStatistics
from rlkit.runs.files import open_atomically

_INDEX_MEMBER = "index.json"
_EXTENSION_DTYPE = 2  # The `dtype.isbuiltin` of a type such as bfloat16.


class MissingArchiveError(RunFolderError):
    """A checkpoint or a snapshot does not exist. A training process may just have pruned it."""


class _ItemSchema(msgspec.Struct):
    tree: Any
    leaves: list[dict[str, Any]]


class _PolicySchema(msgspec.Struct):
    network: dict[str, Any] | None
    rule: dict[str, Any]


class _IndexSchema(msgspec.Struct):
    items: dict[str, _ItemSchema]
    policy: _PolicySchema | None = None
    step: int = 0
    seconds: float = 0.0
    emulator_steps: int = 0
    scores: EpisodeStatistics = msgspec.field(default_factory=EpisodeStatistics)
    eval_score: float = 0.0


class Archive:
    """An open checkpoint or snapshot.

    Attributes:
        index: The `info` that was saved, and the description of each item under ``"items"``.
    """

    def __init__(self, path: Path, index_bytes: bytes) -> None:
        self.path = path
        self.index: dict[str, Any] = json.loads(index_bytes)
        msgspec.convert(self.index, _IndexSchema)

    def load(self, name: str) -> PyTree:
        """Return an item, as nested dicts and lists."""
        items = self.index["items"]
        if name not in items:
            raise RunFolderError(f"{self.path} has no {name!r}, only {list(items)}")
        return serialisation.decode_tree(items[name], functools.partial(self.read_array, name))

    def read_array(self, name: str, leaf_index: int) -> np.ndarray:
        """Return one stored array of the item `name`. Each file format implements this."""
        raise NotImplementedError


class _NpzArchive(Archive):
    def __init__(self, path: Path, members: zipfile.ZipFile) -> None:
        super().__init__(path, members.read(_INDEX_MEMBER))
        self._members = members

    def read_array(self, name: str, leaf_index: int) -> np.ndarray:
        items = self.index["items"]
        with self._members.open(_get_member_name(items, name, leaf_index)) as member:
            array: np.ndarray = np.lib.format.read_array(member, allow_pickle=False)
        dtype_name = items[name]["leaves"][leaf_index]["dtype"]
        return array if array.dtype.name == dtype_name else array.view(dtype_name)


def write_archive(
    path: os.PathLike[str], info: Mapping[str, Any], items: Mapping[str, PyTree]
) -> None:
    """Write `items` and the JSON entries `info`. Replace `path` only after verifying the file."""
    with open_atomically(path) as file:
        _write_members(file, info, items)
        file.flush()
        try:
            _verify_members(Path(path), file)
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise OSError(f"it does not read back ({error})") from error


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    """Open `path`, inside `report_read_errors`. The archive stays readable if it is deleted."""
    with open_regular_file(path) as file, zipfile.ZipFile(file) as members:
        yield _NpzArchive(path, members)


def open_regular_file(path: Path) -> BinaryIO:
    """Open `path` for reading, unless it is a pipe or a device, on which a read may never end."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing")
    return path.open("rb")


@contextlib.contextmanager
def report_read_errors(path: Path, advice: str) -> Iterator[None]:
    """Raise any failure to read the checkpoint or snapshot at `path` as a `RunFolderError`."""
    try:
        yield
    except RunFolderError:
        raise
    except Exception as error:  # Corrupt input fails in many ways in zipfile, NumPy and JAX.
        if not path.exists():
            raise MissingArchiveError(f"{path} does not exist") from error
        if isinstance(error, PermissionError | MemoryError):
            raise RunFolderError(f"cannot read {path}: {error!r}") from error
        # tensorstore appends its source locations and its full spec to each message.
        cause = str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0]
        raise RunFolderError(f"{path} is corrupt ({cause}); {advice}") from error


def _write_members(file: BinaryIO, info: Mapping[str, Any], items: Mapping[str, PyTree]) -> None:
    descriptions = {}
    with zipfile.ZipFile(file, "w") as members:
        for name, tree in items.items():
            descriptions[name], arrays = serialisation.encode_tree(tree)
            for leaf_index, array in arrays.items():
                # The .npy format cannot name an extension dtype, so it is stored as raw bytes.
                is_extension = array.dtype.isbuiltin == _EXTENSION_DTYPE
                stored_array = array.view(f"V{array.itemsize}") if is_extension else array
                member_name = _get_member_name(items, name, leaf_index)
                with members.open(member_name, "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, stored_array, allow_pickle=False)
        members.writestr(_INDEX_MEMBER, json.dumps({**info, "items": descriptions}))


def _verify_members(path: Path, file: BinaryIO) -> None:
    with zipfile.ZipFile(file) as members:
        archive = _NpzArchive(path, members)
        for name, description in archive.index["items"].items():
            serialisation.verify_arrays(description, functools.partial(archive.read_array, name))


def _get_member_name(items: Mapping[str, Any], name: str, leaf_index: int) -> str:
    item_index = list(items).index(name)
    return f"{item_index}/{leaf_index}.npy"
