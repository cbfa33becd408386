from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlkit import networks, robust
from rlkit.errors import ConfigError

OBS = np.ones((3, 2), np.float32)


@jax.jit
def leaky_relu(x, slope):
    """A function must not be bounded by its name alone."""
    return jnp.sin(x) * slope


def map_rows(function):
    return lambda x: jax.lax.map(function, x)


@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (lambda x: x.astype(int), "convert_element_type"),
        (lambda x: x.astype(bool), "convert_element_type"),
        (lambda x: jax.lax.cond(x[0, 0] > 0, jnp.copy, jnp.copy, x), "convert_element_type"),
        (lambda x: jax.lax.map(lambda row: jnp.where(*row, 0), (x > 0, x)), "scan"),
        (lambda x: leaky_relu(x, 0.1), "sin"),
        (map_rows(lambda x: -2 * x), "scan"),
        (map_rows(lambda x: x + 1), "scan"),
        (map_rows(lambda x: x * x), "scan"),
        (lambda x: jax.lax.scan(lambda c, row: (c + row, c), x[0], x)[1], "scan"),
    ],
)
def test_unsupported_operation_raises(function, operation):
    with pytest.raises(ConfigError, match=f"cannot bound the operation '{operation}'"):
        jax.eval_shape(lambda: robust.interval_bounds(lambda _, x: function(x), (), OBS, 0.1))


def test_bfloat16_network_raises():
    network = networks.Mlp((4,), dtype="bfloat16")
    params = jax.eval_shape(network.init, jax.random.key(0), OBS)
    with pytest.raises(ConfigError, match="cannot bound"):
        jax.eval_shape(partial(robust.crown_bounds, network.apply), params, OBS, 0.1)
