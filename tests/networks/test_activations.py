import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from random_params import sample_params

from rlkit import networks
from rlkit.networks import ActorCritic, Bayesian, Mlp, Nips, QNetwork

KEY = jax.random.key(0, impl="unsafe_rbg")  # It compiles faster than the default generator.
OBS = np.random.default_rng(0).integers(256, size=(2, 3, 4, 20, 20), dtype=np.uint8)


def test_no_activations_are_kept_after_dropout():
    network = ActorCritic(Bayesian(), 6)
    keep = functools.partial(networks.keep_activations, network, key=KEY)
    _, kept = jax.eval_shape(keep, sample_params(network, OBS), OBS)
    assert kept.keys() == {"torso/Conv_0", "torso/Conv_1", "torso/Dense_0"}


class SharedLayer(nn.Module):
    """Calls one layer twice."""

    @nn.compact
    def __call__(self, obs):
        layer = networks.Dense(20)
        return None, layer(nn.tanh(layer(obs[..., 0, 0, :] / 255)))


@pytest.mark.parametrize("network", [ActorCritic(Nips(), 6), SharedLayer()])
def test_reused_activations_give_equal_gradient_without_forward_pass(network):
    params = sample_params(network, OBS, std=0.05)
    _, kept = jax.jit(functools.partial(networks.keep_activations, network))(params, OBS)

    def compile_value_and_grad(apply):
        return jax.jit(jax.value_and_grad(lambda *args: (apply(*args)[1] ** 2).sum()))

    expected = compile_value_and_grad(lambda p, obs, _: network.apply(p, obs))(params, OBS, kept)
    reuse = compile_value_and_grad(functools.partial(networks.reuse_activations, network))
    assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4)
    jax.tree.map(assert_close, reuse(params, OBS, kept), expected)
    # While the checksum matches, the stored outputs are used whatever their values.
    kept.update(jax.tree.map(np.zeros_like, dict(kept)))
    assert reuse(params, OBS, kept)[0] == 0 != expected[0]


@pytest.mark.parametrize("changed", ["params", "obs"])
def test_stale_activations_are_recomputed(changed):
    network = QNetwork(Mlp((8, 8), activation="tanh"), 2)
    obs = OBS[..., 0, 0, :3] / 255
    params = sample_params(network, obs)
    _, kept = jax.jit(functools.partial(networks.keep_activations, network))(params, obs)
    if changed == "params":
        params = jax.tree.map(lambda p: p + 0.01, params)
    else:
        obs = obs[::-1]

    def compute_gradient(apply):
        return jax.jit(jax.grad(lambda *args: (apply(*args) ** 2).sum()))(params, obs, kept)

    expected = compute_gradient(lambda params, obs, _: network.apply(params, obs))
    actual = compute_gradient(functools.partial(networks.reuse_activations, network))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), actual, expected)
