"""The DQN and SAC examples."""

import json

import gymnasium
import jax
import numpy as np
import pytest
from helpers import flatten_params, import_example, read_metrics, register_env, run_example

import rlkit
from rlkit.experiment.command_line import parse_config


class TwoStateEnv(gymnasium.Env):
    """Two states. Action 1 has reward 1 in the first, and 2 in the second, which is the last."""

    observation_space = gymnasium.spaces.Box(0, 1, (2,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state_index = 0
        return np.float32([1, 0]), {}

    def step(self, action):
        self.state_index += 1
        return (
            np.float32([0, 1]),
            float(action * self.state_index),
            self.state_index == 2,
            False,
            {},
        )


CATCH_FLAGS = "--env PixelCatch-v0 --arch nips --initialiser glorot_uniform --buffer-size 999"
OBSERVATIONS = np.eye(2, dtype=np.float32)
SMALL_FLAGS = (
    "--widths 16 --gamma 0.5 --n-steps 1 --batch-size 32 --learning-starts 64 --steps 3000 "
    "--learning-rate 1e-2 --anneal-steps 3000 --steps-per-update 4 --buffer-size 9000"
)
SAC_FLAGS = f"{SMALL_FLAGS} --actor-width 16 --critic-width 16"


def load_last_checkpoint(run_directory, name="state"):
    step = rlkit.experiment.saved_steps(run_directory)[-1]
    return rlkit.runs.checkpoints.Checkpoints(run_directory).load(step, name)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        pytest.param(
            "--host-replay --priority-alpha 0.6 --huber --no-double", marks=pytest.mark.slow
        ),
    ],
)
@pytest.mark.integration
def test_dqn_converges_to_true_action_values(tmp_path, monkeypatch, flags):
    env = register_env(monkeypatch, TwoStateEnv)
    run_example(
        "dqn",
        tmp_path,
        f"--env {env} {SMALL_FLAGS} --target-period 100 --final-epsilon 0.5 {flags}",
    )
    policy = rlkit.load_policy(tmp_path)
    np.testing.assert_allclose(
        policy.apply(policy.params, OBSERVATIONS), [[1, 2], [0, 2]], atol=0.02
    )
    priority_tree = load_last_checkpoint(tmp_path, "replay")["masses"]
    assert (len(np.unique(max(priority_tree, key=np.size))) > 2) == bool(flags)


@pytest.mark.integration
def test_sac_converges_to_soft_optimum(tmp_path, monkeypatch):
    env = register_env(monkeypatch, TwoStateEnv)
    run_example(
        "sac", tmp_path, f"--env {env} {SAC_FLAGS} --temperature 2 --tau 0.1 --no-shared-trunk"
    )
    discounted_next_value = 0.5 * 2 * np.logaddexp(0, 2 / 2)
    expected = np.array([[discounted_next_value, 1 + discounted_next_value], [0, 2]])
    critic = rlkit.networks.TwinCritic(
        rlkit.networks.Mlp((16,)), 2, head_widths=(16,), shared=False
    )
    for q in critic.apply(load_last_checkpoint(tmp_path)["params"]["critic"], OBSERVATIONS):
        np.testing.assert_allclose(q, expected, atol=0.02)
    policy = rlkit.load_policy(tmp_path)
    log_odds = np.diff(policy.apply(policy.params, OBSERVATIONS))
    np.testing.assert_allclose(log_odds, np.diff(expected) / 2, atol=0.02)


@pytest.mark.integration
def test_quick_sac_does_not_collapse_to_one_action_on_boxing(tmp_path):
    flags = "--env Boxing --preset quick --buffer-size 5000 --learning-starts 1000 --steps 4000"
    run_example("sac", tmp_path, f"{flags} --anneal-steps 1e5 --seed 1")
    assert read_metrics(tmp_path)[-1]["entropy"] > 0.5


