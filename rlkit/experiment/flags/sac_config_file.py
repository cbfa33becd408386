"""Reads the JSON config file of the original robust SAC implementation, for `--config`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlkit.experiment.flags.numbers import Count, Fraction, Natural, Positive, Seed, parse_number
from rlkit.runs.json_files import read_json


class _Flag(NamedTuple):
    name: str
    number_type: Any


_MAX_FILE_BYTES = 2**20
_FLAGS_BY_SECTION = {
    "env_parameters": {
        "screen_size": _Flag("frame_size", Count),
        "frame_skip": _Flag("frame_skip", Count),
        "seed_value": _Flag("seed", Seed),
    },
    "training_parameters": {
        "n_episodes": _Flag("max_games", Count),
        "n_steps": _Flag("steps", Count),
        "batch_size": _Flag("batch_size", Count),
        "t_tot_cut": _Flag("max_frames", Count),
        "memory_size": _Flag("buffer_size", Count),
        "train_start": _Flag("learning_starts", Natural),
        "reg_train_start": _Flag("reg_start", Natural),
    },
    "agent_parameters": {
        "gamma": _Flag("gamma", Fraction),
        "lr_Q": _Flag("learning_rate", Positive),
        "lr_pi": _Flag("actor_learning_rate", Positive),
        "lr_alpha": _Flag("temperature_learning_rate", Positive),
        "tau": _Flag("tau", Fraction),
        "h_dim": _Flag("critic_width", Count),
        "h_mu_dim": _Flag("actor_width", Count),
        "alpha": _Flag("temperature", Positive),
        "entropy_rate": _Flag("entropy_share", Fraction),
    },
}


def read_sac_config(path: Path) -> dict[str, Any]:
    """Return the file's values by flag name. `max_frames` is still in agent steps.

    Raises:
        OSError: The file cannot be read.
        ValueError: It is not JSON, or has an unknown key or an invalid value.
    """
    sections = read_json(path, max_bytes=_MAX_FILE_BYTES)
    _check_keys(sections, ["configId", *_FLAGS_BY_SECTION], "the file")
    values = {}
    for section_name, flags in _FLAGS_BY_SECTION.items():
        section = sections.get(section_name, {})
        _check_keys(section, list(flags), section_name)
        for key, value in section.items():
            values[flags[key].name] = _parse_value(flags[key], value, f"{section_name}.{key}")
    return values


def _parse_value(flag: _Flag, value: Any, location: str) -> Any:
    accepts_auto = flag.name == "temperature"
    if accepts_auto and str(value).strip().lower() == "auto":
        return None
    try:
        return parse_number(flag.number_type, str(value))
    except ValueError as error:
        alternative = ' (or "auto")' if accepts_auto else ""
        raise ValueError(f"{location} {error}{alternative}") from None


def _check_keys(section: Any, valid_keys: Sequence[str], location: str) -> None:
    key_list = ", ".join(valid_keys)
    if not isinstance(section, dict):
        raise ValueError(f"{location} must be a JSON object with keys from {key_list}")
    for key in section:
        if key not in valid_keys:
            raise ValueError(f"unknown key {key!r} in {location}; the valid keys are {key_list}")
