"""The default rule, the PRNG key and the outputs of a `Policy`, for each form of network."""

import dataclasses
import functools

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest

from rlkit import Policy, networks
from rlkit.errors import ConfigError
from rlkit.exploration import Greedy, Softmax

KEY, OTHER_KEY = (jax.random.key(seed, impl="unsafe_rbg") for seed in (0, 1))
OBS = np.tile(np.float32([0, 0.1]), (64, 1))


class Identity(nn.Module):
    with_value: bool = False

    def __call__(self, obs):
        return (obs, obs[:, 0]) if self.with_value else obs


class Noise(nn.Module):
    stream: str = "dropout"

    def __call__(self, obs):
        return obs + jax.random.uniform(self.make_rng(self.stream), obs.shape)


def test_bound_apply_uses_default_rule_of_its_module():
    network = networks.QNetwork(Identity(), 2)
    params = {"params": {"q": {"Dense_0": {"kernel": np.eye(2), "bias": np.zeros(2)}}}}
    policy = Policy(network.apply, params)
    assert policy.network == network
    assert jax.jit(Policy.__call__)(policy, KEY, OBS).tolist() == [1] * 64


def test_a_function_requires_a_rule():
    with pytest.raises(ConfigError, match="logits or action values"):
        Policy(lambda params, obs: obs, {})
    with pytest.raises(ConfigError, match="must be an instance"):
        Policy(lambda params, obs: obs, {}, Greedy)


def test_custom_module_requires_a_rule_unless_it_returns_a_value():
    ambiguous_policy = Policy(Identity(), {})
    with pytest.raises(ConfigError, match="logits or action values"):
        jax.eval_shape(Policy.__call__, ambiguous_policy, KEY, OBS)
    select_action = jax.jit(Policy.__call__)
    assert select_action(dataclasses.replace(ambiguous_policy, rule=Greedy()), KEY, OBS).all()
    actor_critic = Policy(Identity(with_value=True), {})
    assert isinstance(actor_critic.rule, Softmax)
    assert 16 < select_action(actor_critic, KEY, OBS).sum() < 48


@pytest.mark.parametrize(
    "network",
    [
        Noise().apply,
        Noise("noise"),
        jax.jit(Noise().apply),
        lambda params, obs, key: Noise().apply(params, obs, rngs={"dropout": key}),
    ],
)
def test_stochastic_network_receives_a_key(network):
    compute_outputs = jax.jit(lambda key: Policy(network, {}, Greedy()).outputs(key, OBS)[0])
    np.testing.assert_array_equal(compute_outputs(KEY), compute_outputs(KEY))
    assert (compute_outputs(KEY) != compute_outputs(OTHER_KEY)).any()


def test_key_bound_with_partial_is_not_overridden():
    policy = Policy(functools.partial(Noise().apply, rngs={"dropout": KEY}), {}, Greedy())
    compute_outputs = jax.jit(lambda key: policy.outputs(key, OBS)[0])
    np.testing.assert_array_equal(compute_outputs(KEY), compute_outputs(OTHER_KEY))


def test_stochastic_function_without_key_parameter_raises():
    policy = Policy(lambda params, obs: Noise().apply(params, obs), {}, Greedy())
    with pytest.raises(ConfigError, match=r"apply\(params, obs, key\)"):
        policy.outputs(KEY, OBS)


@pytest.mark.parametrize(
    ("raw_outputs", "expected_heads"),
    [
        (OBS, OBS),
        ((OBS, 2 * OBS), (OBS, 2 * OBS)),
        ((OBS, OBS[:, 0]), OBS),
        ((OBS, OBS[:, :1]), OBS),
        (((OBS, 2 * OBS), OBS[:, 0]), (OBS, 2 * OBS)),
    ],
    ids=["head", "two_heads", "value_vector", "value_column", "two_heads_and_value"],
)
def test_outputs_returns_heads_without_state_values(raw_outputs, expected_heads):
    policy = Policy(lambda params, obs: raw_outputs, {}, Greedy())
    actual_heads, _ = policy.outputs(KEY, OBS)
    chex.assert_trees_all_equal(actual_heads, expected_heads)
