"""Reads the checkpoints of format 1, in which orbax wrote each array as a zarr directory."""

from pathlib import Path

import numpy as np

from rlkit.runs.archives import Archive, open_regular_file


class ZarrArchive(Archive):
    """A format 1 checkpoint directory."""

    def __init__(self, path: Path) -> None:
        with open_regular_file(path / "index" / "metadata") as file:
            super().__init__(path, file.read())

    def read_array(self, name: str, leaf_index: int) -> np.ndarray:
        import tensorstore  # Only format 1 needs it.

        # With an in-memory copy, tensorstore can neither reinterpret a path nor open another one.
        context = tensorstore.Context({"data_copy_concurrency": {"limit": 1}})
        store = tensorstore.KvStore.open("memory://", context=context).result()
        for path in (self.path / name / str(leaf_index)).iterdir():
            if path.is_file():
                store.write(path.name, path.read_bytes()).result()
        specification = {"driver": "zarr", "kvstore": "memory://"}
        array = tensorstore.open(specification, context=context, read=True).result()
        return np.asarray(array.read().result())
