"""Bounds and certificates hold for the network as it runs at reduced matmul precision.

On an accelerator, "default" is TF32 or bfloat16. The CPU rounds only for a named algorithm.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlkit import networks, robust
from rlkit.errors import ConfigError

PRECISIONS = [None, "bfloat16", "tensorfloat32", "BF16_BF16_F32"]


def apply_linear(weights, obs):
    return obs @ weights


def make_near_ties():
    """Return weights and observations whose greedy margins are below TF32's rounding error."""
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(64, 1)) + 3e-4 * rng.normal(size=(64, 16))
    return weights.astype(np.float32), rng.normal(size=(128, 64)).astype(np.float32)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_certified_actions_are_unchanged_at_reduced_precision(precision):
    weights, obs = make_near_ties()
    weights[:, 0] += 0.1 * np.sign(weights[:, 0])
    obs[:32] = np.abs(obs[:32]) * np.sign(weights[:, 0])  # Action 0 has a margin of 10% here.
    epsilon = 1e-3
    signs = np.random.default_rng(1).choice(np.float32([-1, 1]), (32, *obs.shape))
    with jax.default_matmul_precision(precision):
        certify = jax.jit(robust.certified, static_argnums=0)
        certified = np.asarray(certify(apply_linear, weights, obs, epsilon))
        apply = jax.jit(apply_linear)
        outputs = [apply(weights, obs + epsilon * sign) for sign in signs]
    actions = np.argmax(outputs, -1)
    assert certified[:32].all()
    assert (actions == actions[0])[:, certified].all()


@pytest.mark.parametrize("method", [robust.interval_bounds, robust.crown_bounds])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_bounds_enclose_rounded_and_exact_outputs(precision, method):
    weights, obs = make_near_ties()
    with jax.default_matmul_precision(precision):
        lower, upper = jax.device_get(
            jax.jit(lambda *a: method(apply_linear, *a))(weights, obs, 0.0)
        )
        rounded = np.asarray(jax.jit(apply_linear)(weights, obs))
    for outputs in (rounded, obs.astype(np.float64) @ weights):
        assert (lower - 3e-5 <= outputs).all()
        assert (outputs <= upper + 3e-5).all()


@pytest.mark.parametrize(("precision", "fraction_bits"), [("tensorfloat32", 10), ("bfloat16", 8)])
def test_bounds_enclose_the_worst_case_of_rounding(precision, fraction_bits):
    """TF32 truncates this value to 1, and bfloat16 rounds it to 1."""
    value = np.float32([[1 + 0.99 * 2.0**-fraction_bits]])
    with jax.default_matmul_precision(precision):
        lower, _ = jax.jit(lambda x: robust.crown_bounds(apply_linear, x, x, 0.0))(value)
    assert 1 - 0.1 * 2.0**-fraction_bits < lower.item() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS[:3])
def test_bounds_enclose_convolutional_network_at_reduced_precision(precision):
    network = networks.QNetwork(networks.Nature(), 4)
    obs = np.random.default_rng(0).integers(0, 256, (8, 4, 36, 36), np.uint8)
    params = jax.jit(network.init)(jax.random.key(0), obs)
    with jax.default_matmul_precision("highest"):
        exact = np.asarray(jax.jit(network.apply)(params, obs))
    with jax.default_matmul_precision(precision):
        rounded = np.asarray(jax.jit(network.apply)(params, obs))
        for method in (robust.interval_bounds, robust.crown_bounds):
            bounds = jax.jit(method, static_argnums=0)(network.apply, params, obs, 0.0)
            lower, upper = jax.device_get(bounds)
            assert (lower - 1e-5 <= np.minimum(rounded, exact)).all()
            assert (np.maximum(rounded, exact) <= upper + 1e-5).all()


def test_precision_without_error_bound_raises():
    def apply(weights, obs):
        return jnp.dot(obs, weights, precision="F16_F16_F16")

    with pytest.raises(ConfigError, match="precision F16_F16_F16"):
        jax.eval_shape(lambda: robust.certified(apply, *make_near_ties(), 0.1))
