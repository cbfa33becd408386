import importlib
import itertools
import pkgutil
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import stop_gradient

import rlkit
from rlkit import losses, robust, testing
from rlkit.errors import ConfigError

sample_normal = np.random.default_rng(0).normal
PARAMS = {"hidden": sample_normal(size=(4, 6)), "head": sample_normal(size=(6, 3))}
SEQUENCES = {name: sample_normal(size=(8, 5, 3)) for name in ("q", "next_q")} | {
    "action": np.digitize(sample_normal(size=(8, 5)), [-0.5, 0.5]),
    "reward": sample_normal(size=(8, 5)),
    "discount": 0.9 * (sample_normal(size=(8, 5)) < 1),
    "truncated": sample_normal(size=(8, 5)) > 1,
}


def adapt_time_major(loss):
    """Adapt a time-major loss, so that each environment's five timesteps are one sample."""

    def sum_over_time(q, action, reward, discount, next_q, truncated, valid):
        time_major_args = (
            x.swapaxes(0, 1) for x in (q, action, reward, discount, next_q, truncated)
        )
        return loss(*time_major_args, jnp.stack([valid] * 5)).sum(0)

    return sum_over_time


def apply_network(params, obs):
    return jax.nn.relu(obs @ params["hidden"]) @ params["head"]


def bind_arguments(**kwargs):
    return lambda loss: partial(loss, **kwargs)


# Each loss, its adapter to a function of arrays, and the keyword arguments of `check_loss`.
CHECKED_LOSSES = {
    losses.double_q_loss: (bind_arguments(), {}),
    losses.q_learning_loss: (bind_arguments(), {}),
    losses.sarsa_loss: (bind_arguments(), {}),
    losses.expected_sarsa_loss: (bind_arguments(), {}),
    losses.n_step_q_loss: (adapt_time_major, {"inputs": SEQUENCES}),
    losses.value_loss: (bind_arguments(), {}),
    losses.huber_loss: (bind_arguments(), {}),
    losses.entropy_loss: (bind_arguments(), {}),
    losses.policy_gradient_loss: (bind_arguments(), {}),
    losses.clipped_policy_loss: (bind_arguments(clip=0.2), {}),
    losses.clipped_value_loss: (bind_arguments(clip=0.2), {}),
    losses.soft_actor_loss: (bind_arguments(temperature=0.3), {}),
    losses.soft_forward_kl_loss: (bind_arguments(temperature=0.3), {}),
    losses.soft_critic_loss: (bind_arguments(temperature=0.3), {}),
    losses.temperature_loss: (bind_arguments(target=0.5), {"shared": {"log_temperature": -0.7}}),
    losses.categorical_q_loss: (
        bind_arguments(atoms=np.linspace(-2, 2, 5)),
        {"inputs": {name: sample_normal(size=(8, 3, 5)) for name in ("logits", "next_logits")}},
    ),
    losses.quantile_q_loss: (
        bind_arguments(),
        {
            "inputs": {
                name: sample_normal(size=(8, 3, 5)) for name in ("quantiles", "next_quantiles")
            }
        },
    ),
    robust.state_adversarial_loss: (
        lambda loss: partial(loss, apply_network, epsilon=0.1, beta=0.5),
        {
            "inputs": {"obs": sample_normal(size=(8, 4))},
            "shared": {"params": PARAMS},
            "learned": ["params", "obs"],  # Large observations then produce extreme logits.
        },
    ),
}
EXEMPT_FUNCTIONS = {
    losses.entropy: "checked as entropy_loss",
    losses.action_value: "checked within q_learning_loss",
    losses.log_prob: "checked within policy_gradient_loss",
    losses.compute_surrogate_loss: "checked within policy_gradient_loss",
    losses.compute_clipped_surrogate_loss: "checked within clipped_policy_loss",
    losses.soft_value: "checked as soft_actor_loss",
    losses.compute_hl_gauss_loss: "checked in test_distributional_targets.py",
    losses.compute_implicit_quantile_loss: "checked in test_distributional_targets.py",
    losses.compute_quantile_target: "returns a target",
    losses.compute_munchausen_target: "returns a target",
    losses.compute_categorical_mean: "prepares an argument",
    losses.select_action_distribution: "prepares an argument",
    losses.masked_mean: "reduces a loss",
    losses.masked_mean_grad: "reduces a loss",
    losses.normalise_advantages: "prepares an argument, and combines samples by design",
    losses.target_entropy: "returns a hyperparameter",
    testing.check_loss: "the check itself",
}


@pytest.mark.parametrize(
    "loss",
    [
        pytest.param(loss, marks=[] if loss is losses.double_q_loss else pytest.mark.slow)
        for loss in CHECKED_LOSSES
    ],
)
def test_builtin_losses_pass(loss):
    adapt, options = CHECKED_LOSSES[loss]
    assert testing.check_loss(adapt(loss), **options) is None


def test_every_public_loss_is_checked_or_exempt():
    public_functions = {getattr(losses, name) for name in losses.__all__}
    for module in pkgutil.iter_modules(rlkit.__path__, "rlkit."):
        members = vars(importlib.import_module(module.name))
        public_functions |= {
            members[name] for name in members if name.endswith("_loss") and name[0] != "_"
        }
    assert public_functions == CHECKED_LOSSES.keys() | EXEMPT_FUNCTIONS.keys()


