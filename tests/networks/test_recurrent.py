import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from random_params import sample_params

from rlkit import networks
from rlkit.errors import ConfigError
from rlkit.networks import ActorCritic, Lstm, Mlp, Pwyx, QNetwork, Recurrent

KEY = jax.random.key(0, impl="unsafe_rbg")  # It compiles faster than the default generator.
RNG = np.random.default_rng(0)
T = 7
B = 2
IMAGES = RNG.integers(256, size=(T, B, 1, 8, 8), dtype=np.uint8)
VECTORS = RNG.normal(size=(T, B, 3)).astype(np.float32)
FIRST = np.zeros((T, B), bool)
FIRST[[2, 5, 6], [0, 1, 1]] = True
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4)


def step_lstm(layer, x, cell, hidden):
    """Compute one step of TensorFlow's BasicLSTMCell."""
    gates = np.concatenate([x, hidden]) @ layer["kernel"] + layer["bias"]
    input_gate, candidate, forget_gate, output_gate = np.split(gates, 4)
    cell = cell / (1 + np.exp(-forget_gate - 1)) + np.tanh(candidate) / (1 + np.exp(-input_gate))
    return cell, np.tanh(cell) / (1 + np.exp(-output_gate))


def apply_dense(layer, x):
    return layer["kernel"] @ x + layer["bias"]


def apply_sequence_and_check_steps(network, params, obs, state):
    """Return the outputs for a sequence, after checking them and the state against single steps."""
    outputs, final_state = jax.jit(network.apply)(params, obs, state, FIRST)
    step = jax.jit(network.apply)
    for t in range(T):
        state = jax.tree.map(np.array, state)
        for array in jax.tree.leaves(state):
            array[FIRST[t]] = 0
        step_outputs, state = step(params, obs[t], state)
        assert_close(step_outputs, outputs[t])
    jax.tree.map(assert_close, state, final_state)
    return outputs


def test_recurrent_matches_numpy():
    network = QNetwork(Recurrent(Mlp((4,)), 5), 2)
    params = sample_params(network, VECTORS[0])
    state = tuple(RNG.normal(size=(2, B, 5)).astype(np.float32))
    actual = apply_sequence_and_check_steps(network, params, VECTORS, state)
    torso = params["params"]["torso"]
    head = params["params"]["q"]["Dense_0"]
    for b in range(B):
        lstm_state = state[0][b], state[1][b]
        for t in range(T):
            x = np.maximum(apply_dense(torso["torso"]["Dense_0"], VECTORS[t, b]), 0)
            lstm_state = step_lstm(torso["LstmLayer_0"], x, *np.where(FIRST[t, b], 0, lstm_state))
            assert_close(actual[t, b], apply_dense(head, lstm_state[1]))


class PwyxConvolutions(Pwyx):
    @nn.compact
    def __call__(self, obs):
        return self._apply_pwyx_convolutions(obs)


def test_windowed_lstm_matches_numpy():
    network = QNetwork(Lstm(), 2)
    params = sample_params(network, IMAGES[0])
    state = RNG.integers(256, size=(B, 4, 1, 8, 8), dtype=np.uint8)
    actual = apply_sequence_and_check_steps(network, params, IMAGES, state)
    torso = params["params"]["torso"]
    head = params["params"]["q"]["Dense_0"]
    convolve = jax.jit(functools.partial(PwyxConvolutions().apply, {"params": torso}))
    for b in range(B):
        window = [*state[b]]
        for t in range(T):
            # An episode's first observation follows four zero images.
            window = [*(0 * state[b] if FIRST[t, b] else window[-4:]), IMAGES[t, b]]
            lstm_state = np.zeros((2, 32))
            for x in np.array(convolve(np.array(window))):
                lstm_state = step_lstm(torso["LstmLayer_0"], x, *lstm_state)
            hidden = np.maximum(
                apply_dense(torso["Dense_1"], apply_dense(torso["Dense_0"], lstm_state[1])), 0
            )
            assert_close(actual[t, b], apply_dense(head, hidden))


def test_fan_in_uniform_lstm_uses_original_initialisers():
    network = QNetwork(Lstm(initialiser="fan_in_uniform"), 2)
    torso = jax.jit(network.init)(KEY, IMAGES[0])["params"]["torso"]
    glorot_bound = (6 / (64 + 32 + 128)) ** 0.5
    assert abs(torso["LstmLayer_0"]["kernel"]).max() == pytest.approx(glorot_bound, rel=0.01)
    assert not torso["LstmLayer_0"]["bias"].any()
    assert torso["Dense_0"]["kernel"].std() == pytest.approx(1, abs=0.1)
    assert abs(torso["Dense_1"]["kernel"]).max() == pytest.approx(32**-0.5, rel=0.01)


def test_recurrent_network_without_state_raises():
    network = QNetwork(Recurrent(Mlp()), 2)
    with pytest.raises(ConfigError, match="pass a state"):
        network.apply(sample_params(network, VECTORS[0]), VECTORS[0])


def test_activations_kept_per_step_give_gradient_through_time():
    network = ActorCritic(Recurrent(Mlp((4,)), 5), 2)
    params = sample_params(network, VECTORS[0])
    initial_state = (np.ones((B, 5), np.float32),) * 2
    keep = jax.jit(functools.partial(networks.keep_activations, network))
    kept_by_step = [keep(params, obs, initial_state)[1] for obs in VECTORS]
    kept = jax.tree.map(lambda *arrays: np.stack(arrays), *kept_by_step)
    assert kept.keys() == {"torso/torso/Dense_0"}

    def compute_loss(params, kept):
        (_, value), _ = networks.reuse_activations(
            network, params, VECTORS, kept, initial_state, FIRST
        )
        return (value**2).sum()

    grad = jax.jit(jax.grad(compute_loss))
    jax.tree.map(assert_close, grad(params, kept), grad(params, {}))
