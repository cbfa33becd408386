import pytest

from rlkit.envs import Atari, Protocol
from rlkit.envs.names import get_rom_ids
from rlkit.evaluation.baselines import BASELINES, human_normalised


def test_baselines_cover_57_atari_titles_with_human_above_random():
    assert len(BASELINES) == 57
    assert BASELINES.keys() <= get_rom_ids().keys()
    assert all(human > random for random, human in BASELINES.values())


@pytest.mark.parametrize(
    ("game", "score", "expected"),
    [
        ("Pong", -20.7, 0),
        ("Pong", 14.6, 1),
        ("Breakout", 59.3, 2),
        ("Skiing", -29859.3, -1),
        ("SpaceInvaders", 908.35, 0.5),
        ("UpNDown", 11693.2, 1),
    ],
)
def test_random_is_zero_and_human_is_one(game, score, expected):
    assert human_normalised(game, score) == pytest.approx(expected)


@pytest.mark.parametrize("game", ["CartPole-v1", "Carnival", "pong"])
def test_other_names_have_no_normalised_score(game):
    assert human_normalised(game, 10) is None


@pytest.mark.parametrize(
    ("atari", "expected"),
    [
        (Atari(), 1),
        (Atari(sticky_actions=0.25, noop_max=0, full_action_set=True), 1),
        (Atari(max_frames=18_000), None),
        (Atari(max_frames=400_000), None),
        (Atari(noop_max=1000), None),
        (None, None),  # A user's environment that is registered as Pong.
    ],
)
def test_baselines_require_matching_time_limit_and_noop_max(atari, expected):
    assert human_normalised(Protocol("Pong", "envpool", atari=atari), 14.6) == expected
