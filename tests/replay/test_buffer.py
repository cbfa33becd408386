"""The device and host buffers, against a reference that stores whole observations."""

import functools
import itertools

import jax
import numpy as np
import pytest
from replay.reference import (
    NUM_ENVS,
    ROLLOUT_LENGTH,
    SAMPLE_COUNT,
    ReferenceBuffer,
    generate_rollouts,
)

import rlkit
from rlkit import replay

ROW_COUNT = 18
GREY = {"obs_shape": (4, 2, 3), "obs_dtype": np.uint8, "stack": 4}
RGB = {"obs_shape": (6, 1, 2), "obs_dtype": np.uint8, "stack": 2}
VECTOR = {"obs_shape": (5,), "obs_dtype": np.float32, "stack": 1}


class DeviceBackend:
    init = staticmethod(replay.init)
    add = staticmethod(jax.jit(replay.add, donate_argnums=0))
    sample = staticmethod(jax.jit(replay.sample, static_argnums=2, static_argnames="n_steps"))
    set_priorities = staticmethod(jax.jit(replay.set_priorities, donate_argnums=0))


@functools.cache
def init_cached_buffer(backend, **obs_spec):
    return backend.init(replay.layout(NUM_ENVS * ROW_COUNT, NUM_ENVS, **obs_spec))


def make_empty_buffer(backend, obs_spec):
    return jax.tree.map(lambda leaf: leaf.copy(), init_cached_buffer(backend, **obs_spec))


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("backend", "obs_spec", "options"),
    [
        (DeviceBackend, GREY, {}),
        (DeviceBackend, GREY, {"padding": "black"}),
        (DeviceBackend, GREY, {"max_repeats": 6}),
        pytest.param(
            DeviceBackend, RGB, {"padding": "black", "max_repeats": 2}, marks=pytest.mark.slow
        ),
        (DeviceBackend, VECTOR, {}),
        (replay.host, GREY, {"padding": "black", "max_repeats": 3}),
    ],
    ids=["envpool", "ale", "repetition", "rgb", "vector", "host"],
)
def test_samples_match_reference(backend, obs_spec, options, seed):
    rng = np.random.default_rng(seed)
    reference = ReferenceBuffer(backend, make_empty_buffer(backend, obs_spec))
    # Each iteration simulates a resume, with no reset step before it.
    for rollout_count in (1, 9, 2, 7) * (1 + 3 * seed):
        stream = generate_rollouts(rng, obs_spec, **options)
        for index, rollout in enumerate(itertools.islice(stream, rollout_count)):
            reference.add(rollout, restarted=index == 0)
            batch = reference.sample_and_compare()
            stored_row_counts = np.asarray(reference.buffer.ledger.held)
            assert set(batch.action) == reference.get_latest_step_ids(stored_row_counts)
            assert (batch.weight == 1).all()
            # Even if no frame is shared, the ring can backend this many rows.
            min_row_count = min(
                len(reference.steps) // NUM_ENVS, ROW_COUNT // obs_spec["stack"] - 2
            )
            assert (stored_row_counts >= min_row_count).all()


def test_n_step_return_stops_at_skipped_rollout():
    stream = generate_rollouts(np.random.default_rng(0), GREY, end_probability=0)
    reference = ReferenceBuffer(DeviceBackend, make_empty_buffer(DeviceBackend, GREY))
    for rollout in itertools.islice(stream, 0, 12, 3):
        reference.add(rollout, restarted=True)
        reference.sample_and_compare()


def test_n_step_return_stops_at_new_episode_with_identical_observation():
    rollout = next(generate_rollouts(np.random.default_rng(0), GREY, end_probability=0))
    rollout = rollout._replace(next_obs=rollout.obs[0])
    reference = ReferenceBuffer(DeviceBackend, make_empty_buffer(DeviceBackend, GREY))
    reference.add(rollout)
    reference.add(rollout, restarted=True)
    reference.sample_and_compare()


@pytest.mark.parametrize("backend", [DeviceBackend, replay.host])
def test_frames_are_stored_once_and_in_place(backend):
    def get_address(frames):
        return frames.ctypes.data if backend is replay.host else frames.unsafe_buffer_pointer()

    reference = ReferenceBuffer(backend, make_empty_buffer(backend, GREY))
    initial_address = get_address(reference.buffer.frames)
    stream = generate_rollouts(np.random.default_rng(0), GREY, end_probability=0)
    for index, rollout in enumerate(itertools.islice(stream, 20)):
        reference.add(rollout)
        assert replay.size(reference.buffer) == NUM_ENVS * min(
            ROLLOUT_LENGTH * (index + 1), ROW_COUNT
        )
        assert get_address(reference.buffer.frames) == initial_address
    assert set(reference.sample_and_compare().action) == reference.get_latest_step_ids(ROW_COUNT)
    assert set(np.asarray(reference.buffer.ledger.frames_written) - 20 * ROLLOUT_LENGTH) <= {
        0,
        1,
        2,
        3,
        4,
    }


