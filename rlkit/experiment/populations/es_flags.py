"""The flags of evolution strategies."""

import functools
from dataclasses import dataclass

import jax
from jax.sharding import Mesh

from rlkit import envs, parallel
from rlkit.errors import ConfigError
from rlkit.evolution import Es, Normalisation
from rlkit.experiment.flags import (
    Count,
    DeviceFlags,
    Fraction,
    NetworkFlags,
    NonNegative,
    Positive,
    RunFlags,
)
from rlkit.experiment.populations.memory_estimates import estimate_es_memory
from rlkit.runs.memory_limits import Allocation


@dataclass(frozen=True)
class EsFlags(RunFlags):
    """The population size, and the hyperparameters of `rlkit.evolution.Es`."""

    pairs: Count = 256
    """Mirrored pairs of episodes per ES step."""
    learning_rate: Positive = Es.learning_rate
    """Adam's initial step size."""
    lr_decay: Fraction = Es.lr_decay
    """The factor by which each ES step multiplies the step size."""
    lr_limit: NonNegative = Es.lr_limit
    """The step size at which that decay stops."""
    noise_std: Positive = Es.noise_std
    """The initial standard deviation of the parameter noise."""
    noise_decay: Fraction = Es.noise_decay
    """The factor by which each ES step multiplies the noise's standard deviation."""
    noise_limit: NonNegative = Es.noise_limit
    """The standard deviation at which that decay stops."""
    l2_coeff: NonNegative = Es.l2_coeff
    """The coefficient of the L2 penalty on the parameters."""
    normalisation: Normalisation = Es.normalisation
    """Fitness shaping: standardise a population's returns, or replace them with their ranks."""
    divide_by_noise_std: bool = Es.divide_by_noise_std
    """Divide the gradient estimate by the noise's standard deviation."""

    def make_es(self) -> Es:
        """Build an `rlkit.evolution.Es` with Adam, from the flags of the same names."""
        return Es(
            learning_rate=self.learning_rate,
            lr_decay=self.lr_decay,
            lr_limit=self.lr_limit,
            noise_std=self.noise_std,
            noise_decay=self.noise_decay,
            noise_limit=self.noise_limit,
            l2_coeff=self.l2_coeff,
            normalisation=self.normalisation,
            divide_by_noise_std=self.divide_by_noise_std,
        )


@dataclass(frozen=True)
class GameEsFlags(EsFlags, DeviceFlags, NetworkFlags):
    """The flags for training a policy network by ES, with one environment per member."""

    num_envs: Count = 32
    """Members evaluated at once, which bounds memory. It must be even and divide twice --pairs."""
    max_episode_steps: Count | None = None
    """Truncate episodes here. By default 100,000, unless the environment has a time limit."""

    def estimate_memory(self) -> list[Allocation]:
        """Return the inherited allocations, and those of the members and their returns."""
        return [*super().estimate_memory(), *estimate_es_memory(self)]

    def make_es(self) -> Es:
        """Check that the other flags are valid for ES, and build an `rlkit.evolution.Es`."""
        population_size = 2 * self.pairs
        if self.num_envs % 2 or population_size % self.num_envs:
            raise ConfigError(
                f"--num-envs must be even and divide twice --pairs ({population_size}), "
                f"got {self.num_envs}"
            )
        if self.mesh and self.num_envs % (2 * jax.device_count()):
            raise ConfigError(
                f"--num-envs must be a multiple of {2 * jax.device_count()} (one pair per device), "
                f"got {self.num_envs}"
            )
        for name in ("episodic_life", "groups", "subtract_background"):
            self.check_needs(name, "a learner other than ES", False)
        return super().make_es()

    @functools.cached_property
    def mesh(self) -> Mesh | None:
        """This host's devices. Hosts exchange only returns, and each computes the same update."""
        if super().mesh is None:
            return None
        return parallel.make_mesh(jax.local_devices())

    @functools.cached_property
    def environments(self) -> envs.Envs:
        """This host's subset of the `num_envs` environments, created with ``pausable=True``."""
        all_envs = self._make_environments(pausable=True)
        return all_envs.split(jax.process_count())[jax.process_index()]
