import flax.linen as nn
import jax
import numpy as np
import pytest
from random_params import sample_params

from rlkit.networks import ActorCritic, Bayesian, Impala, Lstm, Mlp, Nature, Nips, Pwyx, QNetwork

KEY = jax.random.key(0, impl="unsafe_rbg")  # It compiles faster than the default generator.
OBS = np.random.default_rng(0).integers(256, size=(2, 3, 4, 84, 84), dtype=np.uint8)


@pytest.mark.parametrize(
    ("torso", "parameter_count"),
    [
        (Nips(), 676_144),
        (Nature(), 1_684_128),
        (Bayesian(), 741_936),
        (Pwyx(), 3_375_936),
        (Lstm(), 927_328),
    ],
)
def test_parameter_count_matches_published_value(torso, parameter_count):
    params = jax.eval_shape(QNetwork(torso, 2).init, KEY, OBS[0])["params"]["torso"]
    assert sum(p.size for p in jax.tree.leaves(params)) == parameter_count


class FlaxNature(nn.Module):
    activation: object

    @nn.compact
    def __call__(self, obs):
        x = np.moveaxis(obs, -3, -1) / 255
        for filters, size, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
            x = self.activation(nn.Conv(filters, (size, size), stride, "VALID")(x))
        return self.activation(nn.Dense(512)(x.reshape(2, 3, -1)))


@pytest.mark.parametrize(
    ("name", "function"), [("relu", nn.relu), ("leaky_relu", lambda x: nn.leaky_relu(x, 0.3))]
)
def test_nature_matches_flax_layers(name, function):
    torso = Nature(activation=name, slope=0.3)
    obs = OBS[..., :44, :52]
    params = sample_params(torso, obs, std=0.04)
    flax_params = jax.tree.map(lambda p: p.T if p.ndim == 2 else p, params)
    expected = jax.jit(lambda p: FlaxNature(function).apply(p, obs))(flax_params)
    np.testing.assert_allclose(jax.jit(torso.apply)(params, obs), expected, atol=1e-5)


class FlaxPwyx(nn.Module):
    """With LayerNorm, and with each activation before its pooling."""

    @nn.compact
    def __call__(self, obs):
        x = np.moveaxis(obs, -3, -1) / 255
        for i, (filters, size) in enumerate([(32, 5), (32, 5), (64, 4), (64, 3)]):
            x = nn.relu(nn.LayerNorm()(nn.Conv(filters, (size, size))(x)))
            x = nn.max_pool(x, (2, 2), (2, 2)) if i < 3 else x
        return nn.relu(nn.LayerNorm()(nn.Dense(512)(x.reshape(len(x), -1))))


class FlaxImpala(nn.Module):
    @nn.compact
    def __call__(self, obs):
        x = np.moveaxis(obs, -3, -1) / 255
        for filters in (16, 32, 32):
            x = nn.max_pool(nn.Conv(filters, (3, 3))(x), (3, 3), (2, 2), "SAME")
            for _ in range(2):
                inner = nn.Conv(filters, (3, 3))(nn.relu(x))
                x = x + nn.Conv(filters, (3, 3))(nn.relu(inner))
        return nn.relu(nn.Dense(256)(nn.relu(x).reshape(len(x), -1)))


@pytest.mark.parametrize(
    ("torso", "reference"), [(Pwyx(layer_norm=True), FlaxPwyx()), (Impala(), FlaxImpala())]
)
def test_pooling_torso_matches_flax_layers(torso, reference):
    obs = OBS[0, :, :, :21, :18]
    params = sample_params(torso, obs)
    flax_params = jax.tree.map(lambda p: p.T if p.ndim == 2 else p, params)
    expected = jax.jit(lambda p: reference.apply(p, obs))(flax_params)
    assert expected.any()
    np.testing.assert_allclose(jax.jit(torso.apply)(params, obs), expected, rtol=1e-3, atol=1e-3)


def test_dropout_is_inverted_always_active_and_determined_by_key():
    torso = Bayesian(keep_probability=0.75)
    obs = OBS[0, :, :, :20, :20]
    params = sample_params(torso, obs)
    params["params"]["Dense_1"] = {"kernel": np.eye(256), "bias": np.zeros(256)}
    apply = jax.jit(lambda key: torso.apply(params, obs, rngs={"dropout": key}))
    undropped = np.array(jax.jit(Nips().apply)(params, obs))
    dropped = np.array(apply(KEY))
    assert np.mean(dropped[undropped > 0] > 0) == pytest.approx(0.75, abs=0.07)
    np.testing.assert_allclose(dropped[dropped > 0], undropped[dropped > 0] / 0.75, rtol=1e-3)
    assert (apply(KEY) == dropped).all()
    assert (apply(jax.random.key(1, impl="unsafe_rbg")) != dropped).any()
    with pytest.raises(Exception, match="dropout"):
        jax.eval_shape(torso.apply, params, obs)


def test_tuple_num_actions_gives_tuple_of_logits():
    ((actions, repeats), value), _ = jax.eval_shape(
        ActorCritic(Nips(), (6, 11)).init_with_output, KEY, OBS
    )
    assert (actions.shape, repeats.shape, value.shape) == ((2, 3, 6), (2, 3, 11), (2, 3))


@pytest.mark.parametrize("batch_shape", [(), (3,), (2, 3)])
@pytest.mark.parametrize(
    ("torso", "shape"), [(Nips(), (4, 84, 84)), (Mlp(), (5,)), (Mlp(pixels=True), (3, 7, 7))]
)
def test_networks_accept_any_batch_axes(torso, shape, batch_shape):
    obs = np.zeros(batch_shape + shape, np.uint8)
    (logits, value), _ = jax.eval_shape(ActorCritic(torso, 6).init_with_output, KEY, obs)
    q, _ = jax.eval_shape(QNetwork(torso, 6).init_with_output, KEY, obs)
    assert (logits.shape, value.shape, q.shape) == (
        (*batch_shape, 6),
        batch_shape,
        (*batch_shape, 6),
    )


def test_bfloat16_torso_keeps_params_and_outputs_in_float32():
    network = ActorCritic(Nips(dtype="bfloat16"), 6)
    obs = OBS[..., :20, :20]
    params = sample_params(network, obs, std=0.05)  # With the dtypes that `init` returns.
    actual = jax.jit(network.apply)(params, obs)
    expected = jax.jit(ActorCritic(Nips(), 6).apply)(params, obs)
    assert {leaf.dtype.name for leaf in jax.tree.leaves((params, actual))} == {"float32"}
    assert 0 < abs(actual[1] - expected[1]).max() < 0.05


@pytest.mark.parametrize("option", ["activation", "initialiser"])
def test_unknown_option_value_raises(option):
    with pytest.raises(ValueError, match=f"{option} must be one of"):
        jax.eval_shape(Mlp(**{option: "other"}).init, KEY, np.zeros(3))
