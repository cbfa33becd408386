"""The scan driver gives the host driver's rollouts, on real emulators and on JAX environments."""

import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Echo
from jax_envs import MaskedChoice, Walk

from rlkit import Collector, envs, exploration
from rlkit.errors import ActionError, ConfigError, DivergedError

KEY = jax.random.key(0)


def make_recurrent_policy(num_actions):
    """The action depends on the key, the observation, the parameters and the recurrent state."""

    def policy(params, key, obs, age):
        pixels = jax.tree.leaves(obs)[-1].reshape(len(age), -1)
        checksum = jnp.sum(pixels * 8, axis=1, dtype=jnp.int32)
        noise = jax.random.key_data(key)[0].astype(jnp.int32) >> 8
        return (checksum + age + params + noise) % num_actions, {"age": age}, age + 1

    return policy


def collect_with_both_drivers(pool, policy, *, rollout_count=3, **options):
    """Return the concatenated rollouts, after checking that the drivers agree on each of them."""
    results = {}
    for driver in ("host", "scan"):
        with Collector(pool, policy, driver=driver, **options) as collect:
            results[driver] = [jax.device_get(collect(i, KEY)) for i in range(rollout_count)]
    for (expected, expected_tally), (actual, tally) in zip(*results.values(), strict=True):
        jax.tree.map(
            lambda *pair: np.testing.assert_array_equal(*pair, strict=True), actual, expected
        )
        assert tally._replace(scores=None) == expected_tally._replace(scores=None)
        np.testing.assert_allclose(tally.scores, expected_tally.scores, rtol=1e-11)
    rollouts = [rollout for rollout, _ in results["scan"]]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *rollouts)


@pytest.mark.parametrize(
    ("env_options", "options"),
    [
        ({}, {"groups": 2}),
        ({"fire_after_life_loss": True, "sticky_actions": 0.25}, {"redraw": True}),
    ],
)
def test_atari_lives_time_limits_and_recurrent_resets(env_options, options):
    pool = envs.make(
        "Breakout", 3, episodic_life=True, max_frames=280, frame_size=20, **env_options
    )
    rollout = collect_with_both_drivers(
        pool, make_recurrent_policy(4), length=40, initial_state=0, **options
    )
    assert (rollout.terminated & ~rollout.game_over).any()
    assert rollout.truncated.any()
    np.testing.assert_array_equal(rollout.extras["age"] == 0, rollout.first)


def test_classic_control_termination_on_the_last_allowed_step():
    def policy(params, key, obs):
        return jnp.ones(len(obs), int), None  # The pole falls after 8 to 11 steps.

    pool = envs.make("CartPole-v1", 16, backend="envpool", env_args={"max_episode_steps": 9})
    rollout = collect_with_both_drivers(pool, policy, length=9, lag=1)
    assert rollout.terminated[8].any()
    assert rollout.truncated[8].any()
    assert not rollout.valid[9][rollout.game_over[8]].any()


def test_continuous_actions_and_float_scores():
    def policy(params, key, obs):
        return jnp.sign(obs[:, 2:]), None

    rollout = collect_with_both_drivers(envs.make("Pendulum-v1", 2), policy, length=70)
    assert rollout.truncated.sum() == 2


@pytest.mark.parametrize(
    ("env", "options"), [(Walk, {"groups": 2, "redraw": True}), (MaskedChoice, {})]
)
def test_jax_environments(env, options):
    rollout = collect_with_both_drivers(
        envs.make(env, 5), make_recurrent_policy(2), length=6, initial_state=0, **options
    )
    assert rollout.terminated.any()
    np.testing.assert_array_equal(rollout.extras["age"] == 0, rollout.first)


