from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transitions import assert_close

from rlkit import robust
from rlkit.errors import ConfigError

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(size=(6, 3)).astype(np.float32)
VECTORS = RNG.normal(size=(5, 6)).astype(np.float32)
IMAGES = RNG.choice([0, 3, 100, 250, 255], size=(5, 1, 2, 3)).astype(np.uint8)
KEY = jax.random.key(0)


def apply_linear(weights, obs):
    return obs.reshape(len(obs), -1) @ weights


def compute_numpy_pgd(weights, obs, radius, step_size, steps, low=-np.inf, high=np.inf):
    """Signed gradient ascent on the cross-entropy, in float64."""
    attacked = []
    for clean in obs.reshape(len(obs), -1).astype(float):
        x = clean
        label = np.argmax(clean @ weights)
        for _ in range(steps):
            probs = np.exp(x @ weights) / np.exp(x @ weights).sum()
            x = x + step_size * np.sign(weights @ (probs - np.eye(3)[label]))
            x = np.clip(np.clip(x, clean - radius, clean + radius), low, high)
        attacked.append(x)
    return np.reshape(attacked, obs.shape)


def test_uint8_epsilon_is_fraction_of_pixel_range_and_result_is_clipped():
    weights = WEIGHTS / 255
    attack = jax.jit(partial(robust.pgd, apply_linear, steps=5, step_size=2 / 255))
    assert_close(
        attack(weights, IMAGES, 8 / 255), compute_numpy_pgd(weights, IMAGES, 8, 2, 5, 0, 255)
    )
    actual = jax.jit(partial(robust.fgsm, apply_linear))(weights, IMAGES, 8 / 255)
    assert_close(actual, compute_numpy_pgd(weights, IMAGES, 8, 8, 1, 0, 255))


def test_float_epsilon_is_in_observation_units_and_result_is_within_limits():
    low = VECTORS.min(0) - 0.1
    high = VECTORS.max(0)
    actual = jax.jit(partial(robust.pgd, apply_linear, limits=(low, high)))(WEIGHTS, VECTORS, 2.0)
    assert_close(actual, compute_numpy_pgd(WEIGHTS, VECTORS, 2, 0.5, 10, low, high))


@pytest.mark.parametrize(("obs", "limits"), [(IMAGES, None), (VECTORS, (-0.5, 0.5))])
def test_epsilon_zero_returns_the_clean_input(obs, limits):
    attack = jax.jit(partial(robust.pgd, apply_linear, step_size=0.1, key=KEY, limits=limits))
    np.testing.assert_array_equal(attack(WEIGHTS, obs, 0.0), obs)


def test_random_start_is_uniform_within_input_bounds():
    obs = np.full((500, 6), 5, np.uint8)
    sample_start = jax.jit(
        lambda key: robust.pgd(apply_linear, WEIGHTS, obs, 10 / 255, step_size=0, key=key)
    )
    actual = np.asarray(sample_start(KEY))
    np.testing.assert_allclose(np.quantile(actual, [0, 0.5, 1]), [0, 7.5, 15], atol=0.4)
    assert (actual != sample_start(jax.random.key(1))).any()


def test_every_head_of_a_confident_policy_is_attacked():
    def apply(scale, x):
        return [jnp.stack([scale * x[:, i], -scale * x[:, i]], -1) for i in range(2)]

    actual = jax.jit(partial(robust.fgsm, apply))(1e3, np.array([[1.0, -1]]), 0.25)
    assert_close(actual, [[0.75, -0.75]])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epsilon": -0.1}, "epsilon must be positive or zero"),
        ({"epsilon": 8, "obs": IMAGES}, "epsilon must be from 0 to 1"),
        ({"obs": IMAGES.astype(np.float32)}, "range of float32 images"),
        ({"obs": VECTORS[0]}, "batch axis"),
        ({"steps": 0}, "steps"),
        ({"step_size": -1}, "step_size"),
        ({"limits": (1, -1)}, "limits"),
        ({"apply": lambda p, x: (x, x[:, 0])}, "only the logits"),
    ],
)
def test_invalid_argument_raises(overrides, message):
    arguments = {
        "apply": apply_linear,
        "params": WEIGHTS,
        "obs": VECTORS,
        "epsilon": 0.1,
    } | overrides
    with pytest.raises(ConfigError, match=message):
        jax.eval_shape(lambda: robust.pgd(**arguments))