def make_buggy_loss(bug):
    """Make a loss that is correct except for the named bug."""
    call_counter = itertools.count()

    def loss(value, target, valid):
        if bug != "no_shape_check":
            chex.assert_equal_shape([value, target, valid])
        error = value - (target if bug == "target_gradient" else stop_gradient(target))
        if bug not in ("unmasked", "multiplied_mask", "masked_output"):
            error = jnp.where(valid, error, 0)
        match bug:
            case "reduced":
                return jnp.square(error).mean()
            case "branch":
                return error if error[0] > 0 else -error
            case "stateful":
                return jnp.square(error) * (1 + next(call_counter))
            case "outer_product":
                return jnp.where(valid, jnp.square(error[:, None] - error[None]).mean(-1), 0)
            case "half_gradient":
                return error * stop_gradient(error)
            case "stopped":
                return stop_gradient(error)
            case "multiplied_mask":
                return jnp.square(error) * valid.astype(float)
            case "masked_output":
                return jnp.where(valid, jnp.square(error), 0)
            case "overflow":
                return jnp.log(jnp.cosh(error))
        return jnp.square(error)

    return loss


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("reduced", "shape (8,); got ()"),
        ("branch", "fails under jit"),
        ("outer_product", "depends on the other samples"),
        ("no_shape_check", "broadcasts `value`, `target`, `valid` silently"),
        ("half_gradient", "the gradient of `value` does not match finite differences"),
        ("stopped", "`value` receives no gradient"),
        ("target_gradient", "gradients flow into `target`"),
        ("unmasked", "not `valid` have a loss or a gradient"),
        ("multiplied_mask", "when they contain NaN"),
        ("masked_output", "when they contain NaN"),
        ("overflow", "not finite when `value` is near 10,000"),
    ],
)
def test_each_bug_produces_exactly_one_failure(bug, message):
    with pytest.raises(AssertionError) as exception_info:
        testing.check_loss(make_buggy_loss(bug))
    [failure] = str(exception_info.value).split("\n- ")[1:]
    assert message in failure


def test_result_that_changes_under_jit_or_vmap_fails():
    with pytest.raises(AssertionError, match="different result under jit"):
        testing.check_loss(make_buggy_loss("stateful"))

    double_under_vmap = jax.custom_batching.custom_vmap(lambda x: x)
    double_under_vmap.def_vmap(lambda size, batched, x: (2 * x, True))
    with pytest.raises(AssertionError, match="different result under vmap"):
        testing.check_loss(lambda value: value * double_under_vmap(stop_gradient(jnp.sign(value))))


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("half_gradient", "the gradient of `params` does not match finite differences"),
        ("masked_output", "when they contain NaN"),
        ("frozen", "gradients flow into `params`"),
    ],
)
def test_bugs_in_shared_parameters_are_reported(bug, message):
    def loss(params, value, valid):
        chex.assert_equal_shape([value, valid])
        scale = params["scale"] * (stop_gradient(params["scale"]) if bug == "half_gradient" else 1)
        value = value if bug == "masked_output" else jnp.where(valid, value, 0)
        return jnp.where(valid, scale * value, 0)

    learned = ["value"] if bug == "frozen" else ["params", "value"]
    with pytest.raises(AssertionError) as exception_info:
        testing.check_loss(loss, shared={"params": {"scale": 0.7}}, learned=learned)
    [failure] = str(exception_info.value).split("\n- ")[1:]
    assert message in failure


def test_several_arguments_may_be_learned():
    assert (
        testing.check_loss(make_buggy_loss("target_gradient"), learned=["value", "target"]) is None
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "pass 'bonus' in `inputs`"),
        ({"inputs": {"bonsu": np.ones(8)}}, "no argument 'bonsu'"),
        ({"inputs": {"bonus": 0.5}}, "bind hyperparameters"),
        ({"inputs": {"bonus": np.ones(8)}, "learned": "action"}, "'action' is learned"),
        ({"shared": {"bonsu": 1.0}}, "no argument 'bonsu'"),
        (
            {"shared": dict.fromkeys(["q", "action", "bonus"], 1.0)},
            "needs an argument with a batch axis",
        ),
    ],
)
def test_invalid_options_raise_config_error(options, message):
    with pytest.raises(ConfigError, match=message):
        testing.check_loss(lambda q, action, bonus: q[:, 0], **options)


def test_keys_and_integers_may_be_shared():
    def loss(value, key, params):
        noise = jax.random.uniform(key) + jax.random.uniform(params["key"])
        return params["scale"] * value ** params["power"] + noise

    key = jax.random.key(0, impl="unsafe_rbg")
    shared = {"key": key, "params": {"key": key, "power": 2, "scale": 0.5}}
    assert testing.check_loss(loss, shared=shared, learned=["value", "params"]) is None


def test_a_loss_that_is_nan_for_a_masked_logit_fails():
    def loss(logits):
        log_probs = jax.nn.log_softmax(logits)
        return (jnp.exp(log_probs) * log_probs).sum(-1)

    with pytest.raises(AssertionError, match="`logits` is -inf"):
        testing.check_loss(loss)
    assert testing.check_loss(loss, masked_logits=False) is None
