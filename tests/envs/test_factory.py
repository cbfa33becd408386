import dataclasses
import json
import warnings

import envpool
import gymnasium
import psutil
import pytest
from gymnasium.envs.registration import EnvSpec
from helpers import Echo

from rlkit import envs
from rlkit.envs import names
from rlkit.errors import ConfigError


@pytest.mark.parametrize(
    ("argument", "game", "sticky_actions", "frame_skip"),
    [
        ("pong", "Pong", 0, 4),
        (" Pong ", "Pong", 0, 4),
        ("Pong-v5", "Pong", 0, 4),
        ("space_invaders", "SpaceInvaders", 0, 4),
        ("Space Invaders", "SpaceInvaders", 0, 4),
        ("Ms. Pac-Man", "MsPacman", 0, 4),
        ("Q*bert", "Qbert", 0, 4),
        ("Montezuma's Revenge", "MontezumaRevenge", 0, 4),
        ("ALE/Pong-v5", "Pong", 0.25, 4),
        ("PongNoFrameskip-v4", "Pong", 0, 4),
        ("PongNoFrameskip-v0", "Pong", 0.25, 4),
        ("BreakoutDeterministic-v0", "Breakout", 0.25, 4),
        ("SpaceInvadersDeterministic-v4", "SpaceInvaders", 0, 3),
        ("Pong-v4", "Pong", 0, (2, 4)),
    ],
)
def test_atari_name_resolves_to_title_and_implied_options(
    argument, game, sticky_actions, frame_skip
):
    protocol = envs.resolve(argument)
    assert protocol.env == game
    assert protocol.atari == envs.Atari(sticky_actions=sticky_actions, frame_skip=frame_skip)
    assert protocol.clip_rewards


def test_every_atari_title_resolves_from_each_spelling():
    assert len(names.get_rom_ids()) >= 100
    for game, rom in names.get_rom_ids().items():
        bare_names = () if game == "Blackjack" else (game, rom)  # gymnasium has one too.
        for name in (*bare_names, f"{game}-v5", f"ALE/{game}-v5"):
            assert names.resolve_env_id(name)[0] == game


def test_options_override_an_id():
    assert envs.resolve("ALE/Pong-v5", sticky_actions=0, frame_skip=None).atari == envs.Atari()


@pytest.mark.parametrize(
    ("argument", "name", "backend"),
    [
        ("Pong", "Pong", "envpool"),
        ("Pong-v4", "Pong", "gymnasium"),
        ("cartpole-v1", "CartPole-v1", "envpool"),
        ("Catch-v0", "Catch-v0", "envpool"),
        ("Blackjack-v1", "Blackjack-v1", "gymnasium"),
        ("FrozenLake-v1", "FrozenLake-v1", "gymnasium"),
        ("gymnasium.envs:CartPole-v1", "gymnasium.envs:CartPole-v1", "gymnasium"),
    ],
)
def test_default_backend_steps_after_protocol_json_round_trip(argument, name, backend):
    protocol = envs.resolve(argument)
    assert (protocol.env, protocol.backend) == (name, backend)
    saved = envs.Protocol.from_json(json.loads(json.dumps(dataclasses.asdict(protocol))))
    assert saved == protocol
    with envs.make(saved, 1) as pool:
        pool.reset()
        assert pool.step([0]).valid.all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Pnog", {}, "nearest is 'Pong'"),
        ("BrekoutNoFrameskip-v4", {}, "nearest is 'Breakout'"),
        ("space_invader", {}, "nearest is 'SpaceInvaders'"),
        ("CartPole", {}, "nearest is 'CartPole-v1'"),
        ("CartPole-v7", {}, "nearest is 'CartPole-v1'"),
        ("", {}, "unknown environment"),
        ("Pong-ram-v4", {}, "pass 'Pong'"),
        ("Pong-v3", {}, "'ALE/Pong-v5'"),
        ("no_such_module:Thing-v0", {}, "no_such_module"),
        ("Pong-v4", {"backend": "envpool"}, "backend must be gymnasium"),
        ("CartPole-v1", {"backend": "ale"}, "envpool or gymnasium"),
        ("CartPole-v1", {"rgb": True}, "rgb is an Atari option"),
        ("Pong", {"sticky": 0.25}, "unknown option 'sticky'"),
        ("Pong", {"sticky_actions": 2}, "from 0 to 1"),
        ("Pong", {"noop_max": -1}, "noop_max"),
        ("Pong", {"stack": 0}, "stack"),
        ("Pong", {"frame_skip": 1.5}, "frame_skip"),
        ("Pong", {"num_threads": -1}, "num_threads"),
        ("Pong", {"num_threads": 100_000}, "num_threads .* got 100000"),
        ("Pong", {"num_envs": 0}, "num_envs"),
        ("Pong", {"num_envs": 2.5}, "num_envs"),
        ("Blackjack", {}, "ambiguous between 'Blackjack-v5' and 'Blackjack-v1'"),
        ("Tetris-v0", {}, "ambiguous between 'ALE/Tetris-v5' and 'Tetris-v0'"),
    ],
)
def test_invalid_argument_raises_config_error(name, options, message):
    with pytest.raises(ConfigError, match=message):
        envs.make(name, **{"num_envs": 1} | options)


