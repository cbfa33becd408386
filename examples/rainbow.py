"""Rainbow (Hessel et al. 2018): DQN with six extensions.

They are a categorical return distribution, double Q-learning, n-step returns, prioritised replay,
a dueling head and noisy weights. `--preset der` is Data-Efficient Rainbow (van Hasselt et al.
2019), with Dopamine's settings for Atari 100k.

    python examples/rainbow.py --env CartPole-v1 --steps 3e5
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import optax
from jaxtyping import Array, PyTree

import rlkit
from rlkit import exploration, losses, networks, normalisation, replay, targets
from rlkit.experiment import flags

# `Config.defaults` applies these, and then one of the next three, over the declared values.
COMMON_DEFAULTS: flags.Preset = {
    "priority_alpha": 0.5,
    "optimiser": "adam",
    "clip_norm": 10.0,
}
VECTOR_DEFAULTS: flags.Preset = {
    "widths": (64,),
    "head_widths": (64,),
    "share_hidden": True,
    "layer_norm": True,
    "normalise_rewards": True,  # The atoms then fit rewards of any scale.
    "num_envs": 16,
    "rollout_length": 32,
    "buffer_size": 50_000,
    "learning_starts": 2_000,
    "steps_per_update": 64.0,
    "batch_size": 64,
    "n_steps": 8,
    "learning_rate": 2e-3,
    "target_period": 1_000,
}
RAINBOW_PRESET: flags.Preset = {
    "arch": "nature",
    "initialiser": "fan_in_uniform",
    "initial_sigma": 0.1,
    "evaluation_noise": True,
    "num_envs": 16,
    "rollout_length": 4,
    "learning_rate": 6.25e-5,
    "anneal_steps": None,
    "adam_eps": 0.005 / 32,
}
DER_PRESET: flags.Preset = {
    "protocol_name": "atari100k",
    "steps": 100_000,
    "arch": "padded_nature",
    "initialiser": "glorot_uniform",
    "share_hidden": True,
    "initial_sigma": 0.1,
    "num_envs": 1,
    "rollout_length": 8,
    "buffer_size": 200_000,
    "learning_starts": 1_600,
    "steps_per_update": 1.0,
    "n_steps": 10,
    "target_period": 2_000,
    "priority_beta": 0.5,
    "final_priority_beta": 0.5,
    "learning_rate": 1e-4,
    "anneal_steps": None,
    "adam_eps": 1.5e-4,
    "clip": "none",
}


@dataclass(frozen=True)
class Config(flags.DistributionalFlags, flags.OptimiserFlags, flags.RewardFlags):
    """Train Rainbow. Defaults depend on --env and --preset: add those to --help to see them."""

    preset: Literal["default", "der"] = "default"
    """The Atari hyperparameters: Rainbow's, or those of Data-Efficient Rainbow."""
    gamma: flags.Fraction = 0.99
    """The discount factor."""
    n_steps: flags.Count = 3
    """The number of rewards that each target sums before it bootstraps."""
    learning_starts: flags.Natural = 20_000
    """Warm-up steps before the first update."""
    steps_per_update: flags.Positive = 4.0
    """The update period in steps, summed over environments. It may be fractional."""
    batch_size: flags.Count = 32
    """Transitions sampled for each update."""
    target_period: flags.Count = 8_000
    """Steps, summed over environments, between copies to the target network."""
    dueling: bool = flags.inherited(True)
    """Use a dueling head: the logits are a state's plus zero-mean advantages."""
    noisy: bool = flags.inherited(True)
    """Explore by learned noise on the head's weights, instead of epsilon-greedily."""
    double: bool = True
    """Double Q-learning: the online network selects the next action for the target."""
    atom_count: flags.Count = flags.inherited(51)
    """The number of evenly spaced returns, or atoms, in each distribution."""
    min_return: flags.Real = flags.inherited(-10.0)
    """The first atom. Lower discounted returns are clipped to it."""
    max_return: flags.Real = flags.inherited(10.0)
    """The last atom. Higher discounted returns are clipped to it."""

    def defaults(self) -> flags.Preset:
        """A preset overrides the defaults above, and the command line overrides both."""
        defaults = super().defaults() | COMMON_DEFAULTS
        if self.noisy:
            defaults |= {"initial_epsilon": 0.0, "final_epsilon": 0.0}
        if self.preset == "der":
            return defaults | DER_PRESET
        if self.protocol.atari:
            defaults["protocol_name"] = "dqn"
        if self.sees_large_images:
            return defaults | RAINBOW_PRESET
        return defaults | VECTOR_DEFAULTS | {"anneal_steps": self.steps}

    def make_q_network(self) -> networks.CategoricalQNetwork:
        """Build the network, whose action values are the means of its distributions."""
        return self.make_distributional_network(
            networks.CategoricalQNetwork,
            atom_count=self.atom_count,
            min_return=self.min_return,
            max_return=self.max_return,
        )


