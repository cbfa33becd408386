from functools import partial

import jax
import numpy as np
import pytest
from scipy import special
from transitions import (
    ACTION,
    DISCOUNT,
    REWARD,
    VALID,
    assert_close,
    inject_nans,
    make_transformed_call,
    map_valid_samples,
    sample_normal,
)

from rlkit import losses
from rlkit.errors import ConfigError

LOGITS, Q1, Q2, NEXT_Q1, NEXT_Q2 = (sample_normal(seed, 4) for seed in range(5))
PROBS = np.exp(LOGITS) / np.exp(LOGITS).sum(-1, keepdims=True)


def compute_soft_value(index, *critics):
    total = 0
    for action, probability in enumerate(PROBS[index]):
        min_q = min(q[index][action] for q in critics)
        total += probability * (min_q - 0.3 * np.log(probability))
    return total


def test_soft_value_takes_the_minimum_for_each_action():
    call = jax.jit(partial(losses.soft_value, temperature=0.5))
    assert_close(call(np.zeros(2), (np.array([1.0, 4]), np.array([2.0, 3]))), 2.3466)


def test_soft_value_ignores_masked_actions():
    call = jax.jit(jax.value_and_grad(partial(losses.soft_value, temperature=0.5)))
    actual, grad = call(np.array([0, -np.inf, -200]), np.array([1, np.nan, 5]))
    assert_close(actual, 1)
    assert_close(grad, 0)


def test_critic_loss():
    def compute_loss(q1, q2, action, reward, discount, next_q1, next_q2, *other_args):
        return losses.soft_critic_loss(
            (q1, q2), action, reward, discount, (next_q1, next_q2), *other_args, temperature=0.3
        )

    target = map_valid_samples(
        lambda *i: REWARD[i] + DISCOUNT[i] * compute_soft_value(i, NEXT_Q1, NEXT_Q2)
    )
    errors = [map_valid_samples(lambda *i, q=q: q[i][ACTION[i]] - target[i]) for q in (Q1, Q2)]
    current_args = map(inject_nans, (Q1, Q2, ACTION, REWARD, DISCOUNT))
    next_args = (inject_nans(x, terminal=True) for x in (NEXT_Q1, NEXT_Q2, LOGITS))
    actual, grads = make_transformed_call(compute_loss)(*current_args, *next_args, VALID)
    assert_close(actual, errors[0] ** 2 + errors[1] ** 2)
    for i, error in enumerate(errors):
        assert_close(grads.pop(i), 2 * error[..., None] * np.eye(4)[ACTION])
    assert not any(grad.any() for grad in grads.values())


def test_critic_loss_with_one_critic_and_another_distance():
    compute_loss = jax.jit(
        partial(losses.soft_critic_loss, temperature=0.3, distance=jax.numpy.subtract)
    )
    expected = map_valid_samples(
        lambda *i: Q1[i][ACTION[i]] - REWARD[i] - DISCOUNT[i] * compute_soft_value(i, NEXT_Q1)
    )
    assert_close(compute_loss(Q1, ACTION, REWARD, DISCOUNT, NEXT_Q1, LOGITS, VALID), expected)


def test_actor_loss():
    def compute_loss(logits, q1, q2, valid):
        return losses.soft_actor_loss(logits, (q1, q2), valid, temperature=0.3)

    actual, grads = make_transformed_call(compute_loss)(*map(inject_nans, (LOGITS, Q1, Q2)), VALID)
    expected = map_valid_samples(lambda *i: -compute_soft_value(i, Q1, Q2))
    assert_close(actual, expected)
    action_cost = 0.3 * np.log(PROBS) - np.minimum(Q1, Q2)
    assert_close(grads.pop(0), VALID[..., None] * PROBS * (action_cost - expected[..., None]))
    assert not any(grad.any() for grad in grads.values())
    differentiate_temperature = jax.grad(
        lambda t: losses.soft_actor_loss(LOGITS, Q1, temperature=t).sum()
    )
    assert jax.jit(differentiate_temperature)(0.3) == 0


def test_forward_kl_loss_matches_scipy():
    def compute_loss(logits, q1, q2, valid):
        return losses.soft_forward_kl_loss(logits, (q1, q2), valid, temperature=0.3)

    actual, grads = make_transformed_call(compute_loss)(*map(inject_nans, (LOGITS, Q1, Q2)), VALID)
    target = special.softmax(np.minimum(Q1, Q2) / 0.3, axis=-1)
    assert_close(actual, VALID * 0.3 * special.rel_entr(target, PROBS).sum(-1))
    assert_close(grads.pop(0), VALID[..., None] * 0.3 * (PROBS - target))
    assert not any(grad.any() for grad in grads.values())


def test_only_forward_kl_loss_has_a_gradient_for_a_saturated_policy():
    logits = np.array([200.0, 0.0])
    q = np.array([0.0, 10.0])
    assert_close(jax.grad(losses.soft_actor_loss)(logits, q, temperature=0.1), [0, 0])
    assert_close(jax.grad(losses.soft_forward_kl_loss)(logits, q, temperature=0.1), [0.1, -0.1])


@pytest.mark.parametrize(("p", "entropy"), [(0.050532, 0.2), (0.287731, 0.6)])
def test_temperature_increases_only_while_entropy_is_below_target(p, entropy):
    def compute_loss(log_temperature, logits):
        valid = np.array([True, False])
        return losses.temperature_loss(log_temperature, logits, valid, target=0.5).sum()

    logits = np.log([[p, 1 - p], [np.nan, np.nan]])
    actual, (grad, logits_grad) = jax.jit(jax.value_and_grad(compute_loss, (0, 1)))(-2.0, logits)
    np.testing.assert_allclose([actual, grad], np.array([-2, 1]) * (entropy - 0.5), atol=1e-3)
    assert not logits_grad.any()


def test_target_entropy():
    assert_close(losses.target_entropy(4, share=0.98), 1.3586)
    assert losses.target_entropy(4, nats=0.5) == 0.5
    for nats in (1.5, -4, np.nan):
        with pytest.raises(ConfigError, match=r"from 0 to 1\.3863"):
            losses.target_entropy(4, nats=nats)
        with pytest.raises(ConfigError, match=r"from 0 to 1\.3863"):
            losses.temperature_loss(0.0, LOGITS, target=nats)
    for kwargs in ({}, {"share": 0.5, "nats": 0.5}, {"share": 1.1}):
        with pytest.raises(ConfigError, match="share"):
            losses.target_entropy(4, **kwargs)


def test_negative_temperature_or_mismatched_shape_raises():
    with pytest.raises(ConfigError, match="temperature"):
        losses.soft_value(LOGITS, Q1, temperature=-0.1)
    with pytest.raises(AssertionError):
        losses.soft_value(LOGITS, (Q1, Q2[..., :1]), temperature=0.1)
    compute_loss = jax.jit(partial(losses.soft_critic_loss, temperature=0.1))
    with pytest.raises(AssertionError):
        compute_loss(Q1, ACTION, REWARD[..., None], DISCOUNT, NEXT_Q1, LOGITS)