def test_empty_buffer_returns_zero_weights():
    batch = DeviceBackend.sample(
        make_empty_buffer(DeviceBackend, GREY), jax.random.key(0), SAMPLE_COUNT, n_steps=4, beta=0.5
    )
    assert not np.asarray(batch.weight).any()
    assert np.isfinite(batch.reward).all()


def make_prioritised_buffer(backend):
    """Store one rollout, with priorities 2, 4 and 8 for its first three steps, and 1 otherwise."""
    stream = generate_rollouts(np.random.default_rng(0), GREY, end_probability=0)
    reference = ReferenceBuffer(backend, make_empty_buffer(backend, GREY))
    reference.add(next(stream))
    batch = reference.sample_and_compare()
    slot = np.array([batch.slot[batch.action == step_id][0] for step_id in (0, 1, 2, 2, 3, 4)])
    error = np.float32([4, -16, 64, 9, np.nan, np.inf])
    reference.buffer = backend.set_priorities(reference.buffer, slot, error, alpha=0.5)
    return reference, stream, slot


@pytest.mark.parametrize(
    "backend", [DeviceBackend, pytest.param(replay.host, marks=pytest.mark.slow)]
)
def test_priorities_set_frequencies_and_weights(backend):
    reference, stream, _ = make_prioritised_buffer(backend)
    reference.add(next(stream))
    priority = np.array(
        [2, 4, 8] + [1] * (NUM_ENVS * ROLLOUT_LENGTH - 3) + [8] * NUM_ENVS * ROLLOUT_LENGTH
    )
    counts = np.zeros(len(priority))
    for seed in range(20):
        key = jax.random.key(seed)
        batch = jax.device_get(
            backend.sample(reference.buffer, key, SAMPLE_COUNT, n_steps=4, beta=0.5)
        )
        np.testing.assert_allclose(batch.weight, priority[batch.action] ** -0.5, rtol=1e-4)
        counts += np.bincount(batch.action, minlength=len(priority))
    expected = counts.sum() * priority / priority.sum()
    assert (abs(counts - expected) < 4 * np.sqrt(expected)).all()


def test_priorities_of_evicted_steps_are_ignored():
    reference, _, slot = make_prioritised_buffer(DeviceBackend)
    stream = generate_rollouts(np.random.default_rng(1), GREY, max_repeats=20, end_probability=0)
    for index, rollout in enumerate(itertools.islice(stream, 5)):
        reference.add(rollout, restarted=index == 0)
    reference.buffer = DeviceBackend.set_priorities(
        reference.buffer, slot, np.full(6, 1e4, np.float32), alpha=0.5
    )
    assert reference.sample_and_compare().action.min() >= NUM_ENVS * ROLLOUT_LENGTH


def test_step_with_zero_error_is_still_sampled():
    reference, _, _ = make_prioritised_buffer(DeviceBackend)
    slots = np.resize(np.unique(reference.sample_and_compare().slot), (4, 6))
    for slot in slots:
        reference.buffer = DeviceBackend.set_priorities(
            reference.buffer, slot, np.zeros(6, np.float32), alpha=0.5
        )
    assert set(reference.sample_and_compare().action) == reference.get_latest_step_ids(
        ROLLOUT_LENGTH
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"backend": "envpool"},
        {"backend": "ale"},
        {"backend": "ale", "rgb": True},
        {"backend": "envpool", "rgb": True, "max_repetition": 5},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_atari_samples_match_reference(options):
    envs = rlkit.envs.make(
        "Breakout", 2, episodic_life=True, max_frames=160, frame_size=42, **options
    )

    def policy(params, key, obs):
        fire_action = envs.num_actions // 4
        return fire_action + obs.sum(axis=(1, 2, 3), dtype=np.int32) % fire_action, None

    layout = replay.layout(100, 2, envs.obs_shape, envs.obs_dtype, stack=4, frames_per_step=1.2)
    reference = ReferenceBuffer(DeviceBackend, replay.init(layout))
    truncation_count = life_loss_count = 0
    with rlkit.Collector(envs, policy, length=5) as collect:
        for index in range(16):
            if index == 13:
                collect.close()
            rollout = jax.device_get(collect(None, jax.random.key(0))[0])
            reference.add(rollout, restarted=index == 13)
            reference.sample_and_compare(batch_size=256)
            truncation_count += rollout.truncated.sum()
            life_loss_count += (rollout.terminated & ~rollout.game_over).sum()
    assert truncation_count
    assert life_loss_count
    assert (replay.size(reference.buffer) == 100) == ("max_repetition" not in options)


