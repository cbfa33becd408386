"""Evolution strategies (Salimans et al. 2017).

Each generation samples mirrored perturbations of the policy's parameters, runs one full episode
with each, and steps Adam along the noise, weighted by the ranks of the returns. There is no
backpropagation, discount or value function.

    python examples/es.py --env CartPole-v1 --run-dir runs/es
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

import rlkit
from rlkit import evolution, exploration, networks, parallel
from rlkit.experiment import flags, populations

IMAGE_PRESET = {
    "noise_std": 0.02,
    "normalisation": "centred_ranks",
    "divide_by_noise_std": True,
}
VECTOR_PRESET = {
    "steps": 1_000_000,
    "pairs": 32,
    "num_envs": 64,
    "widths": (32,),
    "activation": "tanh",
    "learning_rate": 0.03,
    "noise_std": 0.1,
    "normalisation": "centred_ranks",
    "divide_by_noise_std": True,
}


@dataclass(frozen=True)
class Config(populations.GameEsFlags):
    """Train a policy by ES. Some defaults depend on --env: add it to --help to see them."""

    pairs: flags.Count = 256
    """Mirrored pairs per generation. The population is twice this size."""
    noise_std: flags.Positive = 0.1
    """The initial standard deviation of the parameter noise."""
    learning_rate: flags.Positive = 0.01
    """Adam's initial step size."""
    l2_coeff: flags.NonNegative = 0.01
    """The coefficient of the L2 penalty on the parameters."""
    normalisation: evolution.Normalisation = "normal"
    """Fitness shaping: standardise a population's returns, or replace them with their ranks."""
    divide_by_noise_std: bool = False
    """Divide the gradient estimate by the noise's standard deviation."""

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | (IMAGE_PRESET if self.sees_large_images else VECTOR_PRESET)


class State(NamedTuple):
    """The checkpointed state."""

    search: evolution.EsState
    key: PRNGKeyArray


def train(config: Config, run: rlkit.Run) -> None:
    """Run generations until `config.steps` environment steps have been taken."""
    es = config.make_es()  # An `evolution.Es`, from the flags of the same names.
    envs = config.environments.reseed(run.step)
    heads = envs.num_actions if envs.is_discrete else envs.heads
    network = networks.Actor(config.make_torso(), heads, config.initialiser)
    greedy = exploration.Greedy()
    ask = jax.jit(es.ask)
    tell = jax.jit(es.tell)

    def evaluate_chunk(
        search: evolution.EsState, pair_keys: PRNGKeyArray, action_key: PRNGKeyArray
    ) -> Any:
        """Return the episode returns, rollout statistics and sampled observations of a chunk."""
        if run.stop_requested:
            return None
        # Members 2i and 2i + 1 are params + std * noise[i] and params - std * noise[i].
        member_params = ask(search, parallel.shard(pair_keys, config.mesh))
        sampler = populations.ObservationSampler(action_key)
        returns, statistics = populations.play_members(
            envs,
            rlkit.Policy(network, member_params, greedy),
            action_key,
            max_steps=config.max_episode_steps,
            should_stop=lambda: run.stop_requested,
            on_obs=sampler.add if has_statistics else None,
        )
        return returns, statistics, sampler.obs

    init_key, key = jax.random.split(jax.random.key(config.seed))
    params = config.initial_params(network, init_key, run)
    has_statistics = networks.has_statistics(params)
    with run, envs:
        state = run.restore(State(es.init(params), key))
        while not run.done:
            # Sample the population. Each key determines the noise of one mirrored pair.
            next_key, noise_key, action_key = jax.random.split(state.key, 3)
            pair_keys = jax.random.split(noise_key, config.pairs)

            # Evaluate it in chunks with one member per environment, distributed over the hosts.
            key_chunks = pair_keys.reshape(-1, envs.num_envs // 2)
            action_keys = jax.random.split(action_key, len(key_chunks))
            evaluate = functools.partial(evaluate_chunk, state.search)
            chunk_results = parallel.share_out(evaluate, key_chunks, action_keys)
            if any(parallel.gather(run.stop_requested)):
                # Discard the incomplete generation. A resumed run repeats it.
                policy = rlkit.Policy(network, state.search.params, greedy)
                run.record(0, policy=policy, state=state)
                break
            chunk_returns, chunk_statistics, chunk_obs = zip(*chunk_results, strict=True)

            # Shape the returns into F, regenerate the noise from the keys, and step Adam along
            # mean((F[2i] - F[2i + 1]) * noise[i]) - l2_coeff * params.
            metrics = {
                "learning_rate": es.step_size(state.search),
                "noise_std": es.std(state.search),
            }
            search = tell(state.search, pair_keys, np.concatenate(chunk_returns))

            # The statistics of --normalise-observations or nn.BatchNorm, which are not searched.
            obs = jax.tree.map(lambda *chunks: np.concatenate(chunks), *chunk_obs)
            search = search._replace(params=networks.update_statistics(network, search.params, obs))
            state = State(search, next_key)

            statistics = rlkit.rollout.add_tallies(chunk_statistics)
            policy = rlkit.Policy(network, search.params, greedy)
            run.record(statistics, metrics, policy=policy, state=state)


if __name__ == "__main__":
    rlkit.experiment.launch(train, Config)
