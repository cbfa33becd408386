"""Generations of ES per second, and their memory, beside evosax's OpenES.

Both search a flat vector with Adam, mirrored sampling and centred ranks. The fitness is a sum of
squares, so nearly all the time is in ask and tell. Each implementation has a process of its own.
"""

import functools
import multiprocessing
import resource
import statistics
import sys
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax
import tyro
from harness import run_interleaved


@dataclass
class Config:
    sizes: tuple[int, ...] = (3_000, 1_000_000)
    """Numbers of parameters."""
    members: int = 128
    """The size of a population."""
    chunk_pairs: int = 4
    """The pairs that `Es.evaluate` holds at once."""
    rounds: int = 5


def cost(params):
    return jnp.sum(jnp.square(params - 1))


def evosax(size, config, *, fused):
    from evosax.algorithms import Open_ES

    es = Open_ES(config.members, jnp.zeros(size), True, optax.adam(0.01), lambda _: 0.1)
    settings, costs = es.default_params, jax.jit(jax.vmap(cost))

    def generation(state, key):
        members, state = es.ask(key, state, settings)
        return es.tell(key, members, costs(members), state, settings)[0]

    state = es.init(jax.random.key(0), jnp.zeros(size), settings)
    return jax.jit(generation) if fused else generation, state, jax.random.key(1)


def rlkit(size, config, *, fused):
    from rlkit.evolution import Es

    es = Es(normalisation="centred_ranks", divide_by_noise_std=True)
    pairs, gains = config.members // 2, jax.jit(jax.vmap(lambda x: -cost(x)))
    split, ask, tell = (
        jax.jit(lambda k: jax.random.split(k, pairs)),
        *map(jax.jit, (es.ask, es.tell)),
    )

    def three_calls(state, key):
        keys = split(key)
        return tell(state, keys, gains(ask(state, keys)))

    @jax.jit
    def one_call(state, key):
        keys = split(key)
        return tell(state, keys, -es.evaluate(cost, state, keys, chunk_pairs=config.chunk_pairs))

    return one_call if fused else three_calls, es.init(jnp.zeros(size)), jax.random.key(1)


IMPLEMENTATIONS = {
    "evosax, ask then tell": functools.partial(evosax, fused=False),
    "rlkit, ask then tell": functools.partial(rlkit, fused=False),
    "evosax, one jit": functools.partial(evosax, fused=True),
    "rlkit, one jit, in chunks": functools.partial(rlkit, fused=True),
}


def run_generations(build, size, config, peaks, index, tick):
    generation, state, key = build(size, config)
    used = jax.jit(generation).lower(state, key).compile().memory_analysis() if index > 1 else None
    while True:
        state = jax.block_until_ready(generation(state, key))
        kibibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peaks[2 * index] = kibibytes / (2**20 if sys.platform == "darwin" else 2**10)
        peaks[2 * index + 1] = used.temp_size_in_bytes / 2**20 if used else float("nan")
        tick(1)


def main(config):
    print("| Parameters | Implementation | ms a generation | Over evosax | Peak MiB | XLA's MiB |")
    print("|---|---|---|---|---|---|")
    for size in config.sizes:
        peaks = multiprocessing.get_context("spawn").RawArray("d", 2 * len(IMPLEMENTATIONS))
        implementations = {
            name: functools.partial(run_generations, build, size, config, peaks, index)
            for index, (name, build) in enumerate(IMPLEMENTATIONS.items())
        }
        rates = [*run_interleaved(implementations, config.rounds)[0].values()]
        for index, name in enumerate(IMPLEMENTATIONS):
            ratios = [a / b for a, b in zip(rates[index], rates[index // 2 * 2], strict=True)]
            temporary = f"{peaks[2 * index + 1]:,.2f}" if index > 1 else ""
            print(
                f"| {size:,} | {name} | {1000 / statistics.median(rates[index]):,.2f} | "
                f"{statistics.median(ratios):.2f} | {peaks[2 * index]:,.0f} | {temporary} |"
            )


if __name__ == "__main__":
    main(tyro.cli(Config))
