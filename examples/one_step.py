"""One-step Q-learning and SARSA (Mnih et al. 2016), with batched environments instead of threads.

    python examples/one_step.py --env Pong --method sarsa --preset quick

Rollout arrays have shape [T, B, ...], for T timesteps of B environments.
"""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

import rlkit
from rlkit import exploration, losses, networks, normalisation, returns, schedules, targets
from rlkit.experiment import flags

FINAL_EPSILONS = (0.1, 0.01, 0.5)
FINAL_EPSILON_PROBABILITIES = (0.4, 0.3, 0.3)
EVALUATION_EPSILON = 0.01

# `Config.defaults` applies these, and then those that match, over the declared values.
COMMON_DEFAULTS: flags.Preset = {
    "initialiser": "glorot_uniform",
    "clip": "local",
    "clip_norm": 40.0,
    "evaluate_steps": 200_000,
}
VECTOR_DEFAULTS: flags.Preset = {
    "widths": (256,),
    "target_period": 500,
    "epsilon_anneal_steps": 50_000,
    "learning_rate": 2e-3,
}
VECTOR_Q_DEFAULTS: flags.Preset = {
    "widths": (64,),
    "advantage_learning": 0.7,  # CartPole's action gaps are smaller than the approximation error.
    "learning_rate": 8e-3,
}
QUICK_PRESET: flags.Preset = {
    "steps": 600_000,
    "episodic_life": True,
    "frame_size": 52,
    "subtract_background": True,
    "initialiser": "orthogonal",
    "gamma": 0.95,
    "target_period": 1_000,
    "epsilon_anneal_steps": 50_000,
}
ORIGINAL_PRESET: flags.Preset = {
    "steps": 50_000_000,
    "learning_rate": 16 * 0.0016,  # One batched update replaces those of 16 threads.
    "anneal_steps": 50_000_000,
    "rmsprop": "tf1",
    "rmsprop_eps": 0.1,
}


@dataclass(frozen=True)
class Config(
    flags.DeviceFlags,
    flags.RolloutFlags,
    flags.OptimiserFlags,
    flags.RewardFlags,
    flags.NetworkFlags,
):
    """Train one-step Q or SARSA. Add --env and --preset to --help to see their defaults."""

    method: Literal["q", "sarsa"] = "q"
    """Bootstrap from the greedy next action (q), or from the next action taken (sarsa)."""
    preset: Literal["default", "quick", "original"] = "default"
    """quick is for a short Atari run on a CPU, and original has the original code's values."""
    num_envs: flags.Count = 16
    """The number of parallel environments."""
    rollout_length: flags.Count = 5
    """Timesteps per environment between updates."""
    gamma: flags.Fraction = 0.99
    """The discount factor."""
    target_period: flags.Count = 10_000
    """Steps, summed over environments, between copies to the target network."""
    epsilon_anneal_steps: flags.Count = flags.may_rise(1_000_000)
    """Steps over which each environment's epsilon decreases from 1 to its final value."""
    final_epsilon: flags.Fraction | None = None
    """The final epsilon of all environments. By default, each samples 0.1, 0.01 or 0.5."""
    advantage_learning: flags.Decay = 0.0
    """Q-learning: subtract this fraction of the action gap from targets (Bellemare et al. 2016)."""
    dueling: bool = flags.inherited(False)
    """Use a dueling head: Q is a state value plus zero-mean advantages."""
    optimiser: Literal["rmsprop", "adam", "radam", "sgd"] = "rmsprop"
    """The optimiser, which is applied after gradient clipping."""
    learning_rate: flags.Positive = 1e-3
    """The initial learning rate. It decreases linearly to zero at --anneal-steps."""

    def defaults(self) -> flags.Preset:
        defaults = super().defaults() | COMMON_DEFAULTS | {"anneal_steps": self.steps}
        if self.preset == "quick":
            return defaults | QUICK_PRESET
        if self.preset == "original":
            return defaults | ORIGINAL_PRESET
        if self.sees_large_images:
            return defaults | {"episodic_life": True}
        return defaults | VECTOR_DEFAULTS | (VECTOR_Q_DEFAULTS if self.method == "q" else {})


class State(NamedTuple):
    """The learner's state, which checkpoints save."""

    params: PyTree
    target: targets.Target
    optimiser: optax.OptState
    key: Array
    reward_statistics: normalisation.RewardStatistics | None = None


class PolicyInputs(NamedTuple):
    """The arguments of `act` that change between rollouts."""

    params: PyTree
    target_params: PyTree
    step: float


class RecurrentStates(NamedTuple):
    """The recurrent state of each network. Both are () for a feedforward network."""

    online: PyTree
    target: PyTree


class Extras(NamedTuple):
    """What `act` stores in the rollout with each action."""

    target_q: Array
    epsilon: Array


class Batch(NamedTuple):
    """The inputs of `compute_loss`."""

    obs: PyTree
    first: Array  # True at the start of an episode, where the recurrent state is reset.
    epsilon: Array
    action: Array
    reward: Array
    discount: Array
    next_q: Array
    next_action: Array


def sample_final_epsilons(config: Config, key: Array) -> Array:
    """Return the final epsilon of each environment."""
    if config.final_epsilon is not None:
        return jnp.full(config.num_envs, config.final_epsilon, float)
    probabilities = jnp.array(FINAL_EPSILON_PROBABILITIES)
    return jax.random.choice(key, jnp.array(FINAL_EPSILONS), (config.num_envs,), p=probabilities)


