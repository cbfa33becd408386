import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlkit.losses import masked_mean, masked_mean_grad


def compute_mean_square(errors, valid):
    return masked_mean(errors**2, np.array(valid, bool))


def test_masked_mean_excludes_invalid_samples():
    assert compute_mean_square(np.array([2.0, 100.0]), [1, 0]) == 4
    assert compute_mean_square(np.array([2.0, np.nan]), [1, 0]) == 4


def test_masked_mean_is_zero_without_valid_samples():
    value, grad = jax.value_and_grad(compute_mean_square)(np.array([2.0, 100.0]), [0, 0])
    assert value == 0
    assert grad.tolist() == [0, 0]


def test_masked_mean_raises_for_mismatched_mask_shape():
    with pytest.raises(AssertionError):
        compute_mean_square(np.ones((2, 1)), [1, 0])


def compute_regression_loss(weight, x, target):
    error = x @ weight - target["y"]
    return error**2, {"error": error}


# On the CPU: one microbatch (twice), equal microbatches, padded ones, and oversized samples.
@pytest.mark.parametrize(
    ("shape", "feature_count"),
    [((4, 3), 5), ((7,), 187_500), ((4, 3), 700_000), ((7,), 300_000), ((2,), 2_500_000)],
)
@pytest.mark.parametrize("valid_fraction", [0.6, 0])
def test_microbatched_gradient_matches_numpy_reference(shape, feature_count, valid_fraction):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((*shape, feature_count), np.float32)
    weight = rng.normal(size=feature_count) / feature_count**0.5
    y = rng.normal(size=shape)
    valid = rng.random(shape) < valid_fraction
    assert valid.any() == bool(valid_fraction)

    grad = jax.jit(functools.partial(masked_mean_grad, compute_regression_loss))
    actual, metrics = grad(weight, x, {"y": y}, valid=valid)
    error = (x @ weight - y)[valid]
    valid_count = max(valid.sum(), 1)
    np.testing.assert_allclose(actual, 2 * error @ x[valid] / valid_count, atol=1e-3)
    np.testing.assert_allclose(metrics["error"], error.sum() / valid_count, atol=1e-3)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU limits a microbatch")
@pytest.mark.parametrize(("channel_count", "expected_size"), [(1, 12), (30, 4), (200, 1)])
def test_microbatch_size_follows_the_largest_activation(channel_count, expected_size):
    batch_sizes = []

    def compute_loss(weight, x):
        batch_sizes.append(len(x))
        return jnp.tanh(x[..., None] * weight[None, None]).sum((1, 2)), ()

    grad = functools.partial(masked_mean_grad, compute_loss, valid=np.ones(12, bool))
    jax.eval_shape(grad, np.ones(channel_count), np.ones((12, 10_000)))
    assert batch_sizes[-1] == expected_size


def test_transposed_batch_raises():
    with pytest.raises(AssertionError):
        masked_mean_grad(
            compute_regression_loss,
            np.ones(5),
            np.ones((3, 2, 5)),
            {"y": np.ones((2, 3))},
            valid=np.ones((2, 3)),
        )


@pytest.mark.parametrize("feature_count", [2, 187_500])  # One microbatch, and two.
def test_recurrent_microbatches_contain_whole_sequences_and_distinct_keys(feature_count):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 5, feature_count), np.float32)
    initial_sum = rng.normal(size=5)
    valid = rng.random((3, 5)) < 0.7

    def compute_loss(weight, x, *, state, key):
        cumulative_sum = state["sum"][None] + x[..., 0].cumsum(0)
        return weight * cumulative_sum, {"noise": jax.random.normal(key) + 0 * cumulative_sum}

    grad = jax.jit(functools.partial(masked_mean_grad, compute_loss))
    key = jax.random.key(0)
    actual, metrics = grad(1.0, x, valid=valid, state={"sum": initial_sum}, key=key)
    assert actual == pytest.approx((initial_sum + x[..., 0].cumsum(0))[valid].mean(), abs=1e-5)
    microbatch_indices = [0] * 5 if feature_count == 2 else [0, 0, 0, 1, 1]
    keys = jax.random.split(key, max(microbatch_indices) + 1)
    noise = np.array([jax.random.normal(key) for key in keys])
    expected_noise = np.tile(noise[microbatch_indices], (3, 1))[valid].mean()
    assert metrics["noise"] == pytest.approx(expected_noise, abs=1e-5)
