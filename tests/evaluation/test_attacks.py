import json

import av
import gymnasium
import jax
import numpy as np
import pytest
from helpers import import_example, run_example

import rlkit
from rlkit import networks
from rlkit.experiment import Attack
from rlkit.exploration import Greedy


class SignEnv(gymnasium.Env):
    """Observes 0.1, -0.2, 0.3, -0.4. The rewarded action is 1 if that is positive, else 0."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining = [0.1, -0.2, 0.3, -0.4, 0]
        return np.float32(self.remaining[:1]), {}

    def step(self, action):
        reward = float(action == (self.remaining.pop(0) > 0))
        return np.float32(self.remaining[:1]), reward, len(self.remaining) == 1, False, {}


def apply_linear(weights, obs):
    return obs @ weights


@pytest.mark.parametrize(
    ("epsilon", "method", "certified_count"), [(0, "pgd", 4), (0.15, "pgd", 3), (0.31, "fgsm", 1)]
)
def test_attack_changes_action_exactly_in_uncertified_states(epsilon, method, certified_count):
    attack = Attack(epsilon, method)
    policy = rlkit.Policy(apply_linear, np.float32([[-1, 1]]), Greedy())
    assert rlkit.evaluate(policy, 3, env=SignEnv, attack=attack).scores == [certified_count] * 3
    assert (attack.states, attack.certified) == (12, certified_count / 4)


def test_attack_stays_within_observation_space():
    def apply_threshold(_, obs):  # Prefers action 1 unless the observation exceeds 1.5.
        return obs * np.float32([[1, 0]]) + np.float32([[0, 1.5]])

    attack = Attack(5)
    policy = rlkit.Policy(apply_threshold, (), Greedy())
    assert rlkit.evaluate(policy, 1, env=SignEnv, attack=attack).mean == 2
    assert attack.certified == 1


def run_evaluate_script(capsys, run_directory, flags):
    capsys.readouterr()
    import_example("evaluate").main([str(run_directory), "--json", "--games", "1", *flags.split()])
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


def save_untrained_policy(run_directory):
    envs = rlkit.envs.make("PixelCatch-v0", 1)
    network = networks.ActorCritic(networks.Mlp((8,), pixels=True), envs.num_actions)
    params = jax.jit(network.init)(jax.random.key(0), envs.blank_obs)
    with rlkit.Run(run_directory, {}, steps=1, protocol=envs.protocol) as run:
        run.record(1, policy=rlkit.Policy(network, params))


@pytest.mark.integration
def test_script_reports_scores_and_certification_and_records_video(tmp_path, capsys):
    run_directory = tmp_path / "run"
    save_untrained_policy(run_directory)
    clean, _ = run_evaluate_script(capsys, run_directory, "")
    zero_epsilon, _ = run_evaluate_script(capsys, run_directory, "--attack pgd --attack-epsilon 0")
    assert zero_epsilon == clean | {"certified": 1}

    flags = f"--attack fgsm --attack-epsilon 60/255 --video {tmp_path}/a.mp4"
    assert run_evaluate_script(capsys, run_directory, flags)[0]["certified"] == 0
    with av.open(f"{tmp_path}/a.mp4") as container:
        frames = [frame.to_ndarray(format="gray") for frame in container.decode(video=0)]
    clean_half, attacked_half = np.array_split(frames[0][len(frames[0]) // 4 :], 2, axis=1)
    assert len(frames) == 80
    assert np.percentile(clean_half, 75) < 5
    assert 40 < np.percentile(attacked_half, 90) < 70


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "reason"),
    [
        ("paac", "--max-repetition 2", "of states are certified"),
        ("paac", "--arch lstm", "recurrent"),
        ("paac", "--arch bayesian", "random"),
        ("ppo", "--arch nips --recurrent --minibatches 1", "recurrent"),
        ("pqn", "--arch nips --minibatches 1", "of states are certified"),
        ("one_step", "--subtract-background", "of states are certified"),
        ("dqn", "--arch nips --dueling --buffer-size 99", "of states are certified"),
    ],
)
def test_every_architecture_can_be_attacked(tmp_path, capsys, name, flags, reason):
    small_flags = "--env PixelCatch-v0 --num-envs 2 --rollout-length 2 --steps 1"
    run_example(name, tmp_path, f"{small_flags} {flags}")
    attack = "--attack pgd --attack-epsilon 0.1 --attack-steps 2"
    assert reason in run_evaluate_script(capsys, tmp_path, attack)[1]

    policy = rlkit.load_policy(tmp_path)
    obs = rlkit.envs.random_observations("PixelCatch-v0")[:2]
    state = jax.tree.map(lambda x: np.stack([x, x]), policy.initial_state(obs.shape[1:]))
    attacked_obs = Attack(0.1)(
        policy, jax.random.key(0), obs, state, (0, 255), np.arange(2), np.ones(2, bool)
    )
    assert (
        np.mean(abs(attacked_obs - obs) > 25) > 0.1
    )  # The random start alone rarely reaches epsilon.


@pytest.mark.parametrize("flags", ["--attack pgd", "--attack-epsilon 0.1", "--attack-steps 3"])
def test_incomplete_attack_flags_are_rejected(tmp_path, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        import_example("evaluate").main([str(tmp_path), *flags.split()])
    assert "--attack" in capsys.readouterr().err
