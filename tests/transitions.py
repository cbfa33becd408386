"""A rollout with every kind of episode boundary, and helpers for testing returns and losses."""

import jax
import numpy as np

# One string per environment. l: a lost life. T: terminated. X: truncated. r: a reset step.
EVENTS = np.array([list(events) for events in (".l..Xr.", "r..Tr.X", "..X..ll")]).T
SHAPE = EVENTS.shape
VALID, TRUNCATED, TERMINATED = EVENTS != "r", EVENTS == "X", np.isin(EVENTS, ["l", "T"])
VALID_INDICES = list(zip(*np.nonzero(VALID), strict=True))

_rng = np.random.default_rng(0)


def sample_normal(seed, *trailing_shape):
    return np.random.default_rng(seed).normal(size=(*SHAPE, *trailing_shape)).astype(np.float32)


REWARD = _rng.normal(size=SHAPE).astype(np.float32)
DISCOUNT = np.where(TERMINATED, 0, _rng.uniform(0.7, 1, SHAPE)).astype(np.float32)
ACTION, NEXT_ACTION = _rng.integers(4, size=(2, *SHAPE), dtype=np.int32)


def map_valid_samples(function):
    """Evaluate `function(t, b)` at the valid samples, with zeros elsewhere."""
    result = np.zeros(SHAPE)
    for index in VALID_INDICES:
        result[index] = function(*index)
    return result


def get_episode_range(t, b):
    """Return the timesteps from `t` to the end of its episode, or of the rollout."""
    end = next((u for u in range(t, SHAPE[0]) if EVENTS[u, b] != "."), SHAPE[0] - 1)
    return range(t, end + 1)


def inject_nans(x, *, terminal=False):
    """Write NaN or an illegal action at reset steps and, with `terminal`, inf at terminations."""
    x = x.copy()
    x[~VALID] = np.nan if x.dtype.kind == "f" else -(2**31)
    if terminal:
        x[TERMINATED] = np.inf if x.dtype.kind == "f" else -(2**31)
    return x


def make_transformed_call(function):
    """Compile `function` under `vmap` and `scan`, together with the gradient of its sum.

    The compiled call returns the result, and the gradient of each float argument by its index.
    """

    def sum_outputs(float_args, args):
        args = jax.tree.map(lambda x: x[None], [float_args.get(i, x) for i, x in enumerate(args)])
        result = jax.lax.map(lambda args: jax.vmap(function, 1, 1)(*args), args)
        result = jax.tree.map(lambda x: x[0], result)
        return sum(x.sum() for x in jax.tree.leaves(result)), result

    @jax.jit
    def call(*args):
        float_args = {i: x for i, x in enumerate(args) if x.dtype.kind == "f"}
        grads, result = jax.grad(sum_outputs, has_aux=True)(float_args, args)
        return result, grads

    return lambda *args: jax.device_get(call(*args))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, equal_nan=False)
