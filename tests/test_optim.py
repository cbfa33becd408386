import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from rlkit import optim, schedules


def compute_first_update(transformation, grads, **extra_args):
    return jax.jit(transformation.update)(grads, transformation.init(grads), **extra_args)[0]


@pytest.mark.parametrize(("semantics", "expected"), [("tf1", -0.099995), ("torch", -5.0)])
def test_first_rmsprop_update(semantics, expected):
    rmsprop = optim.rmsprop(1, decay=0.99, eps=0.01, semantics=semantics)
    assert compute_first_update(rmsprop, jnp.array(0.1)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("semantics", "expected"), [("tf1", -0.0957783), ("torch", -9.99001)])
def test_rmsprop_default_eps_depends_on_semantics(semantics, expected):
    update = compute_first_update(optim.rmsprop(1, semantics=semantics), jnp.array(0.1))
    assert update == pytest.approx(expected, rel=1e-5)


def test_rmsprop_defaults_to_torch_semantics():
    expected = -7e-4 * 0.01 / (0.1 * 0.01 + 1e-5)
    assert compute_first_update(optim.rmsprop(7e-4), jnp.array(0.01)) == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize("semantics", ["tf1", "torch"])
def test_rmsprop_matches_numpy_reference(semantics):
    rmsprop = optim.rmsprop(0.3, decay=0.9, eps=0.05, semantics=semantics)
    state = rmsprop.init(jnp.zeros(3))
    mean_square = 1.0 if semantics == "tf1" else 0.0
    for grad in np.random.default_rng(0).normal(size=(6, 3)):
        mean_square = 0.9 * mean_square + 0.1 * grad**2
        if semantics == "tf1":
            denominator = np.sqrt(mean_square + 0.05)
        else:
            denominator = np.sqrt(mean_square) + 0.05
        update, state = rmsprop.update(jnp.array(grad), state)
        np.testing.assert_allclose(update, -0.3 * grad / denominator, rtol=1e-4)


@pytest.mark.parametrize(
    ("mode", "max_norm", "expected"),
    [
        ("global", 6.5, [1.5, 2, 6, 0]),
        ("global", 20, [3, 4, 12, 0]),
        ("global", np.inf, [3, 4, 12, 0]),
        ("local", 6, [3, 4, 6, 0]),
        ("local", 1, [0.6, 0.8, 1, 0]),
        ("none", 1, [3, 4, 12, 0]),
    ],
)
def test_clipping(mode, max_norm, expected):
    grads = [jnp.array([3.0, 4.0]), jnp.array([12.0]), jnp.zeros(1)]
    actual = np.concatenate(compute_first_update(optim.clip(mode, max_norm), grads))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_annealing_follows_environment_steps():
    chain = optax.chain(optax.sgd(2.0), optim.anneal(schedules.linear(1, 0, 4e9)))
    assert compute_first_update(chain, jnp.array(1.0), step=3e9) == pytest.approx(-0.5)


def test_invalid_argument_error_lists_allowed_values():
    with pytest.raises(ValueError, match="'global', 'local' or 'none'"):
        optim.clip("ignore")
    with pytest.raises(ValueError, match="positive"):
        optim.clip("global", 0)
    with pytest.raises(ValueError, match="'tf1' or 'torch'"):
        optim.rmsprop(1, semantics="keras")


def test_gradient_statistics_cover_all_elements():
    grads = {"a": np.array([[1.0, -4], [2, 0]]), "b": np.array([7.0])}
    elements = np.array([1.0, -4, 2, 0, 7])
    expected = [np.linalg.norm(elements), elements.mean(), elements.std(), -4, 7]
    actual = optim.gradient_statistics(grads)
    names = ["grad_norm", "grad_mean", "grad_std", "grad_min", "grad_max"]
    np.testing.assert_allclose([actual[name] for name in names], expected, rtol=1e-5)
