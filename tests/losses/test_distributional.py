from functools import partial

import jax
import numpy as np
import pytest
import rlax
from transitions import (
    ACTION,
    DISCOUNT,
    NEXT_ACTION,
    REWARD,
    VALID,
    assert_close,
    inject_nans,
    make_transformed_call,
    map_valid_samples,
    sample_normal,
)

from rlkit import losses

OUTPUTS = sample_normal(1, 4, 5)
NEXT_OUTPUTS = sample_normal(2, 4, 5)
ARGS = OUTPUTS, ACTION, REWARD, DISCOUNT, NEXT_OUTPUTS
ATOMS = np.array([-2, -0.5, 0, 1, 1.5], np.float32)
TAUS = (np.arange(5) + 0.5) / 5
categorical_loss = partial(losses.categorical_q_loss, atoms=ATOMS)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def compute_categorical_reference(*index, next_action=None):
    next_probs = softmax(NEXT_OUTPUTS[index])
    bootstrap_action = (next_probs @ ATOMS).argmax() if next_action is None else next_action[index]
    target = np.zeros(5)
    for atom, probability in zip(ATOMS, next_probs[bootstrap_action], strict=True):
        target_return = np.clip(REWARD[index] + DISCOUNT[index] * atom, ATOMS[0], ATOMS[-1])
        upper = max(1, np.searchsorted(ATOMS, target_return))
        fraction = (target_return - ATOMS[upper - 1]) / (ATOMS[upper] - ATOMS[upper - 1])
        target[upper - 1] += probability * (1 - fraction)
        target[upper] += probability * fraction
    return -target @ np.log(softmax(OUTPUTS[index][ACTION[index]]))


def compute_quantile_reference(*index, delta, next_action=None):
    next_quantiles = NEXT_OUTPUTS[index]
    greedy_action = next_quantiles.mean(-1).argmax()
    bootstrap_action = greedy_action if next_action is None else next_action[index]
    total = 0
    for tau, quantile in zip(TAUS, OUTPUTS[index][ACTION[index]], strict=True):
        for next_return in next_quantiles[bootstrap_action]:
            error = REWARD[index] + DISCOUNT[index] * next_return - quantile
            huber = error**2 / 2 if abs(error) < delta else delta * (abs(error) - delta / 2)
            total += abs(tau - (error < 0)) * (huber if delta else abs(error)) / 5
    return total


def compute_rlax_categorical(logits, action, reward, discount, next_logits):
    return rlax.categorical_q_learning(ATOMS, logits, action, reward, discount, ATOMS, next_logits)


def compute_rlax_quantile(quantiles, action, reward, discount, next_quantiles):
    return rlax.quantile_q_learning(
        quantiles.T, TAUS, action, reward, discount, next_quantiles.T, next_quantiles.T, 0.7
    )


@pytest.mark.parametrize(
    ("loss", "numpy_reference", "rlax_reference"),
    [
        (categorical_loss, compute_categorical_reference, compute_rlax_categorical),
        (
            partial(losses.quantile_q_loss, delta=0.7),
            partial(compute_quantile_reference, delta=0.7),
            compute_rlax_quantile,
        ),
    ],
)
def test_loss_and_gradient_match_numpy_and_rlax(loss, numpy_reference, rlax_reference):
    call = make_transformed_call(loss)
    valid_args = [x[VALID] for x in ARGS]
    expected, expected_grad = jax.jit(jax.vmap(jax.value_and_grad(rlax_reference)))(*valid_args)
    nan_args = *map(inject_nans, ARGS[:4]), inject_nans(NEXT_OUTPUTS, terminal=True)
    for args in (ARGS, nan_args):
        actual, grads = call(*args, VALID)
        assert_close(actual, map_valid_samples(numpy_reference))
        assert_close(actual[VALID], expected)
        assert_close(grads[0][VALID], expected_grad)
        assert not any(grad.any() for grad in (grads.pop(0)[~VALID], *grads.values()))


@pytest.mark.parametrize(
    ("loss", "numpy_reference"),
    [
        (categorical_loss, compute_categorical_reference),
        (partial(losses.quantile_q_loss, delta=0), partial(compute_quantile_reference, delta=0)),
    ],
)
def test_explicit_next_action_overrides_greedy_action(loss, numpy_reference):
    actual = jax.jit(loss)(*ARGS, VALID, next_action=inject_nans(NEXT_ACTION, terminal=True))
    assert_close(actual, map_valid_samples(partial(numpy_reference, next_action=NEXT_ACTION)))


def test_projection_conserves_probability_on_atoms_and_outside_support():
    logits = np.broadcast_to(OUTPUTS[0, 0], (3, 4, 5))
    actual = jax.jit(categorical_loss)(
        logits, np.zeros(3, int), np.array([-9.0, 1, 9]), np.zeros(3), logits
    )
    assert_close(actual, -np.log(softmax(logits[0, 0]))[[0, 3, 4]])


@pytest.mark.parametrize("loss", [categorical_loss, losses.quantile_q_loss])
@pytest.mark.parametrize("argument_index", range(6))
def test_broadcastable_argument_raises(loss, argument_index):
    args = [*ARGS, VALID]
    args[argument_index] = args[argument_index][:, :1]
    with pytest.raises(AssertionError):
        jax.eval_shape(loss, *args)
