import numpy as np
import pytest
from scipy.stats import sem, t, trim_mean

from rlkit.analysis.statistics import Line, align, bootstrap_interval, interquartile_mean, smooth
from rlkit.errors import ConfigError


@pytest.mark.parametrize(
    ("fraction", "expected"), [(0, [1, 5, 2, 8]), (0.5, [1, 5, 3, 4]), (1, [1, 2, 2, 20 / 7])]
)
def test_smoothing_weights_a_trailing_window(fraction, expected):
    step, value, games = np.array([[10.0, 20, 30, 40], [1, 5, 2, 8], [3, 1, 2, 1]])
    np.testing.assert_allclose(smooth(step, value, games, fraction), expected)


def test_smoothing_matches_a_loop_from_step_zero():
    value, games = np.random.default_rng(0).uniform(1, 9, (2, 200))
    windows = [[j for j in range(i + 1) if 10 * j > 7 * i or j == i] for i in range(200)]
    expected = [np.average(value[rows], weights=games[rows]) for rows in windows]
    np.testing.assert_allclose(smooth(np.arange(200.0), value, games, 0.3), expected)


def test_runs_are_aligned_only_where_all_have_data():
    early, late = Line(*np.array([[0, 4], [0, 8]])), Line(*np.array([[1, 3, 9], [5, 7, 1]]))
    x, y = align([early, late], 10)
    assert (x.tolist(), y.tolist()) == ([1, 3, 4], [[2, 6, 8], [5, 7, 6]])
    assert align([early, late], 2)[0].tolist() == [1, 4]
    assert align([early, Line(*np.array([[5, 6], [0, 0]]))], 10)[1].shape == (2, 0)


@pytest.mark.parametrize(("games", "seeds"), [(2, 1), (3, 1), (2, 2), (3, 3), (7, 2), (57, 5)])
def test_iqm_matches_scipy_trimmed_mean(games, seeds):
    scores = np.random.default_rng(0).lognormal(size=(games, seeds, 6)).round(1)
    expected = trim_mean(scores.reshape(-1, 6), 0.25)
    np.testing.assert_allclose(interquartile_mean(list(scores)), expected)


def test_games_have_equal_weight_regardless_of_seed_count():
    many, few = np.random.default_rng(0).normal(size=(6, 3)), np.array([[0.1] * 3, [3.0] * 3])
    expected = trim_mean(np.concatenate([many, few, few, few]), 0.25)
    np.testing.assert_allclose(interquartile_mean([many, few]), expected)


def sample_scores(distribution, game_count, shape):
    """Scores of shape ``[game_count, *shape]``, from games that are the same in every call."""
    locations, log_scales = np.random.default_rng(0).normal(size=(2, game_count, 1, 1))
    noise = np.random.default_rng(shape).normal(size=(game_count, *shape))
    return {
        "normal": noise,
        "shifted": locations + noise,
        "separated": locations + 0.1 * np.exp(log_scales) * noise,
        "lognormal": np.exp(noise),
        "scaled lognormal": np.exp(locations + 0.5 * noise),
        "bimodal": np.exp(0.5 * locations) * ((noise > -0.674) + 0.1 * noise),
    }[distribution]


def measure_coverage(distribution, game_count, seed_count, trial_count=1000):
    """Each point of a curve is an independent trial."""
    expected = trim_mean(sample_scores(distribution, game_count, (50_000, 1)).ravel(), 0.25)
    scores = sample_scores(distribution, game_count, (seed_count, trial_count))
    low, high = bootstrap_interval(list(scores), seed=0, resamples=400)
    return np.mean((low <= expected) & (expected <= high))


@pytest.mark.parametrize("distribution", ["normal", "separated", "scaled lognormal"])
@pytest.mark.parametrize(("game_count", "seed_count"), [(5, 2), (5, 3), (3, 10)])
def test_interval_covers_about_95_percent(distribution, game_count, seed_count):
    upper_limit = 0.995 if seed_count == 2 else 0.98
    assert 0.925 <= measure_coverage(distribution, game_count, seed_count) <= upper_limit


def test_interval_of_a_mean_matches_student_t():
    """With three runs nothing is trimmed, and with these the IQM is also unbiased."""
    scores = np.array([[1.0], [2], [3]])
    expected = t.interval(0.95, 2, loc=2, scale=sem(scores))
    np.testing.assert_allclose(
        bootstrap_interval([scores], seed=0, resamples=100_000), expected, atol=0.02
    )


def test_game_with_one_seed_gives_no_interval():
    assert np.isnan(bootstrap_interval([np.ones((1, 1)), np.eye(3, 1)], seed=0)).all()


def test_bootstrap_is_stratified_and_seeded():
    constant_scores = [np.zeros((4, 1)), np.ones((4, 1))]
    assert bootstrap_interval(constant_scores, seed=0).tolist() == [[0.5], [0.5]]
    scores = list(np.random.default_rng(0).normal(size=(5, 5, 2)))
    first, again, other = (bootstrap_interval(scores, seed=seed).tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_invalid_arguments_raise():
    with pytest.raises(ConfigError, match="smoothing"):
        smooth(*np.ones((3, 2)), 1.5)
    with pytest.raises(ConfigError, match="resamples"):
        bootstrap_interval([np.ones((2, 1))], seed=0, resamples=0)
