"""Synthetic episodes, and a reference buffer that stores whole observations."""

import itertools
from typing import NamedTuple

import jax
import numpy as np

from rlkit.rollout import Rollout

NUM_ENVS = 7
ROLLOUT_LENGTH = 3
SAMPLE_COUNT = 2048  # Enough for one batch to contain every step of a small buffer.


class Timestep(NamedTuple):
    obs: np.ndarray
    first: bool
    valid: bool
    terminated: bool


def generate_timesteps(
    rng, obs_shape, obs_dtype, stack, padding="repeat", max_repeats=1, end_probability=0.12
):
    """Yield one environment's timesteps, with next-step resets and lost lives."""

    def sample_frame():
        shape = (obs_shape[0] // stack, *obs_shape[1:])
        # Black frames and unchanged frames are indistinguishable from padding.
        return (rng.integers(256, size=shape) * (rng.random() > 0.2)).astype(obs_dtype)

    while True:
        frames = [sample_frame()] * stack
        if padding == "black":
            frames[:-1] = [np.zeros_like(frames[0])] * (stack - 1)
        first = True
        done = False
        while not done:
            done = rng.random() < end_probability
            terminated = rng.random() < end_probability
            terminated |= done and rng.random() < 0.5
            yield Timestep(np.concatenate(frames[-stack:]), first, True, terminated)
            for _ in range(rng.integers(max_repeats) + 1):
                frames.append(frames[-1] if rng.random() < 0.2 else sample_frame())
            first = terminated and not done
        yield Timestep(np.concatenate(frames[-stack:]), first=False, valid=False, terminated=False)


def generate_rollouts(rng, obs_spec, **options):
    """Yield consecutive rollouts. Reset steps have NaN rewards, which must never be sampled."""
    envs = [generate_timesteps(rng, **obs_spec, **options) for _ in range(NUM_ENVS)]
    row_stream = zip(*envs, strict=True)
    rows = [next(row_stream)]
    while True:
        rows = [rows[-1], *itertools.islice(row_stream, ROLLOUT_LENGTH)]
        obs, first, valid, terminated = (
            np.array([[getattr(timestep, name) for timestep in row] for row in rows])
            for name in Timestep._fields
        )
        reward = rng.normal(size=(ROLLOUT_LENGTH, NUM_ENVS))
        yield Rollout(**dict.fromkeys(Rollout._fields))._replace(
            obs=obs[:-1],
            next_obs=obs[-1],
            first=first[:-1],
            valid=valid[:-1],
            terminated=terminated[:-1],
            reward=np.where(valid[:-1], reward, np.nan).astype(np.float32),
        )


class ReferenceBuffer:
    """Keeps every step in a list, beside the buffer under test. A step's action is its id."""

    def __init__(self, backend, buffer):
        self.backend = backend
        self.buffer = buffer
        self.num_envs = len(buffer.frames)
        self.steps = []

    def add(self, rollout, *, restarted=False):
        if restarted:
            for step in self.steps[-self.num_envs :]:
                step["is_last"] = True
        obs = np.concatenate([rollout.obs, rollout.next_obs[None]])
        shape = rollout.valid.shape
        step_ids = len(self.steps) + np.arange(rollout.valid.size, dtype=np.int32).reshape(shape)
        discount = np.where(rollout.terminated, 0, 0.9 - 0.1 * (step_ids % 3)).astype(np.float32)
        for time, env in np.ndindex(shape):
            step = {
                "obs": obs[time, env],
                "next_obs": obs[time + 1, env],
                "reward": rollout.reward[time, env],
                "discount": discount[time, env],
                "valid": rollout.valid[time, env],
                "is_last": rollout.terminated[time, env],
            }
            self.steps.append(step)
        self.buffer = self.backend.add(self.buffer, rollout._replace(action=step_ids), discount)

    def compute_transition(self, step_id, n_steps):
        """Return the expected obs, next_obs, reward and discount."""
        reward = 0.0
        discount = 1.0
        for step in self.steps[step_id :: self.num_envs][:n_steps]:
            if not step["valid"]:
                break
            reward += discount * step["reward"]
            discount *= step["discount"]
            next_obs = step["next_obs"]
            if step["is_last"]:
                break
        return self.steps[step_id]["obs"], next_obs, reward, discount

    def sample_and_compare(self, n_steps=4, batch_size=SAMPLE_COUNT):
        """Sample a large batch, assert that it matches the reference, and return it."""
        key = jax.random.key(len(self.steps))
        batch = self.backend.sample(self.buffer, key, batch_size, n_steps=n_steps, beta=0.5)
        batch = jax.device_get(batch)
        step_ids, inverse = np.unique(batch.action, return_inverse=True)
        assert all(self.steps[step_id]["valid"] for step_id in step_ids)
        expected = [self.compute_transition(step_id, n_steps) for step_id in step_ids]
        obs, next_obs, reward, discount = (
            np.array(field)[inverse] for field in zip(*expected, strict=True)
        )
        np.testing.assert_array_equal(batch.obs, obs, strict=True)
        np.testing.assert_array_equal(batch.next_obs, next_obs, strict=True)
        np.testing.assert_allclose(batch.reward, reward, atol=1e-5)
        np.testing.assert_allclose(batch.discount, discount, atol=1e-5)
        return batch

    def get_latest_step_ids(self, row_counts):
        """Return the ids of the valid steps among each environment's last `row_counts`."""
        all_ids = range(len(self.steps))
        return {
            step_id
            for env, row_count in enumerate(np.broadcast_to(row_counts, self.num_envs))
            for step_id in all_ids[env :: self.num_envs][-row_count:]
            if self.steps[step_id]["valid"]
        }
