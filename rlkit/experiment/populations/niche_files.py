"""JSON files that export a run's niches, for other programs and for `--start-from`.

- ``niches/NAME.env.json``: a niche's config and seed.
- ``niches/NAME.best.json``: [parameters, score] of its best agent.
- ``niches.json``: the manifest, which lists the active niches.
- ``lineage.json``: all `Niche` and `Transfer` records.
"""

import contextlib
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from rlkit.errors import ConfigError
from rlkit.evolution import NicheConfig, PoetState
from rlkit.experiment.flags.numbers import Seed, parse_number
from rlkit.runs import serialisation
from rlkit.runs.files import make_directory, write_atomically
from rlkit.runs.json_files import read_json

_MANIFEST_FILENAME = "niches.json"
_MAX_PARAMS_BYTES = 2**30


def serialise_lineage(state: PoetState) -> dict[str, Any]:
    """Return every field of `state` except the arrays, as JSON-compatible values."""
    return {
        "seed": state.seed,
        "iteration": state.iteration,
        "niches": [niche._asdict() for niche in state.niches],
        "transfers": [transfer._asdict() for transfer in state.transfers],
    }


def write_state(run_directory: Path, state: PoetState, previous_state: PoetState | None) -> None:
    """Write the files that changed since `previous_state` was written. Each write is atomic."""
    make_directory(run_directory / "niches")
    previous_niches = previous_state.niches if previous_state else ()
    for index, (niche, params) in enumerate(zip(state.niches, state.champions, strict=True)):
        is_new = index >= len(previous_niches)
        if is_new:
            environment = {"config": niche.config, "seed": niche.seed}
            _write_json(_get_environment_path(run_directory, index), environment)
        if is_new or previous_niches[index].best_score != niche.best_score:
            best_agent = [_serialise_params(params), niche.best_score]
            _write_json(get_params_path(run_directory, index), best_agent, indent=None)
    _write_json(run_directory / "lineage.json", serialise_lineage(state))
    relative_paths = {index: get_params_path(Path(), index).as_posix() for index in state.agents}
    manifest = {"path": ".", "exp_name": "", "niches": relative_paths}
    _write_json(run_directory / _MANIFEST_FILENAME, manifest)


def get_params_path(run_directory: Path, name: int | str) -> Path:
    """Return the path of the file with the best parameters of niche `name`."""
    return run_directory / "niches" / f"{name}.best.json"


def read_manifest(path: Path) -> tuple[Path, dict[str, Path]]:
    """Read a manifest file, or the manifest in the directory `path`.

    Returns:
        The run directory that it refers to, and each niche's parameter file by name.
    """
    path = path.expanduser()
    if path.is_dir():
        path /= _MANIFEST_FILENAME
    with _open_json(path) as manifest:
        if not isinstance(manifest, dict) or manifest.keys() != {"path", "exp_name", "niches"}:
            raise ValueError("expected an object with the keys path, exp_name and niches")
        niches = manifest["niches"]
        if not isinstance(niches, dict) or not niches:
            raise ValueError("niches must map at least one name to a parameter file")
        for name in niches:
            if not re.fullmatch(r"[^/\\]+", name):
                raise ValueError(f"a niche's name must not be a path, got {name!r}")
        parent_directory = _resolve_path(manifest["path"], path.parent)
        params_paths = {name: _resolve_path(file, path.parent) for name, file in niches.items()}
        return _resolve_path(manifest["exp_name"], parent_directory), params_paths


def read_environment(
    run_directory: Path, name: int | str, template: NicheConfig
) -> tuple[NicheConfig, int]:
    """Read a niche's config, which must have the keys of `template`, and its seed."""
    with _open_json(_get_environment_path(run_directory, name)) as saved:
        if not isinstance(saved, dict) or saved.keys() != {"config", "seed"}:
            raise ValueError("expected an object with the keys config and seed")
        config = saved["config"]
        if not isinstance(config, dict) or config.keys() != template.keys():
            raise ValueError(f"in this domain, config must have the keys {', '.join(template)}")
        for key, value in config.items():
            if type(value) not in (int, float) or not math.isfinite(value):
                raise ValueError(f"{key} must be a finite number, got {value!r}")
        try:
            seed = parse_number(Seed, str(saved["seed"]))
        except ValueError as error:
            raise ValueError(f"seed {error}") from None
        return {key: config[key] for key in template}, seed


def read_params(path: Path, template: PyTree) -> PyTree:
    """Read the parameters from a [parameters, score] file. They must match `template`'s shapes."""
    with _open_json(path, _MAX_PARAMS_BYTES) as saved:
        if not (isinstance(saved, list) and saved and isinstance(saved[0], dict)):
            raise ValueError("expected [parameters, score], where parameters maps names to arrays")
        arrays = {name: np.array(value, np.float32) for name, value in saved[0].items()}
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise ValueError(f"{name} is not finite")
    return serialisation.restore_structure(arrays, template, str(path))


def _serialise_params(params: PyTree) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf).tolist()
        for path, leaf in jax.tree.leaves_with_path(params)
    }


def _get_environment_path(run_directory: Path, name: int | str) -> Path:
    return run_directory / "niches" / f"{name}.env.json"


def _resolve_path(value: object, base_directory: Path) -> Path:
    if not isinstance(value, str):
        raise ValueError(f"a path must be a string, got {value!r}")
    return base_directory / Path(value).expanduser()


@contextlib.contextmanager
def _open_json(path: Path, max_bytes: int = 2**20) -> Iterator[Any]:
    """Yield the parsed file. Errors, including the block's, become a `ConfigError` naming it."""
    try:
        yield read_json(path, max_bytes=max_bytes)
    except (OSError, TypeError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(f"cannot read {path}: {cause}") from error


def _write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    text = json.dumps(value, indent=indent, allow_nan=False) + "\n"
    write_atomically(path, text.encode())
