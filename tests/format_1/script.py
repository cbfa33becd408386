"""A user's own script for rlkit 0.1.0, with its own flags, network and optimiser.

It wrote `script/`, and must keep resuming it.
"""

import dataclasses

import flax.linen as nn
import jax
import optax

import rlkit
from rlkit import exploration, losses, returns
from rlkit.experiment import flags


class Network(nn.Module):
    action_count: int

    @nn.compact
    def __call__(self, obs):
        hidden = nn.tanh(nn.Dense(4)(obs))
        return nn.Dense(self.action_count)(hidden), nn.Dense(1)(hidden)[..., 0]


@dataclasses.dataclass(frozen=True)
class Config(flags.RolloutFlags):
    value_weight: flags.Positive = 0.25
    """The weight of the value loss."""


def train(config, run):
    envs = config.environments
    network = Network(envs.num_actions)
    optimiser = optax.sgd(1e-2, momentum=0.9)

    def policy(params, key, obs):
        logits, value = network.apply(params, obs)
        return exploration.sample_softmax(key, logits), value

    def compute_loss(params, rollout):
        logits, value = network.apply(params, rollout.obs)
        next_value = returns.successors(rollout.extras, rollout.next_extras)
        discount = rollout.discount(config.gamma)
        target = returns.n_step_returns(
            rollout.reward, discount, next_value, rollout.truncated, rollout.valid
        )
        policy_loss = losses.policy_gradient_loss(logits, rollout.action, target - value)
        value_loss = config.value_weight * losses.value_loss(value, target)
        return losses.masked_mean(policy_loss + value_loss, rollout.valid)

    @jax.jit
    def update(params, opt_state, rollout):
        loss, grads = jax.value_and_grad(compute_loss)(params, rollout)
        updates, opt_state = optimiser.update(grads, opt_state)
        return (optax.apply_updates(params, updates), opt_state), loss

    params = network.init(jax.random.key(config.seed), envs.blank_obs)
    with run, config.make_collector(policy) as collect:
        state = run.restore((params, optimiser.init(params)))
        while not run.done:
            rollout, tally = collect(state[0], jax.random.key(run.step))
            state, loss = update(*state, rollout)
            run.record(tally, {"loss": loss}, policy=rlkit.Policy(network, state[0]), state=state)


if __name__ == "__main__":
    rlkit.experiment.launch(train, Config)
