"""Soft actor-critic for discrete actions, with an optional state-adversarial regulariser.

It follows kyungphilDev/Robust-Deep-RL_Soft-Actor-Critic-Approach and CleanRL's `sac_atari.py`.

    python examples/sac.py --env CartPole-v1 --steps 2e5
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PyTree

import rlkit
from rlkit import (
    exploration,
    losses,
    networks,
    normalisation,
    replay,
    robust,
    schedules,
    spaces,
    targets,
)
from rlkit.experiment import flags

MIN_TEMPERATURE = 1e-4

SHARED_PRESET: flags.Preset = {
    "optimiser": "adam",
    "clip": "none",
    "num_envs": 8,
    "rollout_length": 4,
    "batch_size": 64,
    "evaluate_steps": 100_000,
}
VECTOR_PRESET: flags.Preset = {
    "widths": (128,),
    "actor_width": 128,
    "critic_width": 128,
    "rollout_length": 8,
    "buffer_size": 30_000,
    "learning_starts": 2_000,
    "steps_per_update": 16.0,
    "batch_size": 128,
    "n_steps": 8,
    "learning_rate": 2e-3,
    "target_period": 500,
    "entropy_share": 0.6,
}
IMAGE_PRESET: flags.Preset = {
    "arch": "nature",
    "initialiser": "he_normal",
    "episodic_life": True,
    "num_envs": 16,
    "rollout_length": 8,
    "learning_rate": 3e-4,
    "adam_eps": 1e-4,
}
QUICK_PRESET: flags.Preset = {
    "steps": 800_000,
    "frame_size": 52,
    "subtract_background": True,
    "episodic_life": True,
    "actor_width": 256,
    "critic_width": 256,
    "num_envs": 16,
    "buffer_size": 800_000,  # All steps: a converged policy visits too few states to refill it.
    "learning_starts": 10_000,
    "steps_per_update": 16.0,
    "n_steps": 6,
    "gamma": 0.98,
    "learning_rate": 7e-4,
    "target_period": 1_000,
    "temperature": 0.015,
}
ORIGINAL_PRESET: flags.Preset = {
    "arch": "nature",
    "initialiser": "fan_in_uniform",
    "frame_size": 120,
    "frame_skip": 8,
    "stack": 1,
    "clip_rewards": False,
    "num_envs": 1,
    "buffer_size": 300_000,
    "batch_size": 128,
    "learning_rate": 1e-5,
    "adam_eps": 1e-8,
    "tau": 1e-5,
    "entropy_share": 0.1,
    "reg_weight": 1.0,
}


@dataclass(frozen=True)
class Config(flags.SoftFlags, flags.RegulariserFlags, flags.OptimiserFlags, flags.RewardFlags):
    """Train SAC. Some defaults depend on --env and --preset: add those to --help to see them."""

    preset: Literal["default", "quick", "original"] = "default"
    """The Atari hyperparameters: the usual ones, those for a short CPU run, or the original's."""
    gamma: flags.Fraction = 0.99
    """The discount factor."""
    learning_starts: flags.Natural = 20_000
    """Warm-up steps before the first update."""
    steps_per_update: flags.Positive = 4.0
    """The update period in steps, summed over environments. It may be fractional."""
    batch_size: flags.Count = 64
    """Transitions sampled for each update."""
    temperature: flags.Positive | None = None
    """A fixed weight for the entropy. By default it is learned, between 1e-4 and 1."""
    forward_kl_weight: flags.NonNegative = 0.0
    """The weight of a non-saturating actor loss: 1 with --temperature, except in `original`."""
    entropy_share: flags.Fraction = 0.89
    """The target entropy of a learned temperature, as a fraction of the uniform policy's."""
    target_period: flags.Count = 8_000
    """Steps, summed over environments, between copies to the target critics."""
    tau: flags.Fraction | None = None
    """Update the target critics by Polyak averaging with this coefficient, instead of copying."""

    def defaults(self) -> dict[str, Any]:
        """A preset overrides the defaults above, and the command line overrides both."""
        defaults = super().defaults() | SHARED_PRESET
        if self.preset == "original":
            return defaults | ORIGINAL_PRESET
        if self.temperature is not None:  # Without an entropy target, the actor can saturate.
            defaults["forward_kl_weight"] = 1.0
        if self.preset == "quick":
            return defaults | QUICK_PRESET | {"anneal_steps": self.steps}
        if self.protocol.atari:
            return defaults | IMAGE_PRESET | {"fire_after_life_loss": True}
        if self.sees_large_images:
            return defaults | IMAGE_PRESET
        return defaults | VECTOR_PRESET | {"anneal_steps": self.steps}


