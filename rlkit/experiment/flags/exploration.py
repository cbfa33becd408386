"""Flags for the exploration strategy, in training and in evaluation."""

from dataclasses import dataclass
from typing import Literal

from rlkit import schedules
from rlkit.errors import ConfigError
from rlkit.experiment.flags.numbers import Count, Fraction, Positive
from rlkit.experiment.flags.run import RunFlags, may_rise
from rlkit.exploration import EpsilonGreedy, Greedy, Rule, Softmax


@dataclass(frozen=True)
class ExplorationFlags(RunFlags):
    """Adds the exploration flags of a policy network. `rule` builds the strategy for a step.

    Examples:
        >>> from rlkit.experiment import flags
        >>> config = flags.ExplorationFlags(
        ...     exploration="egreedy", epsilon=0.5, epsilon_anneal_steps=100
        ... )
        >>> float(config.rule(step=50).epsilon)
        0.25
    """

    exploration: Literal["softmax", "egreedy"] = "softmax"
    """Exploration strategy: sample from the softmax of each head, or act epsilon-greedily."""
    temperature: Positive = 1.0
    """Softmax temperature. It divides the logits, both when sampling and in the loss."""
    epsilon: Fraction = 0.05
    """Initial probability of a random action, with --exploration egreedy."""
    epsilon_anneal_steps: Count | None = may_rise(None)
    """Step at which epsilon reaches zero, linearly. None keeps it constant."""

    def rule(self, step: int) -> Rule:
        """Build the exploration strategy for a step.

        Args:
            step: The run's step count. Nothing else is state, so a resume continues the schedule.

        Returns:
            A `Softmax` or an `EpsilonGreedy`.

        Raises:
            ConfigError: An epsilon flag is set, and `exploration` is "softmax".
        """
        if self.exploration == "softmax":
            if self.epsilon != ExplorationFlags.epsilon or self.epsilon_anneal_steps is not None:
                raise ConfigError("--epsilon and --epsilon-anneal-steps need --exploration egreedy")
            return Softmax(self.temperature)
        if self.epsilon_anneal_steps is None:
            return EpsilonGreedy(self.epsilon)
        epsilon_schedule = schedules.linear(self.epsilon, 0, self.epsilon_anneal_steps)
        return EpsilonGreedy(epsilon_schedule(step))


@dataclass(frozen=True)
class RuleFlags:
    """The flags of a script that loads a policy, to override its exploration strategy.

    `rule` builds the strategy. Unlike the other classes, this does not inherit from `RunFlags`.

    Examples:
        >>> from rlkit.experiment import flags
        >>> from rlkit.exploration import Softmax
        >>> flags.RuleFlags(greedy=True).rule(saved=Softmax())
        Greedy()
    """

    sample: bool = False
    """Sample actions from the softmax of the network's outputs."""
    temperature: Positive | None = None
    """Softmax temperature. Implies --sample."""
    greedy: bool = False
    """Always take the action with the highest output."""
    epsilon: Fraction | None = None
    """Act epsilon-greedily, with this probability of a random action."""

    def rule(self, saved: Rule) -> Rule:
        """Build the exploration strategy that the flags select.

        Args:
            saved: The saved policy's strategy, which is returned if no flag is set. It also
                provides the default temperature.

        Raises:
            ConfigError: The flags select more than one strategy.
        """
        selected: list[Rule] = []
        if self.greedy:
            selected.append(Greedy())
        if self.sample or self.temperature:
            saved_temperature = getattr(saved, "temperature", 1.0)
            selected.append(Softmax(self.temperature or saved_temperature))
        if self.epsilon is not None:
            selected.append(EpsilonGreedy(self.epsilon))
        if len(selected) > 1:
            raise ConfigError("choose one of --sample (or --temperature), --greedy and --epsilon")
        return selected[0] if selected else saved
