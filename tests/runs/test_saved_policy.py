import collections

import flax.linen as nn
import jax
import numpy as np
import pytest

from rlkit import Policy, Run, envs, load_policy
from rlkit.errors import RunFolderError
from rlkit.exploration import Greedy, Softmax
from rlkit.networks import ActorCritic, Mlp, Nips, QNetwork

KEY = jax.random.key(0)
VECTORS = np.random.default_rng(0).normal(size=(50, 4))
IMAGES = np.random.default_rng(0).integers(256, size=(5, 4, 84, 84), dtype=np.uint8)


def save_policies(run_directory, *policies, **options):
    with Run(run_directory, {}, steps=100, checkpoint_steps=1, **options) as run:
        for policy in policies:
            run.record(1, policy=policy, state=np.ones(3))


@pytest.mark.parametrize(
    ("network", "rule", "obs"),
    [
        (ActorCritic(Nips(activation="leaky_relu", slope=0.2), 6), Softmax(0.01), IMAGES),
        (
            QNetwork(Mlp((8, 5), initialiser="glorot_uniform", dtype="bfloat16"), 3),
            Greedy(),
            VECTORS,
        ),
    ],
)
def test_policy_loads_in_one_call_without_the_learner(tmp_path, network, rule, obs):
    policy = Policy(network, jax.jit(network.init)(KEY, obs), rule)
    save_policies(tmp_path, policy, protocol=envs.resolve("Pong-v4"))

    loaded = load_policy(tmp_path)
    assert (loaded.network, loaded.rule, loaded.protocol) == (
        network,
        rule,
        envs.resolve("Pong-v4"),
    )
    jax.tree.map(np.testing.assert_array_equal, loaded.params, policy.params)
    np.testing.assert_array_equal(jax.jit(loaded)(KEY, obs), jax.jit(policy)(KEY, obs))


def apply_linear(params, obs):
    return obs @ params[0]


def test_custom_network_loads_at_any_checkpoint(tmp_path):
    save_policies(
        tmp_path, *(Policy(apply_linear, [sign * np.eye(4)], Greedy()) for sign in (1, -1))
    )
    assert (load_policy(tmp_path, apply=apply_linear)(KEY, VECTORS) == VECTORS.argmin(1)).all()
    assert (
        load_policy(tmp_path, apply=apply_linear, step=1)(KEY, VECTORS) == VECTORS.argmax(1)
    ).all()
    with pytest.raises(RunFolderError, match=r"no checkpoint at step 5, only at \[1, 2\]"):
        load_policy(tmp_path, step=5)


@pytest.mark.parametrize("network", [apply_linear, ActorCritic(nn.Dense(3), 2)])
def test_custom_network_requires_apply(tmp_path, network):
    save_policies(tmp_path, Policy(network, [np.eye(4)], Greedy()))
    with pytest.raises(RunFolderError, match="pass its `apply`"):
        load_policy(tmp_path)


def test_directory_without_a_policy_raises_with_the_cause(tmp_path):
    save_policies(tmp_path / "no_data")
    save_policies(tmp_path / "other", None)
    (tmp_path / "empty").mkdir()
    for name, message in [
        ("missing", "does not exist"),
        ("empty", "is empty"),
        ("no_data", "no checkpoint yet"),
        ("other", "has no 'policy'"),
    ]:
        with pytest.raises(RunFolderError, match=message):
            load_policy(tmp_path / name)


def test_numpy_settings_are_saved_and_resume_with_another_network_raises(tmp_path):
    save_policies(
        tmp_path, Policy(QNetwork(Mlp((np.int64(8),), dtype=jax.numpy.float32), np.int64(2)), [1])
    )
    assert load_policy(tmp_path).network == QNetwork(Mlp((8,)), 2)
    with Run(tmp_path, {}, steps=100) as run:
        run.load("state")
        with pytest.raises(RunFolderError, match="activation was 'relu' and is now 'tanh'"):
            run.record(1, policy=Policy(QNetwork(Mlp((8,), activation="tanh"), 2), [1]))


def test_action_values_are_not_sampled_from_by_default():
    assert isinstance(Policy(QNetwork(Mlp(), 2), ()).rule, Greedy)
    assert isinstance(Policy(ActorCritic(Mlp(), 2), ()).rule, Softmax)


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        (lambda x: (x, -x), ([1, 0], [0, 1])),
        (lambda x: ((x, -x), x[:, 0]), ([1, 0], [0, 1])),
        (lambda x: (x, x[:, 0]), [1, 0]),
        (lambda x: (x, x[:, :1]), [1, 0]),
    ],
)
def test_second_output_is_an_action_head_unless_it_is_a_value(outputs, expected):
    policy = Policy(lambda _, obs: outputs(obs), (), Greedy())
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(policy(KEY, 1 - np.eye(2)))) == expected


def test_parameters_are_restored_into_the_template_containers(tmp_path):
    Layer = collections.namedtuple("Layer", "weight")

    def apply(params, obs):
        return obs @ params.weight

    save_policies(tmp_path, Policy(apply, Layer(np.eye(2)), Greedy()))
    loaded = load_policy(tmp_path, apply=apply, like=Layer(np.zeros((2, 2))))
    assert loaded(KEY, np.array([[0.0, 1], [1, 0]])).tolist() == [1, 0]
    with pytest.raises(RunFolderError, match=r"weight was saved as float64\[2, 2\]"):
        load_policy(tmp_path, apply=apply, like=Layer(np.zeros(2)))
