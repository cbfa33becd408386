"""The cases that move bytes: replay, checkpoints, metrics and video."""

import itertools
import tempfile
from functools import partial
from pathlib import Path

import jax
import numpy as np
from harness import Case
from kernels import KEY, RNG, sample_floats

import rlkit
from rlkit import replay
from rlkit.rendering.video import Video

ENVS, LENGTH, FRAME = 16, 4, 84 * 84


def fill_buffer(capacity):
    """A buffer that holds a rollout of Pong over and over, and the function that adds it again."""
    envs = rlkit.envs.make("Pong", ENVS)
    idle = lambda params, key, obs: (jax.numpy.zeros(len(obs), int), None)  # noqa: E731
    with rlkit.Collector(envs, idle, length=LENGTH) as collect:
        rollout = [collect(None, KEY)[0] for _ in range(2)][-1]
    buffer = replay.init(replay.layout(capacity, ENVS, envs.obs_shape, envs.obs_dtype, stack=4))
    add = partial(jax.jit(replay.add, donate_argnums=0), rollout=rollout, discount=rollout.reward)
    for _ in range(capacity // ENVS // LENGTH):
        buffer = add(buffer)
    return buffer, add


def run_insertion(capacity):
    buffer, add = fill_buffer(capacity)
    while True:
        buffer = jax.block_until_ready(add(buffer))
        yield ENVS * LENGTH


def run_sampling(capacity, batch_size):
    (buffer, _), keys = fill_buffer(capacity), list(jax.random.split(KEY, 256))
    sample = jax.jit(partial(replay.sample, batch_size=batch_size))
    for key in itertools.cycle(keys):
        jax.block_until_ready(sample(buffer, key))
        yield batch_size


def run_copy(count, frames_each):
    """NumPy gathers as many frames, from a store that is too large for the cache."""
    store, out = np.ones((50_000, FRAME), np.uint8), np.ones((count * frames_each, FRAME), np.uint8)
    while True:
        np.take(store, RNG.integers(len(store), size=len(out)), 0, out, "clip")
        yield count


def run_checkpoints(arrays, size, peer):
    state = jax.device_put({str(i): sample_floats(size) for i in range(arrays)})
    with tempfile.TemporaryDirectory() as directory, rlkit.Run(directory, {}, steps=10**9) as run:
        while True:
            if peer:
                np.savez(Path(directory, "state"), **state)
            else:
                run.record(1, state=state)
                run.save()
            yield arrays * size * 4 / 1e6


def run_records(earlier):
    """A dozen metrics and a finished episode in each call, after many such calls."""
    metrics = jax.device_put({f"metric{i}": np.float32(i) for i in range(12)})
    with tempfile.TemporaryDirectory() as directory, rlkit.Run(directory, {}, steps=10**12) as run:
        for i in itertools.count():
            run.record(rlkit.Tally(160, [1.0], [900]), metrics)
            if i >= earlier:
                yield 1


def run_video(suffix, count, peer):
    from PIL import Image

    frames = []
    with rlkit.envs.make("Seaquest", 1, watch=lambda at, show: frames.extend(show(at))) as game:
        game.reset()
        while len(frames) < count:
            game.step(RNG.integers(game.num_actions, size=1))
    with tempfile.TemporaryDirectory() as directory:
        while True:
            if peer:
                first, *rest = map(Image.fromarray, frames)
                first.save(Path(directory, "video.gif"), save_all=True, append_images=rest)
            else:
                with Video(Path(directory, f"video.{suffix}"), 15) as video:
                    for frame in frames:
                        video.write(frame)
            yield count


def list_cases():
    for capacity, batch in [(20_000, 32), (200_000, 512)]:
        implementations = {
            "rlkit": partial(run_insertion, capacity),
            "a copy": partial(run_copy, 64, 1),
        }
        yield Case("replay-add", f"64 into {capacity:,}", "steps", implementations)
        implementations = {
            "rlkit": partial(run_sampling, capacity, batch),
            "a copy": partial(run_copy, batch, 8),
        }
        yield Case("replay-sample", f"{batch} from {capacity:,}", "samples", implementations)
    for arrays, size in [(30, 10_000), (100, 250_000)]:
        implementations = {"rlkit": False, "`np.savez`": True}
        implementations = {
            name: partial(run_checkpoints, arrays, size, peer)
            for name, peer in implementations.items()
        }
        yield Case("checkpoint", f"{arrays * size * 4 / 1e6:.0f} MB", "MB", implementations)
    implementations = {"rlkit": partial(run_records, 20_000), "a new run": partial(run_records, 0)}
    yield Case("record", "after 20,000 calls", "calls", implementations)
    for suffix, count in itertools.product(("gif", "mp4"), (30, 300)):
        implementations = {"rlkit": False, "Pillow's GIF": True}
        implementations = {
            name: partial(run_video, suffix, count, peer) for name, peer in implementations.items()
        }
        yield Case(f"video-{suffix}", f"{count} frames", "frames", implementations)