class Params(NamedTuple):
    actor: PyTree
    critic: PyTree
    log_temperature: PyTree


class State(NamedTuple):
    """The learner's state, which is checkpointed."""

    params: Params
    target: targets.Target
    optimiser: optax.OptState
    reward_statistics: normalisation.RewardStatistics | None = None


def make_optimiser(config: Config) -> optax.GradientTransformationExtraArgs:
    """Combine separate optimisers for the actor, the critics and the temperature."""
    labels = Params(actor=0, critic=1, log_temperature=2)
    optimisers = {
        labels.actor: config.make_optimiser(config.actor_learning_rate),
        labels.critic: config.make_optimiser(config.learning_rate),
        labels.log_temperature: config.make_optimiser(config.temperature_learning_rate),
    }
    return optax.partition(optimisers, labels)


def make_update(
    config: Config,
    actor: networks.Actor,
    critic: networks.TwinCritic,
    optimiser: optax.GradientTransformationExtraArgs,
) -> Callable[..., PyTree]:
    """Build one gradient step. It returns the new state, the metrics and each sample's TD error."""
    envs = config.environments
    target_entropy = losses.target_entropy(envs.num_actions, share=config.entropy_share)
    reg_epsilon_schedule, reg_beta_schedule = config.reg_schedules()

    def compute_regulariser_loss(apply: Any, params: PyTree, obs: PyTree, step: Array) -> Array:
        if config.reg_start is None:
            return jnp.zeros(spaces.get_batch_size(obs))
        # With a Python zero for beta, CROWN-IBP is not compiled.
        beta = config.reg_beta * reg_beta_schedule(step) if config.reg_beta else 0.0
        return config.reg_weight * robust.state_adversarial_loss(
            apply, params, obs, reg_epsilon_schedule(step), beta=beta, limits=envs.obs_limits
        )

    def update(state: State, batch: replay.Batch, key: Array, step: Array) -> PyTree:
        apply_actor: Any = functools.partial(actor.apply, rngs={"dropout": key})
        apply_critic: Any = functools.partial(critic.apply, rngs={"dropout": key})
        temperature = config.temperature or jnp.exp(state.params.log_temperature)
        reward = normalisation.scale_rewards(state.reward_statistics, batch.reward)
        next_q = apply_critic(state.target.params, batch.next_obs)
        next_logits = apply_actor(state.params.actor, batch.next_obs)

        def compute_loss(params: Params) -> PyTree:
            logits = apply_actor(params.actor, batch.obs)
            q = apply_critic(params.critic, batch.obs)  # A pair of [batch_size, num_actions].
            critic_loss = losses.soft_critic_loss(
                q,
                batch.action,
                reward,
                batch.discount,
                next_q,
                next_logits,
                temperature=temperature,
            )
            actor_loss = losses.soft_actor_loss(logits, q, temperature=temperature)
            if config.forward_kl_weight:
                forward_kl = losses.soft_forward_kl_loss(logits, q, temperature=temperature)
                actor_loss += config.forward_kl_weight * forward_kl
            sample_losses = {
                "critic_loss": critic_loss,
                "actor_loss": actor_loss,
                "temperature_loss": losses.temperature_loss(
                    params.log_temperature, logits, target=target_entropy
                ),
                "regulariser_loss": compute_regulariser_loss(
                    apply_actor, params.actor, batch.obs, step
                ),
            }
            metrics = {name: (batch.weight * loss).mean() for name, loss in sample_losses.items()}
            total_loss = sum(metrics.values())
            metrics["entropy"] = losses.entropy(logits).mean()
            td_error = jnp.sqrt(critic_loss / 2)  # The root mean square over the two critics.
            return total_loss, (metrics, td_error)

        # Each loss stops gradients into the others' parameters, so one backward pass suffices.
        grads, (metrics, td_error) = jax.grad(compute_loss, has_aux=True)(state.params)
        updates, opt_state = optimiser.update(grads, state.optimiser, state.params, step=step)
        params = optax.apply_updates(state.params, updates)
        log_temperature = params.log_temperature.clip(jnp.log(MIN_TEMPERATURE), 0)
        params = params._replace(log_temperature=log_temperature)
        if config.tau is None:
            target = targets.hard_update(
                state.target, params.critic, step, period_steps=config.target_period
            )
        else:
            target = targets.polyak_update(state.target, params.critic, tau=config.tau)
        metrics["temperature"] = temperature
        metrics["reg_epsilon"] = reg_epsilon_schedule(step)
        return State(params, target, opt_state, state.reward_statistics), metrics, td_error

    return update


