import flax.linen as nn
import jax
import numpy as np
import pytest

from rlkit.networks.kernels.pooling import max_pool


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(3, 2, "SAME"), (2, 2, "VALID"), (2, 3, "VALID")]
)
def test_values_and_gradients_match_flax_with_ties(size, stride, padding):
    images = np.random.default_rng(0).integers(-3, 0, size=(2, 1, 7, 10, 3)).astype(np.float32)

    def compute_value_and_gradient(pool):
        return jax.jit(lambda x: (pool(x), jax.grad(lambda x: (pool(x) ** 2).sum())(x)))(images)

    actual = compute_value_and_gradient(lambda x: max_pool(x, size, stride=stride, padding=padding))
    expected = compute_value_and_gradient(
        lambda x: nn.max_pool(x, (size,) * 2, (stride,) * 2, padding)
    )
    jax.tree.map(np.testing.assert_array_equal, actual, expected)
