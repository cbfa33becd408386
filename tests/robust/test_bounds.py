from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transitions import assert_close

from rlkit import networks, robust

METHODS = robust.interval_bounds, robust.crown_bounds


def sample_scaled_params(network, obs, seed=0):
    """Return fan-in scaled parameters with non-zero biases, without compiling an initialiser."""
    rng = np.random.default_rng(seed)

    def sample_leaf(x):
        if x.ndim == 2:  # A dense kernel.
            fan_in = x.shape[-1]
        elif x.ndim == 4:  # A convolution kernel.
            fan_in = x.size / x.shape[-1]
        else:
            fan_in = 25
        return rng.normal(0, fan_in**-0.5, x.shape).astype(np.float32)

    return jax.tree.map(sample_leaf, jax.eval_shape(network.init, jax.random.key(0), obs))


def sample_observations(shape, seed=0, count=3):
    rng = np.random.default_rng(seed)
    if len(shape) == 1:
        return rng.normal(size=(count, *shape)).astype(np.float32)
    return rng.integers(-40, 300, (count, *shape)).clip(0, 255).astype(np.uint8)


def compile_bounds(apply):
    return jax.jit(lambda *args: [method(apply, *args) for method in METHODS])


def check_soundness(apply, make_params, shape, count=3):
    """Check the bounds at random interior points, random corners and the gradients' corners."""
    compute_bounds = compile_bounds(apply)
    compute_outputs = jax.jit(jax.vmap(apply, (None, 0)))
    compute_jacobian = jax.jit(jax.jacrev(lambda p, x: apply(p, x).sum(0), 1))
    for seed, epsilon in enumerate([0.0, 1e-4, 0.003, 0.03, 0.3, 1.0]):
        obs = sample_observations(shape, seed, count)
        rng = np.random.default_rng(seed)
        params = make_params(obs, seed)
        is_image = obs.dtype == np.uint8
        gradient_signs = np.sign(compute_jacobian(params, obs.astype(np.float32)))
        interior = rng.uniform(-1, 1, (8, *obs.shape))
        perturbations = (
            np.concatenate([interior, np.sign(interior), gradient_signs, -gradient_signs]) * epsilon
        )
        points = (obs + 255 * perturbations).clip(0, 255) if is_image else obs + perturbations
        outputs = np.asarray(compute_outputs(params, points.astype(np.float32)))
        probs = np.exp(outputs - np.logaddexp.reduce(outputs, -1, keepdims=True))
        for lower, upper in jax.device_get(compute_bounds(params, obs, epsilon)):
            assert np.isfinite([lower, upper]).all()
            assert (lower - 1e-5 <= outputs).all()
            assert (outputs <= upper + 1e-5).all()
            min_probs, max_probs = jax.device_get(jax.jit(robust.probability_bounds)(lower, upper))
            assert (min_probs - 1e-5 <= probs).all()
            assert (probs <= max_probs + 1e-5).all()
            if epsilon == 0:
                assert_close([lower, upper], [outputs[0]] * 2)
                assert_close([min_probs, max_probs], [probs[0]] * 2)


class NegativeSlopeMlp(nn.Module):
    """Its leaky ReLUs are not monotone, which the built-in torsos do not allow."""

    @nn.compact
    def __call__(self, x):
        for width in (8, 7):
            x = nn.leaky_relu(networks.Dense(width)(x), -0.5)
        return x


def mark_slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("torso", "shape", "head"),
    [
        (networks.Mlp((8,), activation="tanh"), (5,), {"dueling": True, "head_widths": (4,)}),
        mark_slow(networks.Mlp((8, 7), pixels=True, activation="leaky_relu"), (2, 3, 4), {}),
        mark_slow(NegativeSlopeMlp(), (5,), {}),
        mark_slow(networks.Nips(), (2, 20, 24), {}),
        mark_slow(networks.Nature(activation="tanh"), (4, 36, 44), {}),
        mark_slow(networks.Pwyx(), (1, 8, 9), {}),
        mark_slow(networks.Impala((3,)), (1, 5, 6), {}),
    ],
)
def test_network_bounds_are_sound(torso, shape, head):
    network = networks.QNetwork(torso, 3, **head)
    check_soundness(network.apply, partial(sample_scaled_params, network), shape)


@jax.custom_jvp
def negate_with_wrong_derivative(x):
    return -x


negate_with_wrong_derivative.defjvp(lambda primals, tangents: (-primals[0], tangents[0]))


@pytest.mark.slow
def test_bounds_are_sound_for_scaling_clipping_and_wrong_derivatives():
    def apply(params, obs):
        mean, scale, weights = params
        x = jnp.clip((obs - mean) / scale, -0.5, 0.7)
        x = jax.nn.leaky_relu(negate_with_wrong_derivative(x), 0.2) + jax.checkpoint(
            jax.lax.stop_gradient
        )(x)
        return x @ weights

    def make_params(obs, seed):
        rng = np.random.default_rng(seed)
        return [rng.normal(size=shape).astype(np.float32) for shape in [(1, 4), (1, 4), (4, 3)]]

    check_soundness(apply, make_params, (4,))


