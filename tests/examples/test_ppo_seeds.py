"""`ppo_seeds.py`: each seed is an independent, ordinary run."""

from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from helpers import flatten_params, import_example, read_metrics, run_example

import rlkit
from rlkit import networks
from rlkit.testing import probes

pytestmark = pytest.mark.integration

FLAGS = "--env Probes-v0 --gamma 0.5 --widths 32 --learning-rate 1e-2 --anneal-steps 4e4"


@pytest.fixture(autouse=True)
def _import_from_examples(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")


class Torso(nn.Module):
    has_dropout: bool

    @nn.compact
    def __call__(self, obs):
        return nn.Dropout(0.5, deterministic=not self.has_dropout)(nn.Dense(16)(obs))


def load_params(run_directory):
    return flatten_params(rlkit.load_policy(run_directory).params)


def test_seeds_pass_the_probes_across_a_resume(tmp_path):
    run_example("ppo_seeds", tmp_path, f"{FLAGS} --seeds 2 --steps 2e4")
    run_example("ppo_seeds", tmp_path, "--steps 4e4")
    for seed in (0, 1):
        run_directory = tmp_path / f"seed-{seed}"
        steps = [line["step"] for line in read_metrics(run_directory)]
        assert steps == sorted(set(steps))
        assert 40_000 <= steps[-1] < 41_400
        policy = rlkit.load_policy(run_directory)
        logits, values = policy.apply(policy.params, probes.OBSERVATIONS)
        probes.check(values, logits, gamma=0.5)
    assert len(rlkit.evaluate(policy, 3).scores) == 3
    assert not np.allclose(load_params(tmp_path / "seed-0"), load_params(tmp_path / "seed-1"))


def test_seed_does_not_depend_on_the_other_seeds(tmp_path):
    run_example("ppo_seeds", tmp_path / "a", f"{FLAGS} --seed 0 --seeds 2 --steps 600")
    run_example("ppo_seeds", tmp_path / "b", f"{FLAGS} --seed 1 --seeds 2 --steps 600")
    np.testing.assert_allclose(
        load_params(tmp_path / "a/seed-1"), load_params(tmp_path / "b/seed-1"), atol=1e-5
    )


@pytest.mark.parametrize("has_dropout", [False, True])
def test_deferred_values_equal_those_computed_while_acting(has_dropout):
    ppo_seeds = import_example("ppo_seeds")
    envs = rlkit.envs.make("Probes-v0", 3)
    network = networks.ActorCritic(Torso(has_dropout), envs.num_actions, shared=False)
    key = jax.random.key(0)
    policy = rlkit.Policy(network, network.init({"params": key, "dropout": key}, envs.blank_obs))

    def collect_rollout(act):
        functions = rlkit.rollout.make_rollout_functions(envs, act, length=20, initial_state=())
        return functions.collect(policy, key, functions.init(policy, key))[1]

    expected = collect_rollout(ppo_seeds.ppo.act)
    deferred = collect_rollout(ppo_seeds.act)
    assert not deferred.extras.value.any()
    actual = ppo_seeds.add_values(policy, deferred)
    np.testing.assert_array_equal(actual.action, expected.action)
    np.testing.assert_allclose(actual.extras.value, expected.extras.value, atol=1e-6)
    np.testing.assert_allclose(actual.next_extras.value, expected.next_extras.value, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--env CartPole-v1", "must be a JAX environment"), ("--env Probes-v0 --lag 1", "--lag")],
)
def test_unsupported_flags_are_rejected(tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        run_example("ppo_seeds", tmp_path, flags)
    assert message in capsys.readouterr().err
