from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlkit import targets
from rlkit.errors import ConfigError


@jax.jit
def compute_copied_indices(steps, period):
    """Return, after each call, the index of the call whose parameters the target contains."""

    def update(target, inputs):
        online, step = inputs
        target = targets.hard_update(target, online, step, period_steps=period)
        return target, target.params

    call_indices = jnp.arange(len(steps))
    _, copied_indices = jax.lax.scan(update, targets.init(jnp.int32(0)), (call_indices, steps))
    return copied_indices


@pytest.mark.parametrize(
    ("start", "stride", "period"),
    [(0, 1, 41), (0, 7, 41), (0, 80, 10_000), (0, 100, 41), (3 * 10**9, 80, 10_240)],
)
def test_hard_update_copies_when_step_crosses_multiple_of_period(start, stride, period):
    steps = [start + stride * i for i in range(400)]
    expected = [0]
    for i in range(1, 400):
        expected.append(i if steps[i] // period > steps[i - 1] // period else expected[-1])
    actual = np.asarray(compute_copied_indices(np.array(steps, float), period))
    assert len(set(actual)) == len(set(expected)) > 2
    if start:  # Here float32 rounds to 256 steps.
        np.testing.assert_allclose(np.unique(actual), np.unique(expected), atol=2)
    else:
        assert actual.tolist() == expected


def test_python_integer_step_does_not_overflow():
    target = targets.hard_update(targets.init(np.zeros(())), np.ones(()), 2**31, period_steps=10)
    assert (target.params, target.step) == (1, 2.0**31)


@pytest.mark.parametrize("init", [targets.init, jax.jit(targets.init)])
def test_the_target_can_be_donated_with_the_online_parameters(init):
    traced_steps = []

    @partial(jax.jit, donate_argnums=(0, 1))
    def update(online, target, step):
        traced_steps.append(step)
        return online + 1, targets.hard_update(target, online + 1, step, period_steps=10)

    online = jnp.zeros(3)
    target = init(online)
    target_history = []
    for step in (6.0, 12.0, 18.0):
        online, target = update(online, target, step)
        target_history.append(target.params.tolist()[0])
    assert target_history == [0, 2, 2]
    assert len(traced_steps) == 1


def test_polyak_update():
    old, new = np.random.default_rng(0).normal(size=(2, 2, 3)).astype(np.float32)
    taus = np.array([0, 0.1, 1], np.float32)

    def update_twice(tau):
        online = {"w": new, "half": new.astype("float16"), "count": np.int32(7)}
        target = targets.init({"w": old, "half": old.astype("float16"), "count": np.int32(0)})
        step = partial(targets.polyak_update, online=online, tau=tau)
        return jax.lax.fori_loop(0, 2, lambda _, target: step(target), target).params

    actual = jax.device_get(jax.jit(jax.vmap(update_twice))(taus))
    expected = [new + (1 - tau) ** 2 * (old - new) for tau in taus]
    np.testing.assert_allclose(actual["w"], expected, atol=1e-6)
    np.testing.assert_allclose(actual["half"], expected, atol=1e-2)
    assert actual["count"].tolist() == [7] * 3


@pytest.mark.parametrize(
    ("dtype", "online", "tau", "update_count"),
    [("bfloat16", 2, 1e-3, 2000), ("float16", 2, 1e-4, 2000), ("float32", 1.002, 1e-5, 500_000)],
)
def test_polyak_steps_below_the_precision_accumulate(dtype, online, tau, update_count):
    def update(_, target):
        return targets.polyak_update(target, jnp.array(online, dtype), tau=tau)

    target = jax.lax.fori_loop(0, update_count, update, targets.init(jnp.ones((), dtype)))
    expected = online + (1 - online) * (1 - tau) ** update_count
    assert target.params.dtype == dtype
    assert float(target.params) == pytest.approx(expected, abs=float(jnp.finfo(dtype).eps))


def test_out_of_range_argument_or_mismatched_shape_raises():
    target = targets.Target(np.zeros(3), np.zeros(()))
    with pytest.raises(ConfigError, match="period_steps must be positive"):
        targets.hard_update(target, np.ones(3), 1, period_steps=0)
    with pytest.raises(ConfigError, match="tau must be from 0 to 1"):
        targets.polyak_update(target, np.ones(3), tau=2)
    with pytest.raises(AssertionError):
        targets.polyak_update(target, np.ones(1), tau=0.1)
    with pytest.raises(AssertionError):
        targets.hard_update(target, np.ones(1), 1, period_steps=1)
