"""`masked_mean_grad` splits a batch only if that cannot change the result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlkit import losses, networks, parallel
from rlkit._independence import PROBE_BATCH_SIZE, analyse_samples

KEY = jax.random.key(0)
PROBE = jax.ShapeDtypeStruct((PROBE_BATCH_SIZE, 3), np.float32)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(0, keepdims=True),
        lambda x: x - x.reshape(-1).max(),
        lambda x: x - x[:1],
        lambda x: x / len(x),
        lambda x: x @ x.T,
        lambda x: x[::-1],
        lambda x: x[jnp.argmax(x, -1)],
        lambda x: x.at[jnp.argmax(x, -1)].add(1.0),
        lambda x: x.at[0].set(0.0),
        lambda x: x * np.ones((8, 3)),
        lambda x: x[:, 0] * jnp.arange(len(x)),
        lambda x: jnp.roll(x, 1, 0),
        lambda x: jnp.cumsum(x, 0),
        lambda x: jnp.sort(x, 0),
        lambda x: jax.nn.softmax(x, 0),
        lambda x: jax.lax.scan(lambda total, row: (total + row, total), jnp.zeros(3), x)[1],
    ],
)
def test_operations_across_samples_are_detected(function):
    assert not analyse_samples(function, PROBE).is_independent


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.sort(jnp.cumsum(x[:, ::-1], -1)),
        lambda x: x.at[:, 0].set(0.0),
        lambda x: jax.vmap(lambda row: row[jnp.argmax(row)])(x),
        lambda x: losses.log_prob(x, jnp.argmax(x, -1)) + losses.entropy(x),
        lambda x: x + jax.random.normal(KEY, x.shape),
    ],
)
def test_operations_within_a_sample_are_allowed(function):
    assert analyse_samples(function, PROBE).is_independent


@pytest.mark.parametrize(
    "torso",
    [
        networks.Recurrent(networks.Bayesian(layer_norm=True, subtract_background=True)),
        pytest.param(networks.Lstm(), marks=pytest.mark.slow),
        pytest.param(networks.Impala(), marks=pytest.mark.slow),
        pytest.param(networks.Fractal(2, 4, expansion="wide1"), marks=pytest.mark.slow),
    ],
)
def test_builtin_networks_have_independent_samples(torso):
    is_fractal = isinstance(torso, networks.Fractal)
    network = networks.FractalNet(torso, 2) if is_fractal else networks.ActorCritic(torso, 2)
    obs = np.ones((PROBE_BATCH_SIZE, 1, 20, 20), np.uint8)
    params = jax.eval_shape(network.init, KEY, obs[:2])

    def apply_network(params, obs):
        state = jax.vmap(lambda x: network.initial_state(x.shape))(obs)
        _, activations = networks.keep_activations(network, params, obs, state, key=KEY)
        activations = jax.tree.map(lambda x: x[None], activations)
        first = np.zeros((1, len(obs)), bool)
        return networks.reuse_activations(
            network, params, obs[None], activations, state, first, key=KEY
        )

    assert analyse_samples(apply_network, params, obs).is_independent


@pytest.mark.parametrize("on_mesh", [False, True])
def test_loss_that_combines_samples_receives_the_whole_batch(on_mesh):
    def compute_loss(weight, x):
        return weight * (x[:, 0] - x[:, 0].mean()) ** 2, {}

    x = np.zeros((8, 1 if on_mesh else 400_000), np.float32)
    x[:, 0] = np.arange(8)
    batch = x, np.ones(8, bool)
    x, valid = parallel.shard(batch, parallel.make_mesh()) if on_mesh else batch
    compute_gradient = jax.jit(functools.partial(losses.masked_mean_grad, compute_loss))
    gradient, _ = compute_gradient(1.0, x, valid=valid)
    assert gradient == pytest.approx(np.arange(8).var())
