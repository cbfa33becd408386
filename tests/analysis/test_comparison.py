import numpy as np
import pytest
from run_fixtures import write_run
from scipy.stats import trim_mean

from rlkit.analysis.comparison import compare

RANDOM_AND_HUMAN_SCORES = {"Pong": (-20.7, 14.6), "Breakout": (1.7, 30.5), "Freeway": (0, 29.6)}


def write_games(root, normalised, steps=(10, 20), **flags):
    """Write runs that go from the random score to `normalised[game][seed]`."""
    run_directories = []
    for game, final_scores in normalised.items():
        random, human = RANDOM_AND_HUMAN_SCORES.get(game, (0, 1))
        for seed, final in enumerate(final_scores):
            lines = zip(steps, (random, random + final * (human - random)), strict=True)
            run_directories.append(
                write_run(root / f"{game}-{seed}", lines, game, seed=seed, **flags)
            )
    return run_directories


def test_band_covers_only_what_every_seed_reached(tmp_path):
    short = write_run(tmp_path / "short", [(10, 0), (30, 4)], seed=0)
    long = write_run(tmp_path / "long", [(20, 10), (40, 20), (90, 1000)], seed=1)
    comparison = compare([short, long], smoothing=0)
    (band,) = comparison.panels[0].bands.values()
    assert (band.x.tolist(), band.centre.tolist()) == ([20, 30], [6, 9.5])
    assert band.spread.tolist() == [[2, 4], [10, 15]]
    assert "30 steps  9.5          4 to 15 (range of seeds)" in str(comparison)
    assert comparison.notes == [
        f"{short} ends its band and the final values at step 30; another run reaches 90"
    ]


def test_every_axis_shows_the_same_episode_weighted_mean(tmp_path):
    run = write_run(tmp_path / "run", [(80, 50), (95, 0, 9), (97, None, 0), (100, 10, 1)])
    panels = compare(str(run), x=["steps", "frames", "seconds", "steps"]).panels
    bands = [panel.bands["all runs"] for panel in panels]
    assert [(b.x[-1], b.centre[-1], b.spread) for b in bands] == [
        (end, 1, None) for end in (100, 400, 10)
    ]


def test_last_line_at_a_repeated_step_is_used(tmp_path):
    run = write_run(tmp_path / "run", [(10, 1), (20, 2), (20, 4)])
    assert compare(run).panels[0].bands["all runs"].centre.tolist() == [1, 3]


def test_repeated_or_copied_directory_counts_once(tmp_path):
    run, copy = (write_run(tmp_path / name, [(10, 1)], seed=0) for name in ("run", "copy"))
    (tmp_path / "link").symlink_to(run)
    comparison = compare([run, f"{run}/", copy / ".." / "run", tmp_path / "link"])
    assert (len(comparison.groups[0].curves), comparison.notes) == (1, [])
    comparison = compare([run, copy])
    assert len(comparison.panels[0].bands["all runs"].runs) == 1
    assert comparison.notes == [f"{run} is a copy of {copy}; it is excluded"]


def test_longest_run_of_a_repeated_seed_is_used_unless_labels_differ(tmp_path):
    short = write_run(tmp_path / "short", [(10, 100)], seed=0)
    long = write_run(tmp_path / "long", [(10, 1), (20, 1)], seed=0)
    other = write_run(tmp_path / "other", [(10, 3), (20, 3)], seed=1)
    comparison = compare([short, long, other])
    assert comparison.panels[0].bands["all runs"].centre.tolist() == [2, 2]
    assert f"{short} repeats seed 0 of {long}" in comparison.notes[0]
    bands = compare([short, long, other], labels=["mine", "ppo", "ppo"]).panels[0].bands
    assert {label: band.centre[0] for label, band in bands.items()} == {"mine": 100, "ppo": 2}


@pytest.mark.parametrize("lines", [[(10, None, 0)], []], ids=["no episode", "no line"])
def test_run_without_scores_is_excluded_with_a_note(tmp_path, lines):
    no_data = write_run(tmp_path / "no_data", lines, lag=0)
    others = [write_run(tmp_path / str(seed), [(10, seed)], seed=seed, lag=1) for seed in (1, 2)]
    comparison = compare([no_data, *others], labels=["a", "b"])
    assert {k: band.centre.tolist() for k, band in comparison.panels[0].bands.items()} == {
        "b": [1.5]
    }
    assert [group.label for group in comparison.groups] == ["b"]
    assert str(no_data) in comparison.notes[0]


