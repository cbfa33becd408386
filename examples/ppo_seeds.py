"""PPO on many seeds at once: rollouts and updates inside `scan`, and seeds inside `vmap`.

    python examples/ppo_seeds.py --env gymnax/CartPole-v1 --seeds 32 --steps 5e5

The environment must be a `rlkit.envs.JaxEnv`. The policy, the loss and the update are those of
ppo.py, which must be in the same directory. Each seed has an ordinary run directory.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import ppo
from jaxtyping import Array, PyTree

import rlkit
from rlkit import networks, parallel
from rlkit.experiment import RunGroup, flags
from rlkit.rollout import RolloutFunctions, RolloutState, RolloutStats

# The program returns to Python at least this often, to log, to save and to notice Ctrl-C.
MIN_CALLS_PER_RUN = 50
MAX_STEPS_PER_CALL = 1_000_000  # Summed over seeds.
TIMESTEPS_PER_VALUE_BATCH = 16

COLLECTOR_FLAGS = (
    "lag",
    "groups",
    "driver",
    "num_threads",
    "watch",
    "data_parallel",
    "coordinator",
)


@dataclass(frozen=True)
class Config(flags.SeedFlags, ppo.Config):
    """Train PPO on several seeds in one compiled program."""

    env: str = flags.inherited("gymnax/CartPole-v1")
    """A JAX environment: gymnax/NAME, module:Class, City or Probes-v0."""
    seeds: flags.Count = flags.may_change(8)
    """The number of seeds, from --seed up. Each has a run directory in --run-dir."""

    @property
    def updates_per_call(self) -> int:
        """The length of the scan."""
        steps_per_call = min(self.steps // MIN_CALLS_PER_RUN, MAX_STEPS_PER_CALL // self.seeds)
        return max(steps_per_call // (self.num_envs * self.rollout_length), 1)


class Carry(NamedTuple):
    """What one seed carries from an update to the next. Checkpoints save only `learner`."""

    learner: ppo.State
    rollout_state: RolloutState


class Results(NamedTuple):
    """One seed's logs from one call. `stats` has an axis of updates, and `metrics` are means."""

    stats: RolloutStats
    metrics: dict[str, Array]


def init_carry(network: networks.Network, rollouts: RolloutFunctions, learner: ppo.State) -> Carry:
    """Start one seed's episodes. Updates change the key, so a resumed run has new episodes."""
    policy = rlkit.Policy(network, learner.params)
    return Carry(learner, rollouts.init(policy, learner.key))


def defers_values(network: networks.ActorCritic, recurrent_state: PyTree) -> bool:
    """Return whether the critic is independent of the actor, and of earlier timesteps."""
    return not network.shared and not jax.tree.leaves(recurrent_state)


def act(
    policy: rlkit.Policy, key: Array, obs: PyTree, recurrent_state: PyTree
) -> tuple[PyTree, ppo.Extras, PyTree]:
    """Call `ppo.act`. If its value is discarded, XLA removes the critic from the rollout."""
    action, extras, recurrent_state = ppo.act(policy, key, obs, recurrent_state)
    if defers_values(policy.network, recurrent_state):
        extras = extras._replace(value=jnp.zeros_like(extras.value))
    return action, extras, recurrent_state


def add_values(policy: rlkit.Policy, rollout: rlkit.Rollout) -> rlkit.Rollout:
    """Compute the deferred values in batches of several timesteps, which is faster than singly."""

    def add_value(timestep: tuple[ppo.Extras, PyTree]) -> ppo.Extras:
        extras, obs = timestep
        (_, value), _ = networks.apply_with_sample_keys(
            policy.network, policy.params, obs, rollout.initial_state, keys=extras.dropout_keys
        )
        return extras._replace(value=value)

    timesteps = (rollout.extras, rollout.obs)
    return rollout._replace(
        extras=jax.lax.map(add_value, timesteps, batch_size=TIMESTEPS_PER_VALUE_BATCH),
        next_extras=add_value((rollout.next_extras, rollout.next_obs)),
    )


def run_updates(
    network: networks.ActorCritic,
    rollouts: RolloutFunctions,
    update: Callable[..., tuple[ppo.State, dict[str, Array]]],
    update_count: int,
    carry: Carry,
    start_step: Array,
) -> tuple[Carry, Results]:
    """Alternate `update_count` rollouts and updates for one seed."""

    def run_update(state: tuple[Carry, Array], _: None) -> tuple[tuple[Carry, Array], Results]:
        (learner, rollout_state), step_count = state
        policy = rlkit.Policy(network, learner.params)
        rollout_state, rollout, stats = rollouts.collect(policy, learner.key, rollout_state)
        if defers_values(network, rollout.initial_state):
            rollout = add_values(policy, rollout)
        learner, metrics = update(learner, rollout, start_step + step_count)
        step_count += rollout.valid.sum()
        return (Carry(learner, rollout_state), step_count), Results(stats, metrics)

    (carry, _), results = jax.lax.scan(run_update, (carry, jnp.array(0)), length=update_count)
    return carry, Results(results.stats, jax.tree.map(jnp.mean, results.metrics))


@jax.jit
def stack_seeds(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@jax.jit
def select_seed(tree: PyTree, index: int) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def train(config: Config, runs: RunGroup) -> None:
    """Call the compiled program, and record each seed's results, until every run is done."""
    for name in COLLECTOR_FLAGS:
        config.check_needs(name, "ppo.py", given=False)
    if config.protocol.backend != "jax":
        raise rlkit.errors.ConfigError(
            f"--env must be a JAX environment, such as gymnax/CartPole-v1, got {config.env}; "
            "for several seeds of another environment, use sweep.py"
        )
    envs = rlkit.envs.make(config.protocol, config.num_envs)  # Each seed's key sets its episodes.
    network = ppo.make_network(config)
    optimiser = config.make_optimiser()
    rollouts = rlkit.rollout.make_rollout_functions(
        envs,
        act,
        length=config.rollout_length,
        initial_state=network.initial_state(envs.obs_shape),
    )
    update = functools.partial(ppo.update, config, network, optimiser)
    init_seed = functools.partial(init_carry, network, rollouts)
    train_seed = functools.partial(run_updates, network, rollouts, update, config.updates_per_call)
    devices = jax.local_devices() if jax.default_backend() == "cpu" else jax.local_devices()[:1]
    init_seeds = parallel.vmap_across_devices(init_seed, len(runs), devices)
    train_seeds = parallel.vmap_across_devices(train_seed, len(runs), devices)

    learners = [
        ppo.init_state(config, network, optimiser, run, seed)
        for run, seed in zip(runs, runs.seeds, strict=True)
    ]
    with runs:
        learners = [run.restore(learner) for run, learner in zip(runs, learners, strict=True)]
        carry = init_seeds(stack_seeds(learners))
        while not runs.done:
            start_steps = np.array([run.step for run in runs], np.float32)
            carry, results = train_seeds(carry, start_steps)
            outputs = parallel.local((carry.learner, results))
            for index, run in enumerate(runs):
                if run.finished:  # Seeds differ in their number of reset steps.
                    continue
                learner, (stats, metrics) = select_seed(outputs, index)
                policy = rlkit.Policy(network, learner.params)
                run.record(rollouts.summarise(stats), metrics, policy=policy, state=learner)


if __name__ == "__main__":
    # Seeds train sooner with a device for each core than with one device's threads.
    with contextlib.suppress(RuntimeError):  # In a notebook, JAX may have created its devices.
        jax.config.update("jax_num_cpu_devices", os.cpu_count())
    rlkit.experiment.launch(train, Config)
