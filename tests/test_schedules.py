import jax
import numpy as np
import pytest

from rlkit import schedules


@pytest.mark.parametrize(("step", "expected"), [(0, 1), (500, 0.55), (1000, 0.1), (5000, 0.1)])
def test_linear(step, expected):
    assert schedules.linear(1, 0.1, 1000)(step) == pytest.approx(expected, rel=1e-4)


def test_linear_accepts_steps_above_int32_range():
    schedule = schedules.linear(1, 0, 4_000_000_000)
    actual = [schedule(3_000_000_000), schedule(np.int64(3e9)), jax.jit(schedule)(3e9)]
    np.testing.assert_allclose(actual, 0.25, rtol=1e-4)


def test_constant():
    assert jax.vmap(schedules.constant(0.5))(np.array([0, 3e9])).tolist() == [0.5, 0.5]


def test_linear_raises_for_zero_horizon_steps():
    with pytest.raises(ValueError, match="horizon_steps"):
        schedules.linear(1, 0, 0)