def test_dtypes_may_widen_between_policy_calls():
    def policy(params, key, obs, state):
        return jnp.zeros(len(obs), int), state, state + 0.5

    with Collector(envs.make(Walk, 1), policy, length=3, initial_state=1) as collect:
        assert collect(None, KEY)[0].extras[:, 0].tolist() == [1, 1.5, 2]


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (6, ActionError, r"from 0 to 5, got \[1 6\]"),
        (exploration.DIVERGED, DivergedError, "finite"),
    ],
)
@pytest.mark.integration
def test_invalid_action_is_reported_and_the_collector_recovers(action, error, message):
    def policy(action, key, obs):
        return jnp.array([1, action]), None

    with Collector(envs.make("Pong", 2, frame_size=8), policy, length=2) as collect:
        assert collect.driver == "scan"
        with pytest.raises(error, match=message):
            collect(action, KEY)
        assert collect(0, KEY)[1].steps == 4


def test_invalid_action_does_not_reach_the_environment():
    received_actions = []

    class Recording(Walk):
        def step(self, key, state, action):
            jax.debug.callback(lambda action: received_actions.append(int(action)), action)
            return super().step(key, state, action)

    def policy(params, key, obs):
        return jnp.array([1, -1, 2]), None

    with (
        Collector(envs.make(Recording, 3), policy, length=1) as collect,
        pytest.raises(ActionError),
    ):
        collect(None, KEY)
    assert sorted(received_actions) == [0, 0, 1]


@pytest.mark.parametrize("driver", ["host", "scan"])
def test_non_finite_reward_names_the_environment(driver):
    class NanReward(Walk):
        def step(self, key, state, action):
            state, transition = super().step(key, state, action)
            return state, transition._replace(reward=jnp.nan)

    def policy(params, key, obs):
        return jnp.zeros(len(obs), int), None

    collect = Collector(envs.make(NanReward, 1), policy, length=1, driver=driver)
    with pytest.raises(ConfigError, match=r"NanReward.* reward that is not finite"):
        collect(None, KEY)


def test_ctrl_c_waits_for_the_program_before_stopping_the_emulators():
    is_armed = threading.Event()

    def interrupt_once():
        if is_armed.is_set():
            is_armed.clear()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def policy(params, key, obs):
        jax.debug.callback(interrupt_once)
        return jnp.zeros(len(obs), int), None

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with Collector(envs.make("CartPole-v1", 2), policy, length=50) as collect:
            collect(None, KEY)
            is_armed.set()
            with pytest.raises((KeyboardInterrupt, jax.errors.JaxRuntimeError)):
                collect(None, KEY)
            assert collect(None, KEY)[0].first[0].all()
    finally:
        signal.signal(signal.SIGINT, previous_handler)


@pytest.mark.parametrize(
    ("env", "options", "obstacle"),
    [
        ("CartPole-v1", {}, None),
        ("Probes-v0", {}, None),
        (Echo, {}, "only envpool and a JaxEnv"),
        ("CartPole-v1", {"max_repetition": 2}, "repetition"),
        ("CartPole-v1", {"watch": print}, "watch"),
    ],
)
def test_default_driver_is_scan_where_it_is_possible(env, options, obstacle):
    pool = envs.make(env, 2, **options)
    assert Collector(pool, print, length=1).driver == ("host" if obstacle else "scan")
    if obstacle:
        with pytest.raises(ConfigError, match=obstacle):
            Collector(pool, print, length=1, driver="scan")


@pytest.mark.parametrize("redraw", [False, True])
def test_policy_is_traced_once_and_the_rollout_is_compiled_once(redraw):
    traces = []
    compilations = []

    def policy(params, key, obs, state):
        traces.append(params)
        return jnp.zeros(len(obs), int), jnp.full(len(obs), params), state + 1

    def record_event(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            compilations.append(fun_name)

    pool = envs.make("CartPole-v1", 2)
    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        with Collector(pool, policy, length=2, initial_state=0.0, redraw=redraw) as collect:
            for epsilon in (1.0, 0.8, 0.6):
                collect(epsilon, KEY)
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    assert len(traces) == 1
    assert compilations.count("jit(act)") == 1
    assert compilations.count("jit(collect_and_reduce)") == 1
