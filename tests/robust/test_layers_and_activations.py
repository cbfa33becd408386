"""Bounds through the standard flax layers and JAX activations."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlkit import networks, robust
from rlkit.robust._convolutions import match_convolution

METHODS = robust.interval_bounds, robust.crown_bounds
ACTIVATIONS = [
    "relu6",
    "elu",
    "celu",
    "selu",
    "gelu",
    "silu",
    "sigmoid",
    "log_sigmoid",
    "softplus",
    "soft_sign",
    "hard_tanh",
    "hard_sigmoid",
    "hard_silu",
    "mish",
    "squareplus",
    "sparse_plus",
    "glu",
    "softmax",
    "log_softmax",
    "standardize",
]

doubled_jvp = jax.custom_jvp(lambda x: x)
doubled_jvp.defjvp(lambda primals, tangents: (primals[0], 2 * tangents[0]))
doubled_vjp = jax.custom_vjp(lambda x: x)
doubled_vjp.defvjp(lambda x: (x, None), lambda _, cotangent: (2 * cotangent,))


def compile_bounds(apply):
    return jax.jit(lambda *args: jnp.array([method(apply, *args) for method in METHODS]))


def check_bounds(function, shape):
    """Both methods enclose sampled outputs, and converge to the output as epsilon decreases."""
    rng = np.random.default_rng(0)
    obs = rng.normal(0, 1.5, (16, *shape)).astype(np.float32)
    output_size = jax.eval_shape(function, obs).size // len(obs)
    weights = rng.normal(size=(output_size, 3)).astype(np.float32)

    def apply(_, x):
        return function(x).reshape(len(x), -1) @ weights

    compute_bounds = compile_bounds(apply)
    compute_outputs = jax.jit(jax.vmap(apply, (None, 0)))
    offsets = rng.uniform(-1, 1, (200, *obs.shape)).astype(np.float32)
    offsets = np.concatenate([offsets, np.sign(offsets)])
    with jax.default_matmul_precision("highest"):
        for epsilon in (2.0, 0.3, 0.02, 1e-5):
            outputs = np.asarray(compute_outputs((), obs + epsilon * offsets))
            for lower, upper in np.asarray(compute_bounds((), obs, epsilon)):
                assert (lower - 1e-4 <= outputs).all()
                assert (outputs <= upper + 1e-4).all()
                assert epsilon > 1e-5 or (upper - lower).max() < 0.05


@pytest.mark.parametrize(
    "function",
    [nn.leaky_relu, lambda x: nn.PReLU().apply({"params": {"negative_slope": 0.01}}, x)],
    ids=["leaky_relu", "PReLU"],
)
def test_leaky_relu_with_default_slope_has_exact_bounds(function):
    obs = np.float32([[-3, 0.5, 3]])
    intervals, crown = compile_bounds(lambda _, x: function(x))((), obs, 1.0)[:, :, 0]
    np.testing.assert_allclose(intervals, [[-0.04, -0.005, 2], [-0.02, 1.5, 4]], atol=1e-6)
    np.testing.assert_allclose(crown, [[-0.04, -0.5, 2], [-0.02, 1.5, 4]], atol=1e-6)


def test_common_activations_are_bounded():
    check_bounds(lambda x: nn.elu(x) + nn.silu(x) - nn.softplus(x), (2,))


@pytest.mark.slow
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_is_bounded(name):
    check_bounds(getattr(jax.nn, name), (4,))


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.gelu(x, approximate=False),
        lambda x: x * (x > 0.5),
        lambda x: jnp.where((x < 1) & ~(x <= -1), x * x, -jnp.abs(x)),
        lambda x: jnp.where(x >= 1, x, 0.1 * x),
        lambda x: x * x[:, :1] + jnp.square(x),
        lambda x: jnp.maximum(x[:, :1], np.float32([[-1, 0, 1]])),
        lambda x: (x**2 + 1) ** -1 + jnp.sqrt(jnp.exp(x)),
    ],
)
def test_elementwise_expression_is_bounded(function):
    check_bounds(function, (3,))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        nn.LayerNorm(),
        nn.RMSNorm(),
        nn.GroupNorm(2),
        nn.BatchNorm(use_running_average=True),
        nn.Conv(2, (2, 2), padding="CIRCULAR"),
        nn.ConvTranspose(2, (2, 2)),
        nn.MultiHeadDotProductAttention(num_heads=2),
        nn.Sequential([lambda x: nn.avg_pool(x, (2, 2))]),
        nn.Sequential([lambda x: nn.max_pool(x, (2, 2), padding="SAME")]),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_layer_is_bounded(layer):
    params = jax.jit(layer.init)(jax.random.key(0), np.zeros((1, 2, 2, 4), np.float32))
    check_bounds(lambda x: layer.apply(params, x.reshape(-1, 2, 2, 4)), (16,))


@pytest.mark.parametrize("identity", [doubled_jvp, doubled_vjp, jax.lax.stop_gradient])
def test_crown_ignores_declared_derivatives_inside_loops(identity):
    obs = np.float32([[1, -2]])
    bounds = compile_bounds(lambda _, x: jax.lax.map(identity, x))((), obs, 0.5)
    np.testing.assert_allclose(bounds, [[obs - 0.5, obs + 0.5]] * 2)


@pytest.mark.parametrize("function", [jnp.log, lambda x: 1 / x])
def test_leaving_the_domain_gives_infinite_bounds_and_no_certificate(function):
    def apply(_, x):
        return jnp.concatenate([0 * x + 100, function(x)], -1)

    obs = np.float32([[0.5], [2]])
    lower, upper = jax.jit(lambda: robust.interval_bounds(apply, (), obs, 1.0))()
    assert (lower[0, 1], upper[0, 1]) == (-np.inf, np.inf)
    assert jax.jit(lambda: robust.certified(apply, (), obs, 1.0))().tolist() == [False, True]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (networks.Conv(16, 8, 4, pixels=True), (1, 4, 84, 84)),
        (networks.Conv(2, 3, 2, padding="SAME"), (1, 6, 7, 3)),
    ],
)
def test_conv_layer_is_recognised(layer, shape):
    """Otherwise CROWN is still sound, but about ten times slower on the CPU."""
    images = np.zeros(shape, np.float32)
    params = jax.eval_shape(layer.init, jax.random.key(0), images)
    eqns = jax.make_jaxpr(layer.apply)(params, images).eqns
    assert sum(match_convolution(eqn) is not None for eqn in eqns) == 1


def test_another_function_with_the_same_default_branch_is_not_recognised():
    def convolve(images, kernel):
        layouts = "NHWC", "HWIO", "NHWC"
        return jax.lax.conv_general_dilated(images, kernel, (1, 1), "VALID", None, None, layouts)

    def apply(images, kernel):
        return jax.lax.platform_dependent(
            images, kernel, cpu=lambda x, w: convolve(x + x, w), default=convolve
        )

    operands = np.ones((1, 3, 3, 1), np.float32), np.ones((2, 2, 1, 1), np.float32)
    assert not any(map(match_convolution, jax.make_jaxpr(apply)(*operands).eqns))