def compute_numpy_bounds(layers, lower, upper):
    """Return IBP's and CROWN-IBP's bounds for one input, through (matrix, bias) ReLU layers."""
    preactivation_bounds = []
    low, high = lower, upper
    for matrix, bias in layers:
        positive, negative = matrix.clip(min=0), matrix.clip(max=0)
        preactivation_bounds.append(
            (positive @ low + negative @ high + bias, positive @ high + negative @ low + bias)
        )
        low, high = (x.clip(min=0) for x in preactivation_bounds[-1])

    def compute_lower_bound(row):
        total = 0
        for depth in reversed(range(len(layers))):
            matrix, bias = layers[depth]
            total += row @ bias
            row = row @ matrix
            if depth == 0:
                break
            for i, (low, high) in enumerate(zip(*preactivation_bounds[depth - 1], strict=True)):
                if high <= 0:
                    row[i] = 0
                elif low < 0 and row[i] < 0:
                    row[i] *= high / (high - low)
                    total -= row[i] * low
                elif low < 0:
                    row[i] *= high > -low
        return total + np.minimum(row * lower, row * upper).sum()

    rows = np.eye(len(layers[-1][1]))
    return preactivation_bounds[-1], (
        [compute_lower_bound(row) for row in rows],
        [-compute_lower_bound(-row) for row in rows],
    )


def convert_to_matrix(kernel, bias, shape, stride):
    """Return the (matrix, bias) of a convolution of a channels-first image from 0 to 255."""
    size = len(kernel)
    rows = []
    for i in range(0, shape[1] - size + 1, stride):
        for j in range(0, shape[2] - size + 1, stride):
            for f in range(len(bias)):
                rows.append(np.zeros(shape))
                rows[-1][:, i : i + size, j : j + size] = kernel[..., f].transpose(2, 0, 1) / 255
    return np.reshape(rows, (len(rows), -1)), np.tile(bias, len(rows) // len(bias))


def test_bounds_match_numpy():
    conv = networks.Conv(3, 3, 2, pixels=True)
    head = networks.QHead(4, widths=(6,))
    obs = sample_observations((2, 5, 7))
    params = (
        sample_scaled_params(conv, obs),
        sample_scaled_params(head, np.zeros((1, 18), np.float32)),
    )

    def apply(params, obs):
        return head.apply(params[1], jax.nn.relu(conv.apply(params[0], obs)).reshape(len(obs), -1))

    layers = [convert_to_matrix(**params[0]["params"], shape=obs.shape[1:], stride=2)]
    layers += [(layer["kernel"], layer["bias"]) for layer in params[1]["params"].values()]
    compute_bounds = compile_bounds(apply)
    for radius in (0, 5, 40):
        input_bounds = [(x.ravel() + np.array([[-radius], [radius]])).clip(0, 255) for x in obs]
        expected = np.moveaxis(
            [compute_numpy_bounds(layers, *endpoints) for endpoints in input_bounds], 0, 2
        )
        assert_close(compute_bounds(params, obs, radius / 255), expected)


def test_probability_bounds_are_tight():
    lower, upper = np.log([1.0, 2, 3]), np.log([2.0, 6, 3])
    actual = jax.jit(robust.probability_bounds)(lower, upper)
    assert_close(actual, [[1 / 10, 2 / 7, 3 / 11], [2 / 7, 6 / 10, 3 / 6]])


def test_certificates_are_exact_for_linear_heads():
    rng = np.random.default_rng(0)
    obs = sample_observations((4,), count=200)
    weights = [rng.normal(size=(4, n)).astype(np.float32) for n in (3, 2)]
    weights[0] += 5  # This shifts all logits equally, which cancels in CROWN but not in IBP.
    allowed = np.broadcast_to([True, True, False], (1, 3))

    def apply(weights, obs):
        return jnp.where(allowed, obs @ weights[0], -jnp.inf), obs @ weights[1]

    margins = [w[:, 0] - w[:, 1] for w in weights]
    expected = np.all([abs(obs @ margin) > 0.2 * abs(margin).sum() for margin in margins], 0)
    assert 20 < expected.sum() < 180
    certified = jax.jit(partial(robust.certified, apply))
    np.testing.assert_array_equal(certified(weights, obs, 0.2), expected)
    assert certified(weights, obs, 0.0).all()
    for scale in (0, np.nan):  # A tie, and a diverged network.
        assert not certified([w * scale for w in weights], obs, 0.0).any()


def test_intervals_certify_where_crown_is_looser():
    def apply(_, x):
        return jnp.concatenate([jax.nn.relu(x) + 0.1, 0 * x], -1)

    assert jax.jit(partial(robust.certified, apply))((), np.array([[0.5]]), 1.0).all()


@pytest.mark.slow
def test_no_attack_changes_a_certified_action():
    network = networks.QNetwork(networks.Mlp((16, 16)), 4)
    obs = 3 * sample_observations((5,), count=300)
    params = sample_scaled_params(network, obs)
    is_certified = jax.jit(partial(robust.certified, network.apply))(params, obs, 0.2)
    attacked = robust.pgd(network.apply, params, obs, 0.2, steps=30, key=jax.random.key(0))
    is_changed = network.apply(params, attacked).argmax(-1) != network.apply(params, obs).argmax(-1)
    assert min(is_certified.sum(), is_changed.sum()) > 10
    assert not (is_certified & is_changed).any()


def test_microbatched_bounds_match_full_batch(monkeypatch):
    weights, obs = np.random.default_rng(0).standard_normal((2, 7, 7), np.float32)

    def apply(weights, obs):
        return jax.nn.relu(obs @ weights) @ weights

    def compute_bounds():  # A new lambda is traced on each call.
        return jax.jit(lambda: robust.crown_bounds(apply, weights, obs, 0.1))()

    expected = compute_bounds()
    monkeypatch.setattr(robust.bounds, "_MICROBATCH_ELEMENTS", 21)
    np.testing.assert_allclose(compute_bounds(), expected, atol=1e-5)