@pytest.mark.slow
def test_sac_reaches_target_entropy_and_resume_restores_state(tmp_path, monkeypatch):
    env = register_env(monkeypatch, TwoStateEnv)
    flags = f"--env {env} {SAC_FLAGS} --entropy-share 0.3 --target-period 100"
    run_example("sac", tmp_path, f"{flags} --anneal-steps 3100")
    params_before = flatten_params(load_last_checkpoint(tmp_path)["params"])
    size_before = load_last_checkpoint(tmp_path, "replay")["held"].sum()
    last_metrics = read_metrics(tmp_path)[-1]
    assert last_metrics["entropy"] == pytest.approx(0.3 * np.log(2), abs=0.02)
    assert 0.3 < last_metrics["temperature"] < 0.7
    run_example("sac", tmp_path, f"--steps {last_metrics['step'] + 1}")
    assert load_last_checkpoint(tmp_path, "replay")["held"].sum() == size_before + 64
    params_after = flatten_params(load_last_checkpoint(tmp_path)["params"])
    assert 0 < abs(params_after - params_before).max() < 0.01


CONFIG_FILE = {
    "configId": "config01",
    "env_parameters": {"screen_size": 60, "frame_skip": 6, "seed_value": 433},
    "training_parameters": {
        "n_episodes": 7,
        "n_steps": 1e5,
        "batch_size": 16,
        "t_tot_cut": 6e4,
        "memory_size": 3e5,
        "train_start": 2e4,
        "reg_train_start": 0,
    },
    "agent_parameters": {
        "gamma": 0.9,
        "lr_Q": 1e-5,
        "lr_pi": 2e-5,
        "lr_alpha": 3e-5,
        "tau": 0.1,
        "h_dim": 32,
        "h_mu_dim": 64,
        "alpha": "Auto",
        "entropy_rate": 0.2,
    },
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file_sets_flags_and_command_line_overrides_it(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(CONFIG_FILE), encoding)
    config = parse_config(
        import_example("sac").Config, f"--gamma 0.5 --config {path} --frame-skip 3".split()
    )
    expected = {
        "frame_size": 60,
        "frame_skip": 3,
        "seed": 433,
        "max_games": 7,
        "steps": 100_000,
        "batch_size": 16,
        "max_frames": 180_000,
        "buffer_size": 300_000,
        "reg_start": 0,
        "learning_starts": 20_000,
        "gamma": 0.5,
        "learning_rate": 1e-05,
        "tau": 0.1,
        "actor_learning_rate": 2e-05,
        "temperature_learning_rate": 3e-05,
        "temperature": None,
        "critic_width": 32,
        "actor_width": 64,
        "entropy_share": 0.2,
        "stack": 1,
        "clip_rewards": False,
        "arch": "nature",
    }
    assert {name: getattr(config, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ('{"agent_parameters": {"lr_q": 1}}', "", "unknown key 'lr_q' in agent_parameters"),
        ('{"gamma": 1}', "", "unknown key 'gamma' in the file"),
        ('{"agent_parameters": {"gamma": 2}}', "", "agent_parameters.gamma must be"),
        ('{"agent_parameters": {"alpha": true}}', "", '(or "auto")'),
        ('{"training_parameters": {"n_steps": 1.5}}', "", "n_steps must be an integer"),
        ('{"agent_parameters": {"tau": 1, "tau": 0}}', "", "'tau' appears twice"),
        ("[]", "", "must be a JSON object"),
        ("{\n,}", "", "line 2"),
        (None, "--env CartPole-v1 --recurrent", "requires a feedforward network"),
        (None, "--env CartPole-v1 --clip-norm 3", "--clip-norm needs --clip"),
        (None, "--env CartPole-v1 --tau 1 --target-period 3", "--target-period needs --tau None"),
        (None, "--env CartPole-v1 --temperature 1 --entropy-share 0", "needs --temperature None"),
        (None, "--buffer-size 1e9", "GB"),
        (None, "--env CartPole-v1 --reg-epsilon 0.1", "--reg-epsilon needs --reg-start"),
        (
            None,
            f"{CATCH_FLAGS} --reg-start 0 --reg-epsilon 8",
            "fraction of the pixel range",
        ),
    ],
)
def test_invalid_input_is_reported_before_run_directory_is_created(
    tmp_path, capsys, text, flags, message
):
    if text:
        path = tmp_path / "config.json"
        path.write_text(text)
        flags = f"--config {path}"
    with pytest.raises(SystemExit, match="2"):
        run_example("sac", tmp_path / "run", flags)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_resume_can_change_regulariser_only_before_it_starts(tmp_path, capsys):
    run_example(
        "sac", tmp_path, "--env CartPole-v1 --learning-starts 0 --steps 60 --anneal-steps 999"
    )
    with pytest.raises(SystemExit):
        run_example("sac", tmp_path, "--steps 300 --reg-start 10")
    assert "--reg-start must be at least 60" in capsys.readouterr().err
    run_example("sac", tmp_path, "--steps 300 --reg-start 60 --reg-ramp-steps 9 --reg-epsilon 0.1")
    assert [read_metrics(tmp_path)[i]["reg_epsilon"] for i in (0, -1)] == pytest.approx([0, 0.1])
    with pytest.raises(SystemExit):
        run_example("sac", tmp_path, "--steps 400 --reg-epsilon 0.2")
    assert "reg_epsilon was 0.1" in capsys.readouterr().err


@pytest.mark.slow
def test_original_preset_trains_with_regulariser(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(CONFIG_FILE))
    flags = f"--config {path} --env BeamRider --steps 40 --learning-starts 20 --buffer-size 100"
    run_example("sac", tmp_path / "run", f"{flags} --reg-ramp-steps 30")
    assert read_metrics(tmp_path / "run")[-1]["regulariser_loss"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected_temperature"), [("", None), ("--initial-temperature 0.25", 0.25)]
)
@pytest.mark.filterwarnings("ignore:the run ends before")
def test_sac_init_from_restores_critics_and_temperature(
    tmp_path, monkeypatch, flags, expected_temperature
):
    shared_flags = f"--env {register_env(monkeypatch, TwoStateEnv)} {SAC_FLAGS}"
    source, destination = tmp_path / "source", tmp_path / "destination"
    run_example("sac", source, f"{shared_flags} --steps 200")
    run_example("sac", destination, f"{shared_flags} --steps 1 --init-from {source} {flags}")
    expected, actual = load_last_checkpoint(source)["params"], load_last_checkpoint(destination)
    np.testing.assert_array_equal(
        flatten_params(actual["params"]["actor"]), flatten_params(expected["actor"])
    )
    np.testing.assert_array_equal(
        flatten_params(actual["params"]["critic"]), flatten_params(expected["critic"])
    )
    np.testing.assert_array_equal(
        flatten_params(actual["target"]["params"]), flatten_params(expected["critic"])
    )
    source_temperature = np.exp(expected["log_temperature"])
    assert source_temperature < 0.9
    actual_temperature = np.exp(actual["params"]["log_temperature"])
    assert actual_temperature == pytest.approx(expected_temperature or source_temperature, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "dqn --learning-starts 64",
        "dqn --learning-starts 64 --priority-alpha 0.6 --host-replay",
        "sac --learning-starts 64 --priority-alpha 0.6",
        "sac --learning-starts 64 --tau 0.1 --reg-start 0",
        "paac",
        "one_step",
        "ppo --rollout-length 4",
        "pqn --rollout-length 4",
    ],
)
def test_trains_and_resumes_in_64_bit_mode(tmp_path, command):
    script, _, flags = command.partition(" ")
    with jax.enable_x64():
        run_example(script, tmp_path, f"--env CartPole-v1 {flags} --steps 200 --anneal-steps 999")
        before = flatten_params(rlkit.load_policy(tmp_path).params)
        run_example(script, tmp_path, "--steps 400")
        after = flatten_params(rlkit.load_policy(tmp_path).params)
    assert 0 < abs(after - before).max() < 1
