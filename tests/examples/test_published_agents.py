"""The updates of Rainbow, IQN, IMPALA and DrQ, against rlax and known fixed points."""

from functools import partial

import gymnasium
import jax
import numpy as np
import optax
import pytest
import rlax
from helpers import import_example, register_env, run_example
from random_params import sample_params

import rlkit
from rlkit import networks, targets, testing

pytestmark = [pytest.mark.integration, pytest.mark.filterwarnings("ignore:Rlax .* deprecated")]
KEY = jax.random.key(0)
assert_close = partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-4)


def run_update(script, config, network, batch):
    """Return the parameters and target parameters, and the metrics and errors of one update."""
    params = sample_params(network, batch.obs, std=0.5)
    target_params = jax.tree.map(np.negative, params)
    optimiser = optax.with_extra_args_support(optax.sgd(0.1))
    state = script.State(params, targets.init(target_params), optimiser.init(params), None)
    update = jax.jit(script.make_update(config, network, optimiser))
    _, metrics, error = update(state, batch, KEY, 1.0)
    return params, target_params, metrics, error


def test_rainbow_loss_and_priorities_match_rlax():
    rainbow = import_example("rainbow")
    config = rainbow.Config(env="CartPole-v1", noisy=False, widths=(4,), head_widths=(4,))
    network = config.make_q_network()
    batch = testing.replay_batch(size=16, obs_shape=(4,), num_actions=2)
    params, target_params, metrics, error = run_update(rainbow, config, network, batch)

    predict = jax.jit(partial(network.apply, method="predict_distribution"))
    next_outputs = predict(target_params, batch.next_obs)
    selection_q = predict(params, batch.next_obs).q
    assert (selection_q.argmax(-1) != next_outputs.q.argmax(-1)).any()
    atoms = np.tile(np.linspace(-10, 10, 51), (16, 1))
    expected = jax.jit(jax.vmap(rlax.categorical_double_q_learning))(
        atoms,
        predict(params, batch.obs).logits,
        batch.action,
        batch.reward,
        batch.discount,
        atoms,
        next_outputs.logits,
        selection_q,
    )
    assert_close(error, expected)
    assert_close(metrics["loss"], np.mean(batch.weight * expected))


def test_rainbow_without_noise_explores_epsilon_greedily():
    make_config = partial(import_example("rainbow").Config, env="CartPole-v1")
    assert make_config().epsilon_schedule()(0) == 0
    assert make_config(noisy=False).epsilon_schedule()(0) == 1


def test_btr_epsilon_decays_exponentially_and_is_zero_in_the_second_half():
    schedule = import_example("iqn").Config(preset="btr").epsilon_schedule()
    steps = np.array([0, 2e6, 24e6, 25e6])
    expected = (0.01 + 0.99 * np.exp(-steps / 2e6)) * [1, 1, 1, 0]
    assert_close(schedule(steps), expected)


def test_impala_gradient_matches_rlax():
    impala = import_example("impala")
    config = impala.Config(env="CartPole-v1", max_rho=1.3)
    network = networks.ActorCritic(networks.Mlp((4,)), 3)
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(6, 2, 4)).astype(np.float32)
    params = sample_params(network, obs[0], std=0.5)
    batch = impala.Batch(
        obs=obs[:-1],
        first=np.zeros((5, 2), bool),
        action=rng.integers(3, size=(5, 2)),
        behaviour_log_prob=np.log(rng.uniform(0.1, 0.9, (5, 2))),
        reward=rng.normal(size=(5, 2)),
        discount=0.9 * (rng.uniform(size=(5, 2)) < 0.8),
        truncated=np.zeros((5, 2), bool),
        valid=np.ones((5, 2), bool),
    )

    def compute_actual(params):
        ends = impala.SequenceEnds((), obs[-1], np.zeros(2, bool))
        return impala.compute_loss(config, network, params, batch, state=ends, key=KEY)[0].mean()

    def compute_sequence_loss(params, obs, batch):
        logits, value = network.apply(params, obs)
        log_prob = jax.nn.log_softmax(logits)[np.arange(5), batch.action]
        ratio = jax.numpy.exp(log_prob - batch.behaviour_log_prob)
        vtrace = rlax.vtrace_td_error_and_advantage(
            value[:-1], value[1:], batch.reward, batch.discount, ratio, 1.0, 1.3, 1.3
        )
        weights = np.ones(5, np.float32)
        loss = rlax.policy_gradient_loss(logits[:-1], batch.action, vtrace.pg_advantage, weights)
        return (
            loss + 0.25 * (vtrace.errors**2).mean() + 0.01 * rlax.entropy_loss(logits[:-1], weights)
        )

    def compute_expected(params):
        return jax.vmap(partial(compute_sequence_loss, params), 1)(obs, batch).mean()

    actual = jax.jit(jax.value_and_grad(compute_actual))(params)
    jax.tree.map(assert_close, actual, jax.jit(jax.value_and_grad(compute_expected))(params))


def test_drq_augments_both_observations_independently():
    dqn = import_example("dqn")
    config = dqn.Config(preset="drq")
    network = networks.QNetwork(networks.Mlp((4,), pixels=True), 3)
    images = np.random.default_rng(0).integers(256, size=(8, 1, 6, 6), dtype=np.uint8)
    batch = testing.replay_batch()._replace(obs=images, next_obs=images)
    inputs = []

    class RecordingNetwork:
        init = network.init

        def apply(self, params, obs, rngs):
            jax.debug.callback(lambda obs: inputs.append(np.array(obs)), obs)
            return network.apply(params, obs)

    jax.block_until_ready(run_update(dqn, config, RecordingNetwork(), batch))
    jax.effects_barrier()
    assert len(inputs) == 3
    assert len(np.unique([images, *inputs], axis=0)) == 3  # Both networks see the same next_obs.


class Lottery(gymnasium.Env):
    """One step. Action 0 has reward 0, and action 1 has 8 with probability 1/4, or else 0."""

    observation_space = gymnasium.spaces.Box(0, 1, (2,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([1, 0]), {}

    def step(self, action):
        reward = 8.0 * action * (self.np_random.random() < 0.25)
        return np.float32([0, 1]), reward, True, False, {}


def test_munchausen_iqn_learns_the_quantiles_and_the_action_gap(tmp_path, monkeypatch):
    flags = (
        f"--env {register_env(monkeypatch, Lottery)} --munchausen --widths 16 --head-widths 32 "
        "--steps 6000 --learning-starts 1000 --steps-per-update 4 --learning-rate 1e-2 "
        "--final-epsilon 1"
    )
    run_example("iqn", tmp_path, flags)
    policy = rlkit.load_policy(tmp_path)
    predict = partial(policy.apply, method="predict_distribution", rngs={"dropout": KEY})
    outputs = jax.device_get(predict(policy.params, np.float32([[1, 0]]), 200))
    fractions = outputs.fractions[0]
    losing_quantiles, winning_quantiles = outputs.quantiles[0]
    # The worse action's bonus is clipped to -1, and scaled by 0.9.
    np.testing.assert_allclose(losing_quantiles, -0.9, atol=0.1)
    # The Huber loss moves each quantile by less than 1 towards the other outcome.
    np.testing.assert_allclose(winning_quantiles[fractions < 0.6], 0.25, atol=0.6)
    assert np.median(winning_quantiles[fractions > 0.85]) == pytest.approx(7.75, abs=0.4)
