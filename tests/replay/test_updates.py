"""The number of updates, and the step and key that each receives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlkit import replay, testing
from rlkit.errors import ConfigError


def increment_count(update_count, batch, key, step):
    return update_count + 1, {"step": step}, batch.reward


@pytest.fixture(scope="module")
def store_and_learn():
    return replay.make_updates(increment_count, batch_size=2)


@pytest.mark.parametrize(("rollout_steps", "steps_per_update"), [(8, 4), (384, 4), (39, 0.75)])
def test_update_count_depends_only_on_total_steps(store_and_learn, rollout_steps, steps_per_update):
    rollout = testing.rollout(num_envs=4, obs_shape=(5,))
    buffer = replay.init(replay.layout(100, 4, (5,), np.float32))
    total_count = jnp.zeros(())
    for start_step in range(0, 100, rollout_steps):
        end_step = start_step + rollout_steps
        count = replay.count_updates(
            start_step, end_step, learning_starts=20, steps_per_update=steps_per_update
        )
        total_count, buffer, metrics = store_and_learn(
            total_count,
            buffer,
            rollout,
            discount=rollout.discount(0.9),
            key=jax.random.key(0),
            count=count,
            span=(float(start_step), float(end_step)),
        )
        update_steps = np.linspace(start_step, end_step, count + 1)[1:]
        assert metrics == ({"step": pytest.approx(update_steps.mean())} if total_count else {})
    assert total_count == int((end_step - 20) / steps_per_update)


def test_count_updates_raises_for_non_positive_period():
    with pytest.raises(ConfigError, match="steps_per_update"):
        replay.count_updates(0, 8, learning_starts=0, steps_per_update=0)


def test_step_keys_differ_from_each_other_and_from_split_keys():
    key = jax.random.key(0)
    keys = [replay.fold_in_step(key, step) for step in (0, 1, 2**30, 2**32, 2**32 + 1)]
    for split_key in jax.random.split(key):
        keys += [split_key, *jax.random.split(split_key)]
    assert len({tuple(jax.random.key_data(key).tolist()) for key in keys}) == len(keys)