def test_final_scores_are_at_a_step_that_every_config_reached(tmp_path):
    stalled = [(10_000, 1), (24_016, 3), (30_000, None, 0)]
    # More lines than a band has points, with a peak that resampling would miss.
    dense = [(step, 50 * (step == 24_016)) for step in range(6, 29_131, 10)]
    runs = [
        write_run(tmp_path / "a0", stalled, seed=0, lag=0),
        write_run(tmp_path / "a1", [(10_000, 5), (30_000, 5)], seed=1, lag=0),
        write_run(tmp_path / "b0", dense, seed=0, lag=1),
    ]
    rows = [line.split()[1:6] for line in str(compare(runs, smoothing=0)).splitlines()[1:3]]
    assert rows == [["lag=0", "2", "24,016", "steps", "4"], ["lag=1", "1", "24,016", "steps", "50"]]


def test_runs_with_another_time_limit_are_not_normalised(tmp_path):
    final_scores = {"Pong": [1], "Breakout": [1]}
    standard = write_games(tmp_path / "a", final_scores)
    limited = write_games(tmp_path / "b", final_scores, atari={"max_frames": 400})
    assert list(compare(standard + limited).panels[-1].bands) == ["max_frames=108000"]
    comparison = compare(limited)
    assert not any(panel.aggregate for panel in comparison.panels)
    assert "baselines do not apply" in comparison.notes[0]


def test_aggregate_is_the_iqm_of_normalised_scores_in_any_order(tmp_path):
    final_scores = np.random.default_rng(0).uniform(0, 2, (3, 4))
    run_directories = write_games(
        tmp_path, dict(zip(RANDOM_AND_HUMAN_SCORES, final_scores, strict=True))
    )
    comparison = compare(run_directories)
    assert [p.title for p in comparison.panels] == ["Breakout", "Freeway", "Pong", "IQM of 3 games"]
    band = comparison.panels[-1].bands["all runs"]
    np.testing.assert_allclose(band.centre, [0, trim_mean(final_scores.ravel(), 0.25)])
    assert (
        final_scores.min()
        < band.spread[0, -1]
        < band.centre[-1]
        < band.spread[1, -1]
        < final_scores.max()
    )
    assert (
        str(compare(run_directories[::-1]))
        == str(comparison)
        != str(compare(run_directories, seed=1))
    )
    assert not any(panel.aggregate for panel in compare(run_directories, metric="games").panels)


def test_configs_are_aggregated_over_the_same_games(tmp_path):
    run_directories = [
        *write_games(tmp_path / "a", {"Pong": [1], "Breakout": [2], "Freeway": [9]}, lag=0),
        *write_games(tmp_path / "b", {"Pong": [3, 3], "Breakout": [5], "Carnival": [9]}, lag=1),
        *write_games(tmp_path / "c", {"Pong": [7]}, lag=2),
    ]
    comparison = compare(run_directories)
    bands = comparison.panels[-1].bands
    final_scores = {label: band.centre[-1] for label, band in bands.items()}
    assert final_scores == pytest.approx({"lag=0": 1.5, "lag=1": 4})
    assert bands["lag=0"].spread is bands["lag=1"].spread is None
    expected = (
        "Carnival, Freeway",
        "'lag=0' has no interval",
        "one seed of Breakout",
        "excludes 'lag=2'",
    )
    assert all(fragment in note for fragment, note in zip(expected, comparison.notes, strict=True))


def test_configs_without_common_games_have_no_aggregate(tmp_path):
    first = write_games(tmp_path / "a", {"Pong": [1], "Breakout": [1]}, lag=0)
    second = write_games(tmp_path / "b", {"Pong": [1], "Freeway": [1]}, lag=1)
    comparison = compare(first + second)
    assert not any(panel.aggregate for panel in comparison.panels)
    assert "fewer than two games in common" in str(comparison)


def test_runs_that_never_overlap_have_no_final_value(tmp_path):
    early = write_games(tmp_path, {"Pong": [1, 2]})
    late = write_games(tmp_path, {"Breakout": [1, 2]}, steps=(30, 40))
    comparison = compare(early + late)
    assert comparison.panels[-1].bands["all runs"].spread.shape == (2, 0)
    assert "no steps in common" in str(comparison)
