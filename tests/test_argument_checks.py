"""Out-of-range arguments in the core raise `ConfigError`, as numbers and as concrete arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlkit import exploration, losses, minibatches, networks, optim, returns, schedules, testing
from rlkit.errors import ConfigError

KEY = jax.random.key(0)
VECTOR = np.zeros(2)
MATRIX = np.zeros((2, 2))
TENSOR = np.zeros((2, 2, 2))


def init_abstractly(module):
    return jax.eval_shape(module.init, KEY, MATRIX)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("epsilon", lambda: exploration.epsilon_greedy(KEY, MATRIX, 10)),
        ("epsilon", lambda: exploration.epsilon_greedy(KEY, MATRIX, np.array([0.1, -0.1]))),
        ("epsilon", lambda: exploration.EpsilonGreedy(jnp.float32(10))),
        ("epsilon", lambda: exploration.EpsilonGreedy("0.1")),
        ("temperature", lambda: exploration.sample_softmax(KEY, MATRIX, -1.0)),
        ("temperature", lambda: exploration.sample_softmax(KEY, MATRIX, 0)),
        ("learning_rate", lambda: optim.rmsprop(-1e-3)),
        ("decay", lambda: optim.rmsprop(1e-3, decay=1)),
        ("eps", lambda: optim.rmsprop(1e-3, eps=0)),
        ("value", lambda: schedules.constant(np.nan)),
        ("end", lambda: schedules.linear(1, np.inf, 10)),
        ("lambda_", lambda: returns.lambda_returns(*[MATRIX] * 5, lambda_=MATRIX + 2)),
        (
            "atoms",
            lambda: losses.categorical_q_loss(
                TENSOR, *[VECTOR] * 3, TENSOR, atoms=np.array([1, -1])
            ),
        ),
        ("entropy", lambda: losses.temperature_loss(0.0, MATRIX, target=jnp.float32(-2))),
        (
            "epochs",
            lambda: minibatches.scan_epochs(
                max, 0, valid=VECTOR, key=KEY, epochs=1.5, minibatches=1
            ),
        ),
        ("widths", lambda: networks.Mlp((8, 0))),
        ("slope", lambda: networks.Pwyx(slope=-0.1)),
        ("window", lambda: networks.Lstm(window=0)),
        ("stage_channels", lambda: networks.Impala(())),
        ("features", lambda: networks.Recurrent(networks.Mlp(), 0)),
        ("dtype", lambda: networks.Dense(4, dtype="int8")),
        ("stride", lambda: networks.Conv(4, 3, stride=0)),
        ("padding", lambda: networks.Conv(4, 3, padding="FULL")),
        ("num_actions", lambda: init_abstractly(networks.PolicyHead((2, 0)))),
        ("num_actions", lambda: init_abstractly(networks.QHead(0))),
        ("initial_sigma", lambda: init_abstractly(networks.NoisyDense(2, -1.0))),
        ("gamma", lambda: testing.replay_batch(gamma=99)),
    ],
)
def test_error_names_the_invalid_argument(name, call):
    with pytest.raises(ConfigError, match=f"{name} must"):
        call()


def test_traced_negative_temperature_returns_diverged():
    actions = jax.jit(exploration.sample_softmax)(KEY, MATRIX, -1.0)
    assert actions.tolist() == [exploration.DIVERGED] * 2


def test_a_rule_can_be_mapped_to_values_outside_its_range():
    assert jax.tree.map(lambda x: 0, exploration.Softmax()).temperature == 0