def test_protocol_replace_matches_resolve():
    changes = {"episodic_life": True, "noop_max": 0, "stack": None}
    assert envs.resolve("Pong").replace(**changes) == envs.resolve("Pong", **changes)
    with pytest.raises(ValueError, match="no setting 'noops'"):
        envs.resolve("Pong").replace(noops=0)


@pytest.mark.parametrize("name", ["Tetris-v0", "Pong-v4", "Catch-v0", "CartPole-v1", "City-v0"])
def test_registered_id_overrides_builtin_environment(name, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, name, EnvSpec(name, Echo))
    with envs.make(name, 1) as pool:
        assert pool.reset().tolist() == [[0, -1]]
    assert pool.protocol == envs.Protocol(name, "gymnasium")


def test_registered_time_limit_overrides_envpool(monkeypatch):
    spec = dataclasses.replace(gymnasium.registry["CartPole-v1"], max_episode_steps=2)
    monkeypatch.setitem(gymnasium.registry, "CartPole-v1", spec)
    with envs.make("CartPole-v1", 1) as pool:
        pool.reset()
        assert [pool.step([0]).truncated[0] for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("registered", "name"),
    [
        (["Pong-v1"], "Pong"),
        (["Tetris-v0"], "tetris-v0"),
        (["City-v1"], "City"),
        (["MyEnv-v0", "My_Env-v0"], "myenv-v0"),
    ],
)
def test_ambiguous_name_is_rejected(registered, name, monkeypatch):
    for env_id in registered:
        monkeypatch.setitem(gymnasium.registry, env_id, EnvSpec(env_id, Echo))
    with pytest.raises(ConfigError, match=f"ambiguous between .*'{registered[-1]}'"):
        envs.resolve(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mo-mountaincar-v0", r"mo-mountaincar-v0 has a vector reward of shape \(3,\)"),
        ("PettingZoo/Atari/Boxing-v2", "Boxing-v2 has 2 players"),
        ("TicTacToe-v1", "TicTacToe-v1 has 2 players"),
    ],
)
def test_vector_rewards_and_several_players_are_rejected(name, message):
    if name not in envpool.list_all_envs():
        pytest.skip(f"envpool {envpool.__version__} has no {name}")
    with pytest.raises(ConfigError, match=message):
        envs.make(name, 2)


def test_thread_count_is_capped_at_the_batch_size():
    def count_started_threads(num_threads):
        before = {thread.id for thread in psutil.Process().threads()}
        with envs.make("CartPole-v1", 1, num_threads=num_threads) as pool:
            pool.reset()
            return len({thread.id for thread in psutil.Process().threads()} - before)

    assert count_started_threads(1000) <= count_started_threads(1)


@pytest.mark.parametrize("name", ["CartPole-v1", "Acrobot-v1", "City"])
def test_builtin_spaces_emit_no_warning_and_install_no_filter(name):
    with warnings.catch_warnings(action="error"):
        filters = list(warnings.filters)
        with envs.make(name, 1) as pool:
            if name != "City":  # Its spaces are already built, and a step would only compile.
                pool.reset()
                pool.step([0])
        assert warnings.filters == filters
