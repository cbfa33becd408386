import functools

import jax
import numpy as np
import pytest

from rlkit.networks import ActorCritic, Nips

KEY = jax.random.key(0, impl="unsafe_rbg")  # It compiles faster than the default generator.
OBS = np.zeros((1, 4, 84, 84), np.uint8)


@functools.cache
def init_layers(initialiser):
    network = ActorCritic(Nips(initialiser=initialiser), 6, initialiser)
    params = jax.device_get(jax.jit(network.init)(KEY, OBS))["params"]
    heads = {name: params[name]["Dense_0"] for name in ("policy", "value")}
    return params["torso"] | heads


def test_orthogonal_singular_values_equal_gain():
    for name, layer in init_layers("orthogonal").items():
        matrix = layer["kernel"].reshape(-1, layer["kernel"].shape[-1])
        gain = {"policy": 0.01, "value": 1}.get(name, 2**0.5)
        np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), gain, rtol=1e-4)
        assert not layer["bias"].any()


@pytest.mark.parametrize(
    ("name", "fan_in", "fan_out"),
    [("Conv_0", 256, 1024), ("Conv_1", 256, 512), ("Dense_0", 2592, 256), ("policy", 256, 6)],
)
def test_uniform_initialisers_reach_their_bounds(name, fan_in, fan_out):
    layer = init_layers("fan_in_uniform")[name]
    assert abs(layer["kernel"]).max() == pytest.approx(fan_in**-0.5, rel=0.01)
    assert 0 < abs(layer["bias"]).max() <= fan_in**-0.5
    layer = init_layers("glorot_uniform")[name]
    assert abs(layer["kernel"]).max() == pytest.approx((6 / (fan_in + fan_out)) ** 0.5, rel=0.01)
    assert not layer["bias"].any()