def update_statistics(
    config: Config,
    actor: networks.Actor,
    critic: networks.TwinCritic,
    state: State,
    rollout: rlkit.Rollout,
) -> State:
    """Add a rollout to the running statistics, if the networks or the rewards have any."""
    params = state.params._replace(
        actor=networks.update_statistics(actor, state.params.actor, rollout.obs, rollout.valid),
        critic=networks.update_statistics(critic, state.params.critic, rollout.obs, rollout.valid),
    )
    reward_statistics = normalisation.update_reward_statistics(
        state.reward_statistics, rollout, config.gamma
    )
    return state._replace(params=params, reward_statistics=reward_statistics)


def sample_actions(policy: rlkit.Policy, key: Array, obs: PyTree) -> tuple[Array, None]:
    """Act by sampling from the actor's softmax, which is a `rlkit.Policy`'s default."""
    return policy(key, obs), None


def train(config: Config, run: rlkit.Run) -> None:
    """Alternate between collecting a rollout and learning from the buffer."""
    num_actions = config.environments.num_actions
    buffer = config.make_buffer()
    trunk = config.make_trunk()
    actor = networks.Actor(trunk, num_actions, config.initialiser, (config.actor_width,))
    critic = networks.TwinCritic(
        trunk, num_actions, config.initialiser, (config.critic_width,), config.shared_trunk
    )
    optimiser = make_optimiser(config)

    # One compiled call adds a rollout to the buffer, then loops: it samples a batch, calls
    # `update`, and sets the batch's priorities to `|td_error| ** alpha`.
    store_and_learn = replay.make_updates(
        make_update(config, actor, critic, optimiser),
        batch_size=config.batch_size,
        n_steps=config.n_steps,
        alpha=config.priority_alpha,
        beta_schedule=schedules.linear(config.priority_beta, 1, config.priority_anneal_steps),
    )

    seed_key = jax.random.key(config.seed)
    actor_key, critic_key, acting_key = jax.random.split(seed_key, 3)
    actor_params = config.initial_params(actor, actor_key, run)
    critic_params, log_temperature = config.make_initial_critic(critic, critic_key, run)
    params = Params(actor_params, critic_params, log_temperature)
    reward_statistics = config.init_reward_statistics()
    state = State(params, targets.init(params.critic), optimiser.init(params), reward_statistics)
    config.check_regulariser_support(actor, actor_params)
    # An Atari game may wait for FIRE after a lost life, which a greedy policy may never select.
    atari_exploration = exploration.EpsilonGreedy(config.get_evaluation_epsilon(0.01))
    final_exploration = atari_exploration if config.protocol.atari else exploration.Greedy()

    with run, config.make_collector(sample_actions) as collect:
        state = run.restore(state)
        buffer = run.restore(buffer, "replay")
        acting_key = jax.random.fold_in(acting_key, run.step % 2**32)  # A resume gets new keys.
        while not run.done:
            rollout, tally = collect(rlkit.Policy(actor, state.params.actor), acting_key)
            state = update_statistics(config, actor, critic, state, rollout)
            end_step = run.step + tally.steps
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
            saved_policy = rlkit.Policy(actor, state.params.actor, final_exploration)
            run.record(tally, metrics, policy=saved_policy, state=state, replay=buffer)


if __name__ == "__main__":
    rlkit.experiment.launch(train, Config)
