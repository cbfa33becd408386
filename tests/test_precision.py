"""The core in half precision, and with 64-bit types enabled."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rlkit import Policy, losses, minibatches, networks, optim, returns, targets, testing


def test_a_float16_mean_does_not_overflow():
    values = np.full(70_000, 300, np.float16)
    assert jax.jit(losses.masked_mean)(values, values > 0) == pytest.approx(300, rel=1e-4)


def test_a_float16_squared_error_does_not_overflow():
    assert jax.jit(losses.value_loss)(np.float16([300]), np.float16([0])) == 90_000


@pytest.mark.parametrize("mode", ["global", "local"])
def test_a_float16_gradient_norm_does_not_overflow(mode):
    clipped, _ = jax.jit(optim.clip(mode, 5).update)(np.float16([300, 400]), optax.EmptyState())
    assert (clipped.tolist(), clipped.dtype) == ([3, 4], np.float16)


def test_a_bfloat16_target_keeps_a_small_reward():
    q, reward, discount = (jnp.array(x, jnp.bfloat16) for x in ([[512]], [1], [1]))
    assert jax.jit(losses.q_learning_loss)(q, np.array([0]), reward, discount, q) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("torso", "obs_shape"),
    [
        (networks.Recurrent(networks.Mlp((4,), layer_norm=True), 4), (5,)),
        (networks.Bayesian(subtract_background=True), (1, 20, 20)),
        (networks.Lstm(window=2), (1, 8, 8)),
    ],
)
def test_an_update_with_64_bit_types_keeps_every_dtype(torso, obs_shape):
    network = networks.QNetwork(torso, 3, dueling=True, noisy=True)
    optimiser = optax.chain(optim.clip("global"), optim.rmsprop(1e-3), optim.anneal(lambda _: 1.0))

    def compute_loss(params, batch, *, state, key):
        obs, first, action, target = batch
        q, _ = network.apply(params, obs, state, first, rngs={"dropout": key})
        return losses.huber_loss(losses.action_value(q, action), target), {}

    def update(learner, target, rollout):
        params, _, key = learner
        state = jax.vmap(lambda x: network.initial_state(x.shape))(rollout.next_obs)
        action, _ = Policy(network, params)(key, rollout.next_obs, state)
        return_args = rollout.reward, rollout.discount(0.9), rollout.reward, rollout.truncated
        value_target = returns.lambda_returns(*return_args, rollout.valid, lambda_=0.9)
        batch = rollout.obs, rollout.first, rollout.action, value_target
        options = {"valid": rollout.valid, "step": 0, "epochs": 1, "minibatches": 2, "state": state}
        learner, _ = minibatches.train_epochs(compute_loss, optimiser, learner, batch, **options)
        return learner, targets.polyak_update(target, learner[0], tau=np.float64(0.1)), action

    with jax.enable_x64():
        key = jax.random.key(0)
        rollout = testing.rollout(obs_shape=obs_shape)
        params = jax.jit(network.init)(key, rollout.next_obs)
        initial_states = (params, optimiser.init(params), key), targets.init(params)
        *updated_states, action = jax.jit(update)(*initial_states, rollout)
    actual_dtypes = [leaf.dtype for leaf in jax.tree.leaves(updated_states)]
    assert actual_dtypes == [leaf.dtype for leaf in jax.tree.leaves(initial_states)]
    assert all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(updated_states[0][0]))
    assert set(np.asarray(action).tolist()) <= {0, 1, 2}
