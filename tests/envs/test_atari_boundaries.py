"""Episode boundaries and life losses in Atari games, on real emulators."""

import numpy as np
import pytest
from step_helpers import stack_steps

from rlkit import envs

NOOP, FIRE = 0, 1


def parametrize_backends(default):
    """Parametrise over every backend, of which only `default` is outside the slow suite."""
    backends = [
        pytest.param(backend, marks=() if backend == default else pytest.mark.slow)
        for backend in ("envpool", "ale", "gymnasium")
    ]
    return pytest.mark.parametrize("backend", backends)


def repeat_action(pool, action, step_count):
    """Reset `pool`, apply `action` `step_count` times, and return a time-major `Step`."""
    with pool:
        pool.reset()
        steps = [pool.step(np.full(pool.num_envs, action)) for _ in range(step_count)]
    return stack_steps(steps)


@parametrize_backends(default="ale")
@pytest.mark.parametrize("frame_skip", [4, pytest.param(1, marks=pytest.mark.slow)])
def test_final_observation_at_time_limit_has_last_frame(backend, frame_skip):
    step_count = 100 // frame_skip
    options = {"noop_max": 0, "frame_skip": frame_skip}
    unlimited = envs.make("Pong", 1, backend="gymnasium", **options)
    expected = repeat_action(unlimited, 2, step_count).obs[-1]
    pool = envs.make("Pong", 1, backend=backend, max_frames=100, **options)
    steps = repeat_action(pool, 2, step_count)
    assert steps.truncated[-1]
    assert abs(steps.obs[-1].astype(int) - expected).max() <= 1


@parametrize_backends(default="envpool")
def test_noop_episode_ends_with_fire_after_life_loss(backend):
    options = {"episodic_life": True, "fire_after_life_loss": True}
    steps = repeat_action(envs.make("Breakout", 1, backend=backend, **options), NOOP, 140)
    assert steps.game_over.sum() == 1
    end = steps.game_over.argmax()
    boundaries = np.flatnonzero(steps.terminated[: end + 1])
    assert len(boundaries) == 5
    np.testing.assert_array_equal(np.flatnonzero(~steps.valid[: end + 2]), boundaries + 1)
    assert steps.action[boundaries[:-1] + 1, 0].tolist() == [FIRE] * 4
    assert not steps.elapsed[~steps.valid].any()
    assert steps.length[end] == end + 1


@parametrize_backends(default="ale")
def test_fire_reset_launches_every_ball_under_sticky_actions(backend):
    # A ball that is launched is lost within 40 no-op steps, and otherwise never.
    options = {"sticky_actions": 0.5, "episodic_life": True, "max_frames": 4 * 40, "frame_size": 8}
    steps = repeat_action(envs.make("Breakout", 2, backend=backend, **options), NOOP, 4 * 41)
    lost_lives = steps.terminated.reshape(4, 41, 2).sum(axis=1)
    assert lost_lives.tolist() == [[1, 1]] * 4
    assert np.flatnonzero(steps.truncated[:, 0]).tolist() == [39, 80, 121, 162]
    assert np.flatnonzero(~steps.valid[:, 0]).tolist() == [40, 81, 122, 163]


@parametrize_backends(default=None)
def test_fire_after_life_loss_survives_sticky_actions(backend):
    options = {"sticky_actions": 0.75, "episodic_life": True, "fire_after_life_loss": True}
    steps = repeat_action(envs.make("Breakout", 12, backend=backend, **options), NOOP, 140)
    assert steps.game_over.any(axis=0).all()
