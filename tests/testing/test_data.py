import jax
import numpy as np
import pytest

import rlkit
from rlkit import testing


@pytest.mark.parametrize("seed", range(5))
def test_synthetic_rollout_follows_collector_conventions(seed):
    rollout = jax.device_get(testing.rollout(seed, length=20))
    done = rollout.game_over
    valid = rollout.valid
    np.testing.assert_array_equal(valid[1:], ~done[:-1])
    first = np.concatenate([rollout.first[1:], rollout.next_first[None]])
    np.testing.assert_array_equal(first, ~valid | (rollout.terminated & ~done))
    assert not (rollout.terminated & rollout.truncated).any()
    assert not rollout.reward[~valid].any()
    for boundary_mask in (rollout.terminated & done, rollout.terminated & ~done, rollout.truncated):
        assert boundary_mask[0].any()


def test_synthetic_data_has_shapes_and_dtypes_of_real_data():
    def policy(params, key, obs):
        return jax.numpy.zeros(len(obs), int), None

    with rlkit.Collector(rlkit.envs.make("PixelCatch-v0", 4), policy, length=6) as collect:
        collected_rollout, _ = collect(None, jax.random.key(0))
    rollout = testing.rollout(obs_shape=(1, 36, 36))
    assert jax.tree.map(jax.typeof, rollout) == jax.tree.map(jax.typeof, collected_rollout)

    buffer = rlkit.replay.init(rlkit.replay.layout(200, 4, (1, 36, 36), np.uint8, stack=1))

    def add_and_sample(buffer):
        buffer = rlkit.replay.add(buffer, rollout, rollout.discount(0.9))
        return rlkit.replay.sample(buffer, jax.random.key(0), 8)

    synthetic_batch = testing.replay_batch(obs_shape=(1, 36, 36))
    sampled_batch = jax.eval_shape(add_and_sample, buffer)
    for actual, expected in zip(synthetic_batch, sampled_batch, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)


def test_seed_determines_loss_inputs():
    inputs, same_seed_inputs, other_seed_inputs = (testing.loss_inputs(seed) for seed in (1, 1, 2))
    assert all((inputs[name] == same_seed_inputs[name]).all() for name in inputs)
    assert (inputs["q"] != other_seed_inputs["q"]).all()
    assert 0 < (inputs["discount"] == 0).sum() < inputs["valid"].sum() < 8
