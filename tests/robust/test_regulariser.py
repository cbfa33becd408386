from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from transitions import assert_close

from rlkit import networks, robust
from rlkit.errors import ConfigError

RNG = np.random.default_rng(0)
PARAMS = [RNG.normal(size=shape).astype(np.float32) for shape in [(4, 6), (6, 3)]]
OBS = RNG.normal(size=(5, 4)).astype(np.float32)


def apply_two_layers(params, obs):
    return obs @ params[0] @ params[1]


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum()


def compute_numpy_loss(params, epsilon, beta):
    """Without activations, CROWN's bounds are exact, and IBP's are a product of magnitudes."""
    first, second = (np.asarray(x, float) for x in params)
    radii = epsilon * abs(first @ second).sum(0), epsilon * (abs(first) @ abs(second)).sum(0)
    losses = []
    for logits in OBS @ first @ second:
        squares = []
        for a, sign in enumerate(2 * np.eye(3) - 1):
            bounds = [[softmax(logits + s * sign * r)[a] for s in (-1, 1)] for r in radii]
            squares.append(max((np.dot([beta, 1 - beta], bounds) - softmax(logits)[a]) ** 2))
        greedy_action = logits.argmax()
        margins = [
            np.delete(logits + r, greedy_action).max() - (logits - r)[greedy_action] for r in radii
        ]
        excess = np.dot([beta, 1 - beta], np.log1p(np.maximum(np.array(margins) - 4, 0)))
        losses.append(np.mean(squares) ** 0.5 + excess)
    return np.array(losses)


def test_loss_and_gradient_match_numpy_with_traced_epsilon_and_beta():
    valid = np.array([True, True, False, True, True])
    obs = np.where(valid[:, None], OBS, np.nan)

    @jax.jit
    @partial(jax.grad, has_aux=True)
    def compute_gradient_and_losses(params, epsilon, beta):
        losses = robust.state_adversarial_loss(
            apply_two_layers, params, obs, epsilon, valid, beta=beta
        )
        return losses.sum(), losses

    directions = [RNG.normal(size=x.shape) for x in PARAMS]
    shifted_params = [
        [x + step * direction for x, direction in zip(PARAMS, directions, strict=True)]
        for step in (1e-6, -1e-6)
    ]
    saturated = [(9.0, 0.0), (9.0, 0.3)]
    for epsilon, beta in [(0.0, 1.0), (0.05, 0.0), (0.05, 0.3), (0.05, 1.9), *saturated]:
        grads, actual = compute_gradient_and_losses(PARAMS, epsilon, beta)
        assert_close(actual, valid * compute_numpy_loss(PARAMS, epsilon, min(beta, 1)))
        forward_loss, backward_loss = (
            compute_numpy_loss(x, epsilon, min(beta, 1))[valid].sum() for x in shifted_params
        )
        assert_close(sum(map(np.vdot, grads, directions)), (forward_loss - backward_loss) / 2e-6)
        assert epsilon == 0 or abs(forward_loss - backward_loss) / 2e-6 > 0.01


@pytest.mark.slow
def test_head_losses_are_summed_and_zero_loss_has_finite_gradient():
    def apply(params, obs):
        logits = apply_two_layers(params, obs)
        return logits, logits, 0 * logits

    def compute_total_loss(params):
        return robust.state_adversarial_loss(apply, params, OBS, 0.05).sum()

    actual, grads = jax.jit(jax.value_and_grad(compute_total_loss))(PARAMS)
    assert_close(actual, 2 * compute_numpy_loss(PARAMS, 0.05, 0).sum())
    assert all(np.isfinite(grad).all() for grad in grads)


