"""Flags for the optimiser, gradient clipping and the learning rate schedule."""

from dataclasses import dataclass
from typing import Any, Literal

import optax

from rlkit import optim, schedules
from rlkit.errors import ConfigError
from rlkit.experiment.flags.numbers import Count, Decay, Positive
from rlkit.experiment.flags.run import RunFlags, may_rise


@dataclass(frozen=True)
class OptimiserFlags(RunFlags):
    """Adds the optimiser, gradient clipping and learning rate flags.

    `make_optimiser` builds the optax transformation, and `learning_rate_schedule` its schedule.

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit.experiment import flags
        >>> config = flags.OptimiserFlags(
        ...     optimiser="sgd", clip="none", learning_rate=0.5, steps=100, anneal_steps=100
        ... )
        >>> optimiser = config.make_optimiser()
        >>> params = jnp.zeros(2)
        >>> updates, _ = optimiser.update(jnp.ones(2), optimiser.init(params), params, step=50)
        >>> updates.tolist()
        [-0.25, -0.25]
    """

    optimiser: Literal["rmsprop", "adam", "radam", "sgd"] = "rmsprop"
    """Gradient descent algorithm."""
    learning_rate: Positive = 7e-4
    """Initial learning rate."""
    anneal_steps: Count | None = may_rise(None)
    """Step at which the learning rate reaches zero, linearly. None keeps it constant."""
    rmsprop: optim.Semantics = optim.RMSPROP_SEMANTICS
    """RMSProp variant. torch: epsilon outside the root, accumulator from 0. tf1: inside, from 1."""
    rmsprop_decay: Decay = optim.RMSPROP_DECAY
    """RMSProp's decay rate for the mean squared gradient."""
    rmsprop_eps: Positive = optim.RMSPROP_EPS[optim.RMSPROP_SEMANTICS]
    """RMSProp's epsilon. Its scale and its default depend on --rmsprop."""
    adam_eps: Positive = 1e-5
    """Epsilon of Adam and RAdam."""
    clip: optim.ClipMode = "global"
    """Gradient clipping: by the global norm, by each tensor's norm (local), or none."""
    clip_norm: Positive = 0.5
    """Maximum gradient norm."""

    def defaults(self) -> dict[str, Any]:
        """Select `rmsprop_eps` for the RMSProp variant."""
        return super().defaults() | {"rmsprop_eps": optim.RMSPROP_EPS[self.rmsprop]}

    def learning_rate_schedule(self, rate: float | None = None) -> schedules.Schedule:
        """Build the schedule that maps the step count to the learning rate.

        Args:
            rate: The initial learning rate. Defaults to `learning_rate`.

        Returns:
            A linear decay to zero at `anneal_steps`, or a constant if that is None.

        Raises:
            ConfigError: `anneal_steps` is less than `steps`.
        """
        rate = rate or self.learning_rate
        if self.anneal_steps is None:
            return schedules.constant(rate)
        if self.steps > self.anneal_steps:
            raise ConfigError(
                f"the learning rate is zero from step {self.anneal_steps:,}, before training ends "
                f"at step {self.steps:,}; increase --anneal-steps or decrease --steps"
            )
        return schedules.linear(rate, 0, self.anneal_steps)

    def make_optimiser(self, rate: float | None = None) -> optax.GradientTransformationExtraArgs:
        """Build the chain of gradient clipping, the optimiser and the learning rate schedule.

        Args:
            rate: The initial learning rate. Defaults to `learning_rate`.

        Returns:
            An optax transformation whose `update` takes the step count as ``step=``.

        Raises:
            ConfigError: A flag is set that the selected optimiser or clipping does not use.
        """
        self._check_optimiser_flags()
        chain = optax.chain(
            optim.clip(self.clip, self.clip_norm),
            self._make_unscaled_optimiser(),
            optim.anneal(self.learning_rate_schedule(rate)),
        )
        return optim.freeze_batch_stats(chain)

    def _make_unscaled_optimiser(self) -> optax.GradientTransformation:
        """Build the optimiser with a learning rate of 1, which `optim.anneal` then scales."""
        match self.optimiser:
            case "rmsprop":
                return optim.rmsprop(
                    1, decay=self.rmsprop_decay, eps=self.rmsprop_eps, semantics=self.rmsprop
                )
            case "adam":
                return optax.adam(1, eps=self.adam_eps)
            case "radam":
                return optax.radam(1, eps=self.adam_eps)
            case "sgd":
                return optax.sgd(1)
        raise ConfigError(
            f"--optimiser must be rmsprop, adam, radam or sgd, got {self.optimiser!r}"
        )

    def _check_optimiser_flags(self) -> None:
        for name in ("rmsprop", "rmsprop_decay", "rmsprop_eps"):
            self.check_needs(name, "--optimiser rmsprop", self.optimiser == "rmsprop")
        self.check_needs("adam_eps", "--optimiser adam", self.optimiser in ("adam", "radam"))
        self.check_needs("clip_norm", "--clip global or local", self.clip != "none")
