"""A NaN target affects the gradient exactly when its sample is valid."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlkit import losses

_rng = np.random.default_rng(0)
OUTPUTS = _rng.normal(size=(3, 2, 2)).astype(np.float32)
ACTION, ONES = np.array([0, 1, 0]), np.ones(3, np.float32)
TARGET = np.float32([0.5, np.nan, -1])
VALID = np.array([True, False, True])

# Each takes a [B, A] prediction and a [B] target.
LOSSES = {
    "value": lambda x, target: losses.value_loss(x[:, 0], target),
    "huber": lambda x, target: losses.huber_loss(x[:, 0], target),
    "policy_gradient": lambda x, target: losses.policy_gradient_loss(x, ACTION, target),
    "clipped_policy": lambda x, target: losses.clipped_policy_loss(x, ACTION, target, target),
    "clipped_value": lambda x, target: losses.clipped_value_loss(x[:, 0], ONES, target),
    "q_learning": lambda x, target: losses.q_learning_loss(
        x, ACTION, target, ONES, x, distance=lambda a, b: (a - b) ** 4
    ),
    "soft_critic": lambda x, target: losses.soft_critic_loss(
        x, ACTION, target, ONES, x, x, temperature=0.1
    ),
    "soft_actor": lambda x, target: losses.soft_actor_loss(
        x, jnp.stack([target, ONES], -1), temperature=0.1
    ),
    "soft_forward_kl": lambda x, target: losses.soft_forward_kl_loss(
        x, jnp.stack([target, ONES], -1), temperature=0.1
    ),
    "quantile": lambda x, target: losses.quantile_q_loss(
        x[..., None] * OUTPUTS, ACTION, target, ONES, OUTPUTS
    ),
    "categorical": lambda x, target: losses.categorical_q_loss(
        x[..., None] * OUTPUTS, ACTION, target, ONES, OUTPUTS, atoms=np.float32([-2, 2])
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[] if x == "value" else pytest.mark.slow) for x in LOSSES]
)
def test_masked_mean_removes_a_nan_target_from_the_gradient(name):
    def compute_mean(prediction, target, valid):
        return losses.masked_mean(LOSSES[name](prediction, target), valid)

    @jax.jit
    def compute_gradients(prediction):  # The targets are constants, which XLA may fold.
        gradient = functools.partial(jax.grad(compute_mean), prediction)
        finite_target = np.nan_to_num(TARGET)
        return gradient(TARGET, VALID), gradient(finite_target, VALID), gradient(TARGET, ONES > 0)

    actual, expected, unmasked_gradient = compute_gradients(OUTPUTS[..., 0])
    assert expected.any()
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert not np.isfinite(unmasked_gradient).all()


def test_losses_have_forward_mode_derivatives():
    compute_gradients = jax.jit(jax.jacfwd(lambda x: losses.value_loss(x, ONES).sum()))
    assert compute_gradients(np.float32([2, 3, 4])).tolist() == [2, 4, 6]


def test_masked_mean_grad_removes_a_nan_target_from_any_loss():
    def compute_loss(weight, target):
        return (weight - target) ** 2, {}

    gradient, _ = losses.masked_mean_grad(compute_loss, 1.0, TARGET, valid=VALID)
    assert gradient == pytest.approx(2 * np.mean(1 - TARGET[VALID]))
