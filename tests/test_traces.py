"""The returns with eligibility traces: TD(lambda), Q(lambda), GAE and V-trace."""

from functools import partial

import jax
import numpy as np
import pytest
import rlax
from transitions import (
    DISCOUNT,
    NEXT_ACTION,
    REWARD,
    SHAPE,
    TRUNCATED,
    VALID,
    assert_close,
    get_episode_range,
    inject_nans,
    make_transformed_call,
    map_valid_samples,
    sample_normal,
)

from rlkit import returns
from rlkit.errors import ConfigError

VALUE = sample_normal(1)
NEXT_Q = sample_normal(2, 4)
LOG_RATIO = sample_normal(3)
NEXT_VALUE = np.where(TRUNCATED, sample_normal(4), np.roll(VALUE, -1, 0))
TD_ERROR = REWARD + DISCOUNT * NEXT_VALUE - VALUE
LAMBDAS = np.random.default_rng(5).uniform(size=SHAPE).astype(np.float32)


def compute_forward_view(next_value, lambdas):
    """Compute lambda returns in the forward view, as a weighted mean of the n-step returns."""

    def compute_return(t, b):
        lambda_return = 0
        reward_sum = 0
        cumulative_discount = 1
        remaining_weight = 1
        timesteps = get_episode_range(t, b)
        for u in timesteps:
            reward_sum += cumulative_discount * REWARD[u, b]
            cumulative_discount *= DISCOUNT[u, b]
            lambda_ = 0 if u == timesteps[-1] else lambdas[u, b]
            weight = remaining_weight * (1 - lambda_)
            lambda_return += weight * (reward_sum + cumulative_discount * next_value[u, b])
            remaining_weight -= weight
        return lambda_return

    return map_valid_samples(compute_return)


def compute_decayed_sum(errors, decay):
    return map_valid_samples(
        lambda t, b: sum(decay[t:u, b].prod() * errors[u, b] for u in get_episode_range(t, b))
    )


def check_returns(function, expected, next_values, **kwargs):
    """Assert the result, and that NaN in ignored inputs changes neither it nor its gradients."""
    call = make_transformed_call(
        lambda *args: function(*args[:5], **dict(zip(kwargs, args[5:], strict=True)))
    )
    actual, grads = call(REWARD, DISCOUNT, next_values, TRUNCATED, VALID, *kwargs.values())
    assert_close(actual, expected)
    nan_args = inject_nans(REWARD), inject_nans(DISCOUNT), inject_nans(next_values, terminal=True)
    nan_result = call(*nan_args, TRUNCATED, VALID, *map(inject_nans, kwargs.values()))
    jax.tree.map(assert_close, nan_result, (actual, grads))


def test_n_step_returns():
    check_returns(
        returns.n_step_returns, compute_forward_view(NEXT_VALUE, np.ones(SHAPE)), NEXT_VALUE
    )


def test_lambda_returns():
    check_returns(
        returns.lambda_returns,
        compute_forward_view(NEXT_VALUE, LAMBDAS),
        NEXT_VALUE,
        lambda_=LAMBDAS,
    )


def test_watkins_cuts_the_trace_before_an_exploratory_action():
    expected = compute_forward_view(NEXT_Q.max(-1), 0.8 * (NEXT_Q.argmax(-1) == NEXT_ACTION))
    check_returns(
        partial(returns.q_lambda_returns, lambda_=0.8), expected, NEXT_Q, next_action=NEXT_ACTION
    )


def test_gae():
    expected = compute_decayed_sum(TD_ERROR, 0.8 * DISCOUNT)
    check_returns(partial(returns.gae, lambda_=0.8), expected, NEXT_VALUE, value=VALUE)