class State(NamedTuple):
    """The learner's state, which is checkpointed."""

    params: PyTree
    target: targets.Target
    opt_state: optax.OptState
    reward_statistics: normalisation.RewardStatistics | None


def make_update(
    config: Config,
    network: networks.CategoricalQNetwork,
    optimiser: optax.GradientTransformationExtraArgs,
) -> Callable[..., PyTree]:
    """Build one gradient step. It returns the new state, the metrics and each sample's loss."""
    learning_rate_schedule = config.learning_rate_schedule()
    epsilon_schedule = config.epsilon_schedule()

    def predict(params: PyTree, obs: PyTree, key: Array) -> Any:
        """Return `q` [B, A] and `logits` [B, A, atom_count], with the noise that `key` selects."""
        return network.apply(params, obs, method="predict_distribution", rngs={"dropout": key})

    def update(state: State, batch: replay.Batch, key: Array, step: Array) -> PyTree:
        reward = normalisation.scale_rewards(state.reward_statistics, batch.reward)
        online_key, target_key, selection_key = jax.random.split(key, 3)
        next_outputs = predict(state.target.params, batch.next_obs, target_key)
        selection_q = next_outputs.q
        if config.double:
            selection_q = predict(state.params, batch.next_obs, selection_key).q

        def compute_loss(params: PyTree) -> PyTree:
            outputs = predict(params, batch.obs, online_key)
            cross_entropy = losses.categorical_q_loss(
                outputs.logits,
                batch.action,
                reward,  # The discounted sum of up to `n_steps` rewards.
                batch.discount,
                next_outputs.logits,
                atoms=network.atoms,
                next_action=exploration.greedy(selection_q),
            )
            loss = (batch.weight * cross_entropy).mean()
            return loss, ({"loss": loss, "max_q": outputs.q.max(-1).mean()}, cross_entropy)

        grads, (metrics, error) = jax.grad(compute_loss, has_aux=True)(state.params)
        updates, opt_state = optimiser.update(grads, state.opt_state, state.params, step=step)
        params = optax.apply_updates(state.params, updates)
        target = targets.hard_update(state.target, params, step, period_steps=config.target_period)
        metrics["learning_rate"] = learning_rate_schedule(step)
        metrics["epsilon"] = epsilon_schedule(step)
        return State(params, target, opt_state, state.reward_statistics), metrics, error

    return update


def train(config: Config, run: rlkit.Run) -> None:
    """Alternate between collecting a rollout and learning from the buffer."""
    buffer = config.make_buffer()
    network = config.make_q_network()
    optimiser = config.make_optimiser()
    epsilon_schedule = config.epsilon_schedule()

    def act(policy_inputs: tuple[PyTree, Array], key: Array, obs: PyTree) -> tuple[Array, None]:
        params, step = policy_inputs
        policy = rlkit.Policy(network, params, exploration.EpsilonGreedy(epsilon_schedule(step)))
        return policy(key, obs), None

    # One compiled call adds a rollout to the buffer, then loops: it samples a batch, calls
    # `update`, and sets the batch's priorities to `error ** alpha`.
    store_and_learn = replay.make_updates(
        make_update(config, network, optimiser),
        batch_size=config.batch_size,
        n_steps=config.n_steps,
        alpha=config.priority_alpha,
        beta_schedule=config.make_beta_schedule(),
    )

    seed_key = jax.random.key(config.seed)
    init_key, acting_key = jax.random.split(seed_key)
    params = config.initial_params(network, init_key, run)
    reward_statistics = config.init_reward_statistics()
    state = State(params, targets.init(params), optimiser.init(params), reward_statistics)

    with run, config.make_collector(act) as collect:
        state = run.restore(state)
        buffer = run.restore(buffer, "replay")
        acting_key = jax.random.fold_in(acting_key, run.step % 2**32)  # A resume gets new keys.
        while not run.done:
            rollout, rollout_stats = collect((state.params, float(run.step)), acting_key)
            # These statistics exist only with normalisation flags or batch normalisation.
            params = networks.update_statistics(network, state.params, rollout.obs, rollout.valid)
            reward_statistics = normalisation.update_reward_statistics(
                state.reward_statistics, rollout, config.gamma
            )
            state = state._replace(params=params, reward_statistics=reward_statistics)
            end_step = run.step + rollout_stats.steps
            update_count = replay.count_updates(
                run.step,
                end_step,
                learning_starts=config.learning_starts,
                steps_per_update=config.steps_per_update,
            )
            state, buffer, metrics = store_and_learn(
                state,
                buffer,
                rollout,
                discount=rollout.discount(config.gamma),
                key=replay.fold_in_step(seed_key, end_step),
                count=update_count,
                span=(float(run.step), float(end_step)),
            )
            saved_policy = config.make_saved_policy(network, state.params)
            run.record(rollout_stats, metrics, policy=saved_policy, state=state, replay=buffer)


if __name__ == "__main__":
    rlkit.experiment.launch(train, Config)
