"""Buffer sizes, copies and input validation. Nothing large is allocated."""

import re
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

from rlkit import replay
from rlkit.errors import ConfigError
from rlkit.replay import allocation

ATARI_LAYOUT = {"num_envs": 16, "obs_shape": (4, 84, 84), "obs_dtype": np.uint8, "stack": 4}
TUPLE_ACTION = {"action": (0, np.zeros(2, np.float32))}


class FakeRollout(NamedTuple):
    obs: Any
    next_obs: Any
    action: Any
    reward: Any
    first: Any
    valid: Any


def make_rollout(length=2):
    obs = np.zeros((length, 16, 4, 84, 84), np.uint8)
    reward = np.zeros((length, 16), np.float32)
    action = reward.astype(np.int32), np.zeros((length, 16, 2), np.float32)
    return FakeRollout(obs, obs[0], action, reward, first=reward > 0, valid=reward == 0)


def test_million_atari_steps_need_under_7_5_gigabytes():
    buffer = jax.eval_shape(
        lambda: replay.init(replay.layout(10**6, **ATARI_LAYOUT), max_bytes=np.inf)
    )
    assert 84 * 84 * 10**6 < sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(buffer)) < 7.5e9


def test_donated_buffer_is_not_copied():
    def add_and_sample(buffer, rollout, key):
        buffer = replay.add(buffer, rollout, rollout.reward)
        batch = replay.sample(buffer, key, 8, n_steps=3)
        return replay.set_priorities(buffer, batch.slot, batch.reward), batch

    layout = replay.layout(10**6, **ATARI_LAYOUT, **TUPLE_ACTION)
    compiled = (
        jax.jit(add_and_sample, donate_argnums=0)
        .lower(layout, make_rollout(), jax.random.key(0))
        .compile()
    )
    memory_stats = compiled.memory_analysis()
    assert memory_stats.output_size_in_bytes - memory_stats.alias_size_in_bytes < 10**6
    assert memory_stats.temp_size_in_bytes < 10**7
    copied_shapes = re.findall(r"\[([\d,]+)]\S* copy\(", compiled.as_text())
    assert not [shape for shape in copied_shapes if re.match(r"62500,|31250,|16,65629,", shape)]
    assert layout.ledger.rows.start.shape[0] == 62500 == 2 * layout.ledger.masses[0].shape[0]
    assert layout.frames.shape[:2] == (16, 65629)


@pytest.mark.parametrize("init", [replay.init, replay.host.init])
def test_oversized_buffer_raises_with_its_size(init):
    with pytest.raises(ConfigError, match=r"1,000,000 needs 7\.43 GB, and 4\.00 GB"):
        jax.eval_shape(lambda: init(replay.layout(10**6, **ATARI_LAYOUT), max_bytes=4e9))
    with pytest.raises(ConfigError, match=r"needs 7,43\d\.\d\d GB"):
        jax.eval_shape(lambda: init(replay.layout(10**9, **ATARI_LAYOUT)))


def test_default_max_bytes_is_free_device_memory(monkeypatch):
    monkeypatch.setattr(allocation, "_get_free_device_bytes", lambda: 2e9)
    with pytest.raises(ConfigError, match=r"2\.00 GB is available.*host memory"):
        jax.eval_shape(lambda: replay.init(replay.layout(10**6, **ATARI_LAYOUT)))


@pytest.mark.parametrize("init", [replay.init, replay.host.init])
def test_failed_allocation_raises_config_error(init):
    layout = replay.layout(2**20, 1, (2**30,), np.uint8)
    layout = layout._replace(ledger=replay.layout(8, 1, (1,), np.uint8).ledger)
    with pytest.raises(ConfigError, match="GB, which cannot be allocated"):
        init(layout, max_bytes=np.inf)  # A petabyte exceeds the address space.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity"),
        ({"capacity": 1e6}, "capacity must be a static integer"),
        ({"num_envs": -1}, "num_envs"),
        ({"stack": 3}, "not stacks of 3"),
        ({"frames_per_step": 0.5}, "frames_per_step"),
    ],
)
def test_invalid_layout_raises(options, message):
    with pytest.raises(ConfigError, match=message):
        replay.layout(**{"capacity": 100} | ATARI_LAYOUT | options)


def test_mismatched_rollout_raises():
    layout = replay.layout(320, **ATARI_LAYOUT, **TUPLE_ACTION)
    valid_rollout = make_rollout()
    for rollout, message in [
        (
            valid_rollout._replace(obs=valid_rollout.obs.astype(np.float32)),
            r"obs as uint8.*got float32",
        ),
        (
            valid_rollout._replace(obs=valid_rollout.obs[:, :8]),
            r"\[16, 4, 84, 84].*\[8, 4, 84, 84]",
        ),
        (valid_rollout._replace(action=valid_rollout.action[0]), "action"),
        (valid_rollout._replace(action=(valid_rollout.reward, valid_rollout.action[1])), "action"),
        (make_rollout(6), "320 is too small for rollouts of 6 steps; increase it to 384"),
    ]:
        with pytest.raises(ConfigError, match=message):
            jax.eval_shape(replay.add, layout, rollout, rollout.reward)
    jax.eval_shape(
        replay.add,
        replay.layout(384, **ATARI_LAYOUT, **TUPLE_ACTION),
        make_rollout(6),
        make_rollout(6).reward,
    )
    with pytest.raises(AssertionError):
        jax.eval_shape(replay.add, layout, valid_rollout, valid_rollout.reward[0])


@pytest.mark.parametrize("backend", [replay, replay.host])
def test_invalid_arguments_raise(backend):
    layout = replay.layout(8, 2, (3,), np.float32)
    key = jax.random.key(0)
    buffer = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), layout)
    for name, value in [("batch_size", 0), ("n_steps", 0), ("beta", 2.0)]:
        with pytest.raises(ConfigError, match=name):
            backend.sample(buffer, key, **{"batch_size": 4, name: value})
    with pytest.raises(ConfigError, match="alpha"):
        backend.set_priorities(buffer, np.zeros(4, int), np.zeros(4), alpha=-1.0)
    with pytest.raises(AssertionError):
        backend.set_priorities(buffer, np.zeros(4, int), np.zeros((4, 1)))


def test_host_buffer_raises_under_jit():
    with pytest.raises(TypeError, match="out of jit"):
        jax.eval_shape(
            replay.host.add,
            replay.layout(320, **ATARI_LAYOUT),
            make_rollout(),
            make_rollout().reward,
        )


@pytest.mark.parametrize("results", [((), {}), ((), {}, 0.0)])
def test_update_without_per_sample_error_raises(results):
    store_and_learn = replay.make_updates(lambda *_: results, batch_size=4)
    buffer = replay.init(replay.layout(512, **ATARI_LAYOUT, **TUPLE_ACTION))
    rollout = make_rollout()
    with pytest.raises(TypeError, match=re.escape("must return (state, metrics, error)")):
        store_and_learn((), buffer, rollout, rollout.reward, jax.random.key(0), 1, (0.0, 32.0))