def test_vtrace():
    log_ratio = np.where(LOG_RATIO > 1, 200, LOG_RATIO)  # Its ratio overflows float32.
    rho, trace = (np.minimum(np.exp(log_ratio.astype(float)), cap) for cap in (1.5, 0.9))
    target = VALID * VALUE + compute_decayed_sum(rho * TD_ERROR, DISCOUNT * trace)

    def compute_advantage(t, b):
        continues = len(get_episode_range(t, b)) > 1
        next_target = target[t + 1, b] if continues else NEXT_VALUE[t, b]
        return rho[t, b] * (REWARD[t, b] + DISCOUNT[t, b] * next_target - VALUE[t, b])

    vtrace = partial(returns.vtrace, max_rho=1.5, max_trace=0.9)
    advantage = map_valid_samples(compute_advantage)
    check_returns(vtrace, (target, advantage), NEXT_VALUE, value=VALUE, log_ratio=log_ratio)


def test_returns_do_not_cross_episode_boundary():
    @jax.jit
    def compute_first_two_targets(later_reward, lambda_):
        reward = jax.numpy.array([1, 1, 0, later_reward])
        value = np.array([0.0, 7, 20, 3])
        next_value = np.array([7.0, 20, 3, 4])
        truncated = np.array([False, True, False, False])
        valid = np.array([True, True, False, True])
        args = reward, np.full(4, 0.9), next_value, truncated, valid
        targets = (
            returns.lambda_returns(*args, lambda_=lambda_),
            returns.gae(*args, value=value, lambda_=lambda_) + value,
            returns.vtrace(*args, value=value, log_ratio=np.zeros(4), lambda_=lambda_)[0],
        )
        return [target[:2] for target in targets]

    for later_reward in (5.0, np.nan):
        assert_close(compute_first_two_targets(later_reward, 1.0), [[18.1, 19]] * 3)
        assert_close(compute_first_two_targets(later_reward, 0.0), [[7.3, 19]] * 3)


def test_returns_match_rlax():
    """rlax supports terminations, but neither truncations nor reset steps."""

    @jax.jit
    def compute_results(reward, discount, value, next_q, log_ratio):
        values = jax.numpy.append(value, 0.5)
        args = reward, discount, values[1:]
        masks = np.zeros(7, bool), np.ones(7, bool)
        actual = (
            returns.lambda_returns(*args, *masks, lambda_=0.8),
            returns.q_lambda_returns(reward, discount, next_q, *masks, lambda_=0.8),
            returns.gae(*args, *masks, value=value, lambda_=0.8),
            *returns.vtrace(
                *args, *masks, value=value, log_ratio=log_ratio, lambda_=0.8, max_rho=2
            ),
        )
        ratio = jax.numpy.exp(log_ratio)
        vtrace = rlax.vtrace_td_error_and_advantage(
            value, values[1:], reward, discount, ratio, 0.8, 2, 2
        )
        expected = (
            rlax.lambda_returns(*args, 0.8),
            rlax.q_lambda(0 * next_q, np.zeros(7, int), reward, discount, next_q, 0.8),
            rlax.truncated_generalized_advantage_estimation(reward, discount, 0.8, values),
            vtrace.errors + value,
            vtrace.pg_advantage,
        )
        return actual, expected

    assert_close(*compute_results(*(x[:, 0] for x in (REWARD, DISCOUNT, VALUE, NEXT_Q, LOG_RATIO))))


@pytest.mark.parametrize(
    ("overrides", "error"),
    [
        ({"lambda_": 1.1}, ConfigError),
        ({"lambda_": LAMBDAS[0]}, AssertionError),
        ({"value": VALUE[:, :1]}, AssertionError),
    ],
)
@pytest.mark.parametrize("function", [returns.gae, partial(returns.vtrace, log_ratio=LOG_RATIO)])
def test_out_of_range_lambda_or_mismatched_shape_raises(function, overrides, error):
    kwargs = {"value": VALUE, "lambda_": 0.9} | overrides
    with pytest.raises(error):
        jax.eval_shape(lambda: function(REWARD, DISCOUNT, NEXT_VALUE, TRUNCATED, VALID, **kwargs))
