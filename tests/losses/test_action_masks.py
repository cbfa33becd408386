"""With masked actions, each loss equals that of an action space without them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlkit import losses, returns, spaces

MASK = np.array([True, False, True, False, True])
LOGITS, Q, NEXT_Q = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)
REWARD = np.float32([1, -1, 0.5, 2])
DISCOUNT = np.float32([0.9, 0.9, 0, 0.9])
ACTION = np.zeros(4, np.int32)
VALID = np.ones(4, bool)


def compute_losses(logits, q, next_q):
    transition = ACTION, REWARD, DISCOUNT
    uniform_probs = jnp.full(q.shape, 1 / q.shape[-1])
    target_entropy = losses.target_entropy(logits.shape[-1], share=0.8)
    return {
        "entropy": losses.entropy_loss(logits),
        "policy_gradient": losses.policy_gradient_loss(logits, ACTION, REWARD),
        "clipped": losses.clipped_policy_loss(logits, ACTION, REWARD, -DISCOUNT),
        "q_learning": losses.q_learning_loss(q, *transition, next_q),
        "double_q": losses.double_q_loss(q, *transition, next_q, logits),
        "expected_sarsa": losses.expected_sarsa_loss(q, *transition, next_q, uniform_probs),
        "q_lambda": returns.q_lambda_returns(REWARD, DISCOUNT, next_q, ~VALID, VALID, lambda_=0.5),
        "soft_actor": losses.soft_actor_loss(logits, q, temperature=0.3),
        "soft_forward_kl": losses.soft_forward_kl_loss(logits, q, temperature=0.3),
        "soft_critic": losses.soft_critic_loss(q, *transition, next_q, logits, temperature=0.3),
        "temperature": losses.temperature_loss(jnp.float32(-1), logits, target=target_entropy),
    }


def compute_losses_and_gradients(restrict):
    def sum_losses(outputs):
        sample_losses = compute_losses(*map(restrict, outputs))
        return sum(loss.sum() for loss in sample_losses.values()), sample_losses

    grads, sample_losses = jax.jit(jax.grad(sum_losses, has_aux=True))((LOGITS, Q, NEXT_Q))
    return sample_losses | {"gradients": np.stack(grads)}


def test_masking_equals_removing_the_actions():
    expected = compute_losses_and_gradients(lambda outputs: outputs[:, MASK])
    actual = compute_losses_and_gradients(lambda outputs: spaces.apply_action_mask(outputs, MASK))
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 1e-5, 1e-5, False, err_msg=name)


@pytest.mark.parametrize(("discount", "expected_target"), [(0.0, 1.0), (0.5, 3.0)])
def test_final_observation_without_an_allowed_action(discount, expected_target):
    @jax.jit
    def compute_error():
        next_q = spaces.apply_action_mask(jnp.array([2.0, 4.0]), jnp.zeros(2, bool))
        transition = jnp.int32(0), jnp.float32(1), jnp.float32(discount)
        return losses.q_learning_loss(jnp.zeros(2), *transition, next_q, distance=jnp.subtract)

    assert -compute_error() == expected_target
