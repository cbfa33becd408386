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
    TRUNCATED,
    VALID,
    VALID_INDICES,
    assert_close,
    get_episode_range,
    inject_nans,
    make_transformed_call,
    map_valid_samples,
    sample_normal,
)

from rlkit import losses

Q = sample_normal(1, 4)
NEXT_Q = sample_normal(2, 4)
NEXT_ONLINE_Q = sample_normal(3, 4)
NEXT_PROBS = np.exp(NEXT_ONLINE_Q) / np.exp(NEXT_ONLINE_Q).sum(-1, keepdims=True)
ARGS = Q, ACTION, REWARD, DISCOUNT, NEXT_Q

# Each loss, its extra arguments, the value that it bootstraps from, and rlax's TD error.
ONE_STEP_CASES = [
    (losses.q_learning_loss, [], lambda i: max(NEXT_Q[i]), rlax.q_learning),
    (losses.sarsa_loss, [NEXT_ACTION], lambda i: NEXT_Q[i][NEXT_ACTION[i]], rlax.sarsa),
    (
        losses.expected_sarsa_loss,
        [NEXT_PROBS],
        lambda i: NEXT_Q[i] @ NEXT_PROBS[i],
        rlax.expected_sarsa,
    ),
    (
        losses.double_q_loss,
        [NEXT_ONLINE_Q],
        lambda i: NEXT_Q[i][NEXT_ONLINE_Q[i].argmax()],
        rlax.double_q_learning,
    ),
]


def check_td_loss(loss, compute_target, extra_args, nan_extra_args):
    """Assert the squared TD error and its gradient, with and without NaN in ignored inputs."""
    error = map_valid_samples(lambda *i: Q[i][ACTION[i]] - compute_target(*i))
    call = make_transformed_call(loss)
    nan_args = *map(inject_nans, ARGS[:4]), inject_nans(NEXT_Q, terminal=True), *nan_extra_args
    for args in ((*ARGS, *extra_args), nan_args):
        actual, grads = call(*args, VALID)
        assert_close(actual, error**2)
        assert_close(grads.pop(0), 2 * error[..., None] * np.eye(4)[ACTION])
        assert not any(grad.any() for grad in grads.values())
    return actual


@pytest.mark.parametrize(("loss", "extra_args", "next_value", "rlax_reference"), ONE_STEP_CASES)
def test_one_step_losses(loss, extra_args, next_value, rlax_reference):
    nan_extra_args = [inject_nans(x, terminal=True) for x in extra_args]
    actual = check_td_loss(
        loss, lambda *i: REWARD[i] + DISCOUNT[i] * next_value(i), extra_args, nan_extra_args
    )
    valid_args = [x[VALID] for x in (*ARGS, *extra_args)]
    td_error = jax.jit(jax.vmap(rlax_reference))(*valid_args)
    assert_close(actual[VALID], np.square(td_error))


def test_n_step_q_loss():
    def compute_target(t, b):
        timesteps = get_episode_range(t, b)
        rewards = sum(DISCOUNT[t:u, b].prod() * REWARD[u, b] for u in timesteps)
        return rewards + DISCOUNT[timesteps, b].prod() * max(NEXT_Q[timesteps[-1], b])

    check_td_loss(losses.n_step_q_loss, compute_target, [TRUNCATED], [TRUNCATED])


@jax.jit
def compute_targets(discount, next_q):
    """Compute the Q-learning, SARSA, expected SARSA and double Q targets for a reward of 1."""
    args = np.zeros(2), np.array(0), np.array(1.0), discount, next_q
    options = {"distance": lambda value, target: target}
    return (
        losses.q_learning_loss(*args, **options),
        losses.sarsa_loss(*args, np.array(0), **options),
        losses.expected_sarsa_loss(*args, np.array([1.0, 0]), **options),
        losses.double_q_loss(*args, np.array([1.0, 0]), **options),
    )


@pytest.mark.parametrize(
    ("discount", "next_q", "expected"),
    [
        (0.9, [2, 5], [5.5, 2.8, 2.8, 2.8]),
        (0.9, [10, -np.inf], [10] * 4),  # A truncation, and a masked action.
        (0.0, [10, np.nan], [1] * 4),
    ],
)
def test_targets_match_hand_computed_values(discount, next_q, expected):
    assert_close(compute_targets(discount, np.array(next_q, float)), expected)


def test_nan_online_values_produce_nan_double_q_loss():
    args = [x[VALID_INDICES[0]] for x in ARGS]
    assert np.isnan(jax.jit(losses.double_q_loss)(*args, np.full(4, np.nan)))


@pytest.mark.parametrize("argument_index", range(7))
@pytest.mark.parametrize("reshape", [lambda x: x[..., None], lambda x: x[:, :1], lambda x: x[:, 0]])
def test_broadcastable_argument_raises(argument_index, reshape):
    args = [*ARGS, NEXT_PROBS, VALID]
    args[argument_index] = reshape(args[argument_index])
    with pytest.raises(AssertionError):
        jax.eval_shape(partial(losses.expected_sarsa_loss, distance=jax.numpy.subtract), *args)