def act(
    config: Config,
    network: networks.Network,
    inputs: PolicyInputs,
    key: Array,
    obs: PyTree,
    states: RecurrentStates,
    final_epsilon: Array,
) -> tuple[Array, Extras, RecurrentStates]:
    """Select an epsilon-greedy action for each environment, and apply the target network."""
    dropout_key, action_key = jax.random.split(key)
    rngs = {"dropout": dropout_key}
    q, online_state = network.apply(inputs.params, obs, states.online, rngs=rngs)
    target_q, target_state = network.apply(inputs.target_params, obs, states.target, rngs=rngs)
    decay = schedules.linear(1, 0, config.epsilon_anneal_steps)
    epsilon = final_epsilon + (1 - final_epsilon) * decay(inputs.step)
    action = exploration.epsilon_greedy(action_key, q, epsilon)
    return action, Extras(target_q, epsilon), RecurrentStates(online_state, target_state)


def make_batch(config: Config, rollout: rlkit.Rollout) -> Batch:
    """Pair each timestep with the next one's action and target network values."""
    target_q = rollout.extras.target_q
    reward = rollout.reward
    if config.advantage_learning:
        action_gap = target_q.max(-1) - losses.action_value(target_q, rollout.action)
        reward = reward - config.advantage_learning * action_gap
    return Batch(
        obs=rollout.obs,
        first=rollout.first,
        epsilon=rollout.extras.epsilon,
        action=rollout.action,
        reward=reward,
        discount=rollout.discount(config.gamma),  # Zero where an episode terminated.
        next_q=returns.successors(target_q, rollout.next_extras.target_q),
        next_action=returns.successors(rollout.action, rollout.next_action),
    )


def compute_loss(
    config: Config,
    network: networks.Network,
    params: PyTree,
    batch: Batch,
    *,
    state: PyTree,  # The recurrent state before the first timestep.
    key: Array,
) -> tuple[Array, dict[str, Array]]:
    """Return the squared TD error and the metrics of each sample."""
    q, _ = network.apply(params, batch.obs, state, batch.first, rngs={"dropout": key})
    if config.method == "q":
        loss = losses.q_learning_loss(q, batch.action, batch.reward, batch.discount, batch.next_q)
    else:
        loss = losses.sarsa_loss(
            q, batch.action, batch.reward, batch.discount, batch.next_q, batch.next_action
        )
    return loss, {"loss": loss, "max_q": q.max(-1), "epsilon": batch.epsilon}


def train(config: Config, run: rlkit.Run) -> None:
    """Alternate rollouts and updates until `run` is done."""
    config.check_needs("advantage_learning", "--method q", config.method == "q")
    envs = config.environments
    network = networks.QNetwork(
        config.make_torso(), envs.num_actions, config.initialiser, config.dueling
    )
    optimiser = config.make_optimiser()
    learning_rate = config.learning_rate_schedule()

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: State, rollout: rlkit.Rollout, step: float) -> tuple[State, dict[str, Array]]:
        next_key, dropout_key = jax.random.split(state.key)
        reward_statistics, rollout = normalisation.normalise_rewards(
            state.reward_statistics, rollout, config.gamma
        )
        grads, metrics = losses.masked_mean_grad(
            functools.partial(compute_loss, config, network),
            state.params,
            make_batch(config, rollout),
            valid=rollout.valid,  # False on the steps that reset an environment.
            state=rollout.initial_state.online,
            key=dropout_key,
        )
        updates, opt_state = optimiser.update(grads, state.optimiser, state.params, step=step)
        params = optax.apply_updates(state.params, updates)
        params = networks.update_statistics(
            network, params, rollout.obs, rollout.valid, rollout.initial_state.online, rollout.first
        )
        end_step = step + rollout.valid.sum()
        target = targets.hard_update(
            state.target, params, end_step, period_steps=config.target_period
        )

        for action in range(envs.num_actions):
            frequency = losses.masked_mean(rollout.action == action, rollout.valid)
            metrics[f"action_share/{action}"] = frequency
        metrics["grad_norm"] = optax.tree.norm(grads)
        metrics["learning_rate"] = learning_rate(step)
        return State(params, target, opt_state, next_key, reward_statistics), metrics

    init_key, epsilon_key, train_key = jax.random.split(jax.random.key(config.seed), 3)
    params = config.initial_params(network, init_key, run)
    reward_statistics = config.init_reward_statistics()
    state = State(
        params, targets.init(params), optimiser.init(params), train_key, reward_statistics
    )
    initial_state = network.initial_state(envs.obs_shape)
    collector = config.make_collector(
        functools.partial(act, config, network),
        initial_state=RecurrentStates(initial_state, initial_state),
        per_env=sample_final_epsilons(config, epsilon_key),
    )
    evaluation_rule = exploration.EpsilonGreedy(config.get_evaluation_epsilon(EVALUATION_EPSILON))
    with run, collector:
        state = run.restore(state)
        while not run.done:
            step = float(run.step)
            policy_inputs = PolicyInputs(state.params, state.target.params, step)
            rollout, rollout_stats = collector(policy_inputs, state.key)
            state, metrics = update(state, rollout, step)
            policy = rlkit.Policy(network, state.params, evaluation_rule)
            run.record(rollout_stats, metrics, policy=policy, state=state)


if __name__ == "__main__":
    rlkit.experiment.launch(train, Config)
