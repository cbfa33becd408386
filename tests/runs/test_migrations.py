"""Format 1 configs are upgraded on read, and keep the behaviour that they were trained with."""

import json
from pathlib import Path

import pytest

from rlkit.errors import RunFolderError
from rlkit.runs import config as config_file

FORMAT_1 = Path(__file__).parents[1] / "format_1"


def read_modified(name, run_directory, **changes):
    """Read a fixture's config, with `changes` merged into its sections."""
    saved = json.loads((FORMAT_1 / name / "config.json").read_bytes())
    for section, values in changes.items():
        saved[section] = saved[section] | values if isinstance(values, dict) else values
    (run_directory / "config.json").write_text(json.dumps(saved))
    return config_file.read_config(run_directory)


def test_format_1_gains_the_entries_of_format_2():
    saved = config_file.read_config(FORMAT_1 / "ppo")
    assert (saved["format_version"], saved["script"], saved["network"]) == (2, None, None)
    assert {"steps", "num_threads", "env"} <= set(saved["may_change"])
    assert not {"seed", "gamma", "anneal_steps"} & set(saved["may_change"])


@pytest.mark.parametrize(
    ("changes", "is_cropped"),
    [
        ({}, True),
        ({"versions": {"envpool": "1.4.0"}}, False),
        ({"protocol": {"backend": "ale"}}, False),
        ({"protocol": {"env": "Pong"}}, False),
    ],
)
def test_atari_run_keeps_its_screen_and_its_life_loss_behaviour(changes, is_cropped, tmp_path):
    saved = read_modified("ppo_atari", tmp_path, **changes)
    for section in (saved["flags"], saved["protocol"]["atari"]):
        assert (section["crop_screen"], section["fire_after_life_loss"]) == (is_cropped, False)


@pytest.mark.parametrize(
    ("game", "old_name", "new_name"),
    [("Blackjack", "blackjack", "Blackjack-v5"), ("Tetris", "Tetris-v0", "Tetris-v4")],
)
def test_ambiguous_env_name_still_resolves_to_the_atari_game(game, old_name, new_name, tmp_path):
    saved = read_modified("ppo_atari", tmp_path, flags={"env": old_name}, protocol={"env": game})
    assert saved["flags"]["env"] == new_name


@pytest.mark.parametrize(("reg_start", "expected"), [(None, 0.01), (100, 1.0)])
def test_regulariser_weight_is_kept_where_it_was_used(reg_start, expected, tmp_path):
    saved = read_modified("sac", tmp_path, flags={"reg_start": reg_start})
    assert saved["flags"]["reg_weight"] == expected


def test_poet_run_from_another_runs_niche_gets_that_niches_weights(tmp_path):
    names = "residential", "commercial", "industrial", "traffic", "plants", "approval"
    niche = {"config": dict(zip(names, range(6), strict=True)), "seed": 0}
    (tmp_path / "niches").mkdir()
    (tmp_path / "niches" / "0.env.json").write_text(json.dumps(niche))
    saved = read_modified("poet", tmp_path, flags={"start_from": "other"})
    assert config_file.parse_protocol(saved, tmp_path).city.weights == (0, 1, 2, 3, 4, 5)


@pytest.mark.parametrize(
    "changes",
    [{"format_version": "1"}, {"format_version": 0}, {"protocol": [1]}, {"versions": 3}],
    ids=str,
)
def test_corrupt_entry_is_named_with_its_file(changes, tmp_path):
    with pytest.raises(RunFolderError, match=r"config\.json is corrupt"):
        read_modified("ppo_atari", tmp_path, **changes)
