from functools import partial

import jax
import numpy as np
import pytest
import rlax
from transitions import (
    ACTION,
    NEXT_ACTION,
    VALID,
    assert_close,
    inject_nans,
    make_transformed_call,
    map_valid_samples,
    sample_normal,
)

from rlkit import losses
from rlkit.errors import ConfigError

LOGITS = sample_normal(1, 4)
ADVANTAGE = sample_normal(2)
RATIO = np.exp(sample_normal(3) / 3)
PROBS = np.exp(LOGITS) / np.exp(LOGITS).sum(-1, keepdims=True)
OLD_LOG_PROB = np.log((PROBS * np.eye(4)[ACTION]).sum(-1) / RATIO).astype(np.float32)


def compute_surrogate_reference(*index):
    return -min(RATIO[index] * ADVANTAGE[index], np.clip(RATIO[index], 0.8, 1.2) * ADVANTAGE[index])


def test_clipped_policy_loss():
    call = make_transformed_call(losses.clipped_policy_loss)
    expected = map_valid_samples(compute_surrogate_reference)
    is_unclipped = np.isclose(expected, -RATIO * ADVANTAGE)
    assert 0 < is_unclipped.sum() < VALID.sum()
    args = LOGITS, ACTION, ADVANTAGE, OLD_LOG_PROB
    for inputs in (args, map(inject_nans, args)):
        actual, grads = call(*inputs, VALID)
        assert_close(actual, expected)
        assert_close(
            grads.pop(0), (is_unclipped * expected)[..., None] * (np.eye(4)[ACTION] - PROBS)
        )
        assert not any(grad.any() for grad in grads.values())
    rlax_reference = jax.jit(rlax.clipped_surrogate_pg_loss)
    assert_close(actual[VALID].mean(), rlax_reference(RATIO[VALID], ADVANTAGE[VALID], 0.2))

    actual, grads = call(
        LOGITS, ACTION, abs(ADVANTAGE), OLD_LOG_PROB - 200, VALID
    )  # The ratio overflows.
    assert_close(actual, -1.2 * abs(ADVANTAGE) * VALID)
    assert not grads[0].any()


def test_heads_are_clipped_by_their_joint_ratio():
    joint_log_prob = OLD_LOG_PROB + np.log((PROBS * np.eye(4)[NEXT_ACTION]).sum(-1))
    actual = jax.jit(losses.clipped_policy_loss)(
        (LOGITS, LOGITS), (ACTION, NEXT_ACTION), ADVANTAGE, joint_log_prob, VALID
    )
    assert_close(actual, map_valid_samples(compute_surrogate_reference))


def test_clipped_value_loss():
    value, target, old_value = args = sample_normal(4), sample_normal(5), sample_normal(6)

    def compute_reference(*index):
        clipped_value = old_value[index] + np.clip(value[index] - old_value[index], -0.5, 0.5)
        return max((value[index] - target[index]) ** 2, (clipped_value - target[index]) ** 2)

    call = make_transformed_call(partial(losses.clipped_value_loss, clip=0.5))
    expected = map_valid_samples(compute_reference)
    for inputs in (args, map(inject_nans, args)):
        actual, grads = call(*inputs, VALID)
        assert_close(actual, expected)
        assert_close(
            grads.pop(0), 2 * (value - target) * np.isclose(expected, (value - target) ** 2)
        )
        assert not any(grad.any() for grad in grads.values())


@jax.jit
def normalise_with_gradient(advantage, valid):
    result, pullback = jax.vjp(lambda x: losses.normalise_advantages(x, valid), advantage)
    return result, pullback(ADVANTAGE)[0]


def test_only_valid_advantages_are_normalised():
    actual, grad = normalise_with_gradient(inject_nans(ADVANTAGE), VALID)
    assert_close(actual, VALID * (ADVANTAGE - ADVANTAGE[VALID].mean()) / ADVANTAGE[VALID].std())
    assert np.isfinite(grad).all()


@pytest.mark.parametrize("valid_count", [0, 2, 7, 21])
def test_advantages_with_zero_variance_become_zero(valid_count):
    actual, grad = normalise_with_gradient(
        np.full_like(ADVANTAGE, 3.3), np.arange(21).reshape(7, 3) < valid_count
    )
    assert_close(actual, 0)
    assert np.isfinite(grad).all()


def test_a_single_valid_advantage_is_not_normalised():
    valid = np.arange(21).reshape(7, 3) == 4
    actual, _ = normalise_with_gradient(ADVANTAGE, valid)
    assert_close(actual, ADVANTAGE * valid)


def test_negative_clip_or_mismatched_shape_raises():
    with pytest.raises(ConfigError, match="clip must be positive or zero"):
        losses.clipped_value_loss(OLD_LOG_PROB, OLD_LOG_PROB, OLD_LOG_PROB, clip=-0.2)
    with pytest.raises(AssertionError):
        losses.clipped_value_loss(OLD_LOG_PROB, OLD_LOG_PROB, OLD_LOG_PROB[:, :1])
    with pytest.raises(AssertionError):
        jax.eval_shape(losses.clipped_policy_loss, LOGITS, ACTION, ADVANTAGE, OLD_LOG_PROB[:, :1])