@pytest.mark.parametrize("backend", [DeviceBackend, replay.host])
@pytest.mark.parametrize("wrap_count", [1, 2])
def test_priorities_of_overwritten_steps_are_ignored(backend, wrap_count):
    stream = generate_rollouts(np.random.default_rng(0), GREY, end_probability=0)
    reference = ReferenceBuffer(backend, make_empty_buffer(backend, GREY))
    reference.add(next(stream))
    stale_slots = reference.sample_and_compare().slot[:6]
    for rollout in itertools.islice(stream, wrap_count * ROW_COUNT // ROLLOUT_LENGTH):
        reference.add(rollout)
    errors = np.full(6, 100, np.float32)
    reference.buffer = backend.set_priorities(reference.buffer, stale_slots, errors, alpha=0.5)
    batch = reference.sample_and_compare()
    assert (batch.weight == 1).all()

    # A slot stays valid after later additions, for as long as its step is stored.
    newest_index = batch.action.argmax()
    reference.add(next(stream))
    slots = np.full(6, batch.slot[newest_index])
    reference.buffer = backend.set_priorities(reference.buffer, slots, errors, alpha=0.5)
    next_batch = reference.sample_and_compare()
    assert set(next_batch.action[next_batch.weight < 1]) == {batch.action[newest_index]}


def test_priorities_are_set_across_the_row_counter_overflow():
    buffer = make_empty_buffer(DeviceBackend, GREY)
    period = 2**30 // (ROW_COUNT * NUM_ENVS) * ROW_COUNT
    metadata = buffer.ledger._replace(next_row=np.int32(period - 1))
    reference = ReferenceBuffer(DeviceBackend, buffer._replace(ledger=metadata))
    reference.add(next(generate_rollouts(np.random.default_rng(0), GREY, end_probability=0)))
    batch = reference.sample_and_compare()
    expected = {0, NUM_ENVS * ROLLOUT_LENGTH - 1}
    slots = np.resize([batch.slot[batch.action == step_id][0] for step_id in expected], 6)
    errors = np.full(6, 100, np.float32)
    reference.buffer = DeviceBackend.set_priorities(reference.buffer, slots, errors, alpha=0.5)
    batch = reference.sample_and_compare()
    assert set(batch.action[batch.weight < 1]) == expected


def test_capacity_is_kept_under_repetition():
    layout = replay.layout(NUM_ENVS * ROW_COUNT, NUM_ENVS, **GREY, max_repetition=10)
    reference = ReferenceBuffer(DeviceBackend, replay.init(layout))
    for rollout in itertools.islice(
        generate_rollouts(np.random.default_rng(0), GREY, max_repeats=11), 20
    ):
        reference.add(rollout)
    assert replay.size(reference.buffer) == NUM_ENVS * ROW_COUNT
    assert set(reference.sample_and_compare().action) == reference.get_latest_step_ids(ROW_COUNT)


def test_repetition_raises_if_layout_lacks_max_repetition():
    envs = rlkit.envs.make("Pong", 1, frame_size=16, max_repetition=3)
    with rlkit.Collector(envs, lambda *_: (np.full(1, 3), None), length=2) as collect:
        rollout, _ = collect(None, jax.random.key(0))
    layout_arguments = 100, 1, envs.obs_shape, envs.obs_dtype
    with pytest.raises(rlkit.errors.ConfigError, match=r"pass max_repetition=3 to replay\.layout"):
        jax.eval_shape(
            replay.add, replay.layout(*layout_arguments, stack=4), rollout, rollout.reward
        )
    layout = replay.layout(*layout_arguments, stack=4, max_repetition=3)
    jax.eval_shape(replay.add, layout, rollout, rollout.reward)


@pytest.mark.filterwarnings("error")
def test_buffer_keeps_its_dtypes_under_x64():
    expected = replay.layout(NUM_ENVS * ROW_COUNT, NUM_ENVS, **GREY)
    rollout = next(generate_rollouts(np.random.default_rng(0), GREY))
    rollout = rollout._replace(action=np.ones((ROLLOUT_LENGTH, NUM_ENVS), np.int64))

    def update(buffer, rollout, key):
        buffer = replay.add(buffer, rollout, rollout.reward.astype(np.float64))
        batch = replay.sample(buffer, key, 4, n_steps=2, beta=np.float64(0.5))
        error = batch.reward.astype(np.float64)
        return replay.set_priorities(buffer, batch.slot, error, alpha=np.float64(0.5))

    with jax.enable_x64():
        layout = replay.layout(NUM_ENVS * ROW_COUNT, NUM_ENVS, **GREY)
        actual = jax.eval_shape(update, layout, rollout, jax.random.key(0))
    assert layout == actual == expected
