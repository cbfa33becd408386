from functools import partial

import jax
import numpy as np
import pytest
import rlax
from transitions import (
    VALID,
    assert_close,
    inject_nans,
    make_transformed_call,
    map_valid_samples,
    sample_normal,
)

from rlkit.losses import huber_loss, masked_mean, value_loss


def test_value_loss_stops_target_gradient():
    value, target = np.array([1.0, 5.0]), np.array([3.0, 4.0])
    assert value_loss(value, target).tolist() == [4, 1]
    grads = jax.grad(lambda *args: value_loss(*args).sum(), (0, 1))(value, target)
    assert [grad.tolist() for grad in grads] == [[-4, 2], [0, 0]]


def test_a_column_does_not_broadcast_against_a_vector():
    with pytest.raises(AssertionError):
        value_loss(np.array([[1.0], [2.0]]), np.array([1.0, 2.0]))


def test_huber_loss():
    value, target = sample_normal(1), sample_normal(2)
    error = abs(value - target)

    def compute_reference(*index):
        return error[index] ** 2 / 2 if error[index] < 0.7 else 0.7 * (error[index] - 0.35)

    call = make_transformed_call(partial(huber_loss, delta=0.7))
    actual, grads = call(inject_nans(value), inject_nans(target), VALID)
    assert_close(actual, map_valid_samples(compute_reference))
    assert_close(actual, VALID * jax.jit(rlax.huber_loss)(error, 0.7))
    assert_close(grads[0], VALID * np.clip(value - target, -0.7, 0.7))
    assert not grads[1].any()


def test_invalid_samples_affect_neither_mean_nor_gradient():
    @jax.jit
    @jax.value_and_grad
    def compute_mean_loss(value, target, valid):
        return masked_mean(value_loss(value, target, valid), valid)

    for valid, expected in [([True, False], [4, 4, 0]), ([False, False], [0, 0, 0])]:
        loss, grad = compute_mean_loss(np.array([2.0, 100]), np.array([0, np.nan]), np.array(valid))
        assert [loss, *grad.tolist()] == expected
