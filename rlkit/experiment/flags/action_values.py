"""The flags of a Q-network with epsilon-greedy exploration."""

from dataclasses import dataclass
from typing import Any

from rlkit import networks, schedules
from rlkit.experiment.flags.network import NetworkFlags
from rlkit.experiment.flags.numbers import Count, Fraction
from rlkit.experiment.flags.run import inherited, may_rise


@dataclass(frozen=True)
class QFlags(NetworkFlags):
    """The Q-network and its epsilon-greedy exploration."""

    dueling: bool = inherited(False)
    """Use a dueling head: Q is a state value plus zero-mean advantages."""
    initial_epsilon: Fraction = 1.0
    """The probability of a random action at step 0."""
    final_epsilon: Fraction = 0.01
    """The probability of a random action after annealing, and in the saved policy."""
    epsilon_anneal_steps: Count = may_rise(1_000_000)
    """The step at which epsilon reaches --final-epsilon. Default: warm-up plus 10% of --steps."""

    def defaults(self) -> dict[str, Any]:
        """Anneal epsilon until a tenth of `steps` after `learning_starts`, if that flag exists."""
        learning_starts = getattr(self, "learning_starts", 0)
        tenth_of_steps = -(-self.steps // 10)  # Rounded up.
        return super().defaults() | {"epsilon_anneal_steps": learning_starts + tenth_of_steps}

    def make_q_network(self) -> networks.QNetwork:
        """Build a Q-network on the torso from `make_torso`.

        Returns:
            A flax module. For a feedforward torso, ``network.apply(params, obs)`` maps observations
            ``[N, *obs_shape]`` to action values ``[N, num_actions]``. With ``--arch bayesian``,
            also pass ``rngs={"dropout": key}``. `initial_params` returns its `params`.
        """
        num_actions = self.environments.num_actions
        return networks.QNetwork(self.make_torso(), num_actions, self.initialiser, self.dueling)

    def epsilon_schedule(self) -> schedules.Schedule:
        """Build the linear schedule from `initial_epsilon` to `final_epsilon`.

        Returns:
            A function from the environment step count to the probability of a random action.

        Examples:
            >>> from rlkit.experiment import flags
            >>> config = flags.QFlags(env="CartPole-v1", final_epsilon=0.5, steps=1_000)
            >>> [float(config.epsilon_schedule()(step)) for step in (0, 50, 100)]
            [1.0, 0.75, 0.5]
        """
        return schedules.linear(self.initial_epsilon, self.final_epsilon, self.epsilon_anneal_steps)
