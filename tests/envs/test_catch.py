import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rlkit import envs


def test_passes_gymnasium_env_checker():
    check_env(gymnasium.make("PixelCatch-v0").unwrapped)


def test_tracking_policy_scores_ten_and_noop_policy_scores_at_chance():
    is_tracking = np.arange(100) < 20
    with envs.make("PixelCatch-v0", 100) as batch:
        obs = batch.reset()
        for _ in range(80):
            ball_column = obs[:, 0, :-4].max(1).argmax(-1)
            paddle_column = obs[:, 0, -1].argmax(-1)
            step = batch.step(1 + np.sign(ball_column - paddle_column) * is_tracking)
            obs = step.obs
    assert step.truncated.all()
    assert (step.score[:20] == 10).all()
    assert step.score[20:].mean() == pytest.approx(10 / 9, abs=0.3)