@pytest.mark.slow
def test_gradients_through_convolutions_match_lax_layers():
    network = networks.QNetwork(networks.Nips(), 3)
    obs = RNG.integers(256, size=(2, 4, 36, 36), dtype=np.uint8)
    params = jax.jit(network.init)(jax.random.key(0), obs)

    def apply_lax_layers(params, obs):
        torso = params["params"]["torso"]
        x = jnp.moveaxis(obs / 255, 1, -1)
        for layer, stride in [(torso["Conv_0"], 4), (torso["Conv_1"], 2)]:
            layouts = "NHWC", "HWIO", "NHWC"
            x = jax.lax.conv_general_dilated(
                x, layer["kernel"], (stride, stride), "VALID", dimension_numbers=layouts
            )
            x = jax.nn.relu(x + layer["bias"][None, None, None])
        hidden = torso["Dense_0"]
        output = params["params"]["q"]["Dense_0"]
        x = jax.nn.relu(x.reshape(len(x), -1) @ hidden["kernel"].T + hidden["bias"][None])
        return x @ output["kernel"].T + output["bias"][None]

    def compute_total_loss(apply, params, beta):
        return robust.state_adversarial_loss(apply, params, obs, 3e-5, beta=beta).sum()

    grad = jax.jit(jax.grad(compute_total_loss, 1), static_argnums=0)
    actual, expected = (
        jax.tree.leaves(grad(apply, params, 0.5)) for apply in (network.apply, apply_lax_layers)
    )
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        assert np.linalg.norm(actual_leaf - expected_leaf) < 1e-2 * np.linalg.norm(expected_leaf)


@pytest.mark.slow
def test_regularised_training_certifies_more_states():
    network = networks.QNetwork(networks.Mlp((32,)), 2)
    obs = RNG.normal(size=(256, 8))
    obs[:, 0] += np.sign(obs[:, 0]) * 0.5
    labels = (obs[:, 0] > 0).astype(int)
    optimiser = optax.adam(0.01)
    epsilon, beta = robust.regulariser_schedules(0.4, start_steps=50, ramp_steps=100)

    def compute_loss(params, step, weight):
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels(
            network.apply(params, obs), labels
        )
        penalty = robust.state_adversarial_loss(
            network.apply, params, obs, epsilon(step), beta=beta(step)
        )
        return (cross_entropy + weight * penalty).mean()

    @jax.jit
    def train(weight):
        def apply_update(carry, step):
            params, opt_state = carry
            grads = jax.grad(compute_loss)(params, step, weight)
            updates, opt_state = optimiser.update(grads, opt_state)
            return (optax.apply_updates(params, updates), opt_state), None

        params = network.init(jax.random.key(0), obs)
        carry = (params, optimiser.init(params))
        (params, _), _ = jax.lax.scan(apply_update, carry, jnp.arange(300.0))
        is_correct = network.apply(params, obs).argmax(-1) == labels
        return (is_correct & robust.certified(network.apply, params, obs, 0.4)).mean()

    regularised_accuracy = train(1.0)
    assert regularised_accuracy > train(0.0) + 0.03
    assert regularised_accuracy > 0.97


def test_schedules_ramp_after_start_steps():
    epsilon, beta = robust.regulariser_schedules(0.04, start_steps=3e9, ramp_steps=4e9)
    steps = [0, 3_000_000_000, 4_000_000_000, 7e9, 9e9]
    assert_close([epsilon(step) for step in steps], [0, 0, 0.01, 0.04, 0.04])
    assert_close([beta(step) for step in steps], [1, 1, 0.75, 0, 0])
    assert_close(robust.regulariser_schedules(0.04, start_steps=0, ramp_steps=4)[0](1), 0.01)


def test_negative_argument_raises():
    for name in ("epsilon", "start_steps", "ramp_steps"):
        arguments = {"epsilon": 0.1, "start_steps": 0, "ramp_steps": 1} | {name: -1}
        with pytest.raises(ConfigError, match=name):
            robust.regulariser_schedules(**arguments)
    for name in ("epsilon", "beta"):
        arguments = {"epsilon": 0.1} | {name: -1}
        with pytest.raises(ConfigError, match=name):
            robust.state_adversarial_loss(apply_two_layers, PARAMS, OBS, **arguments)
