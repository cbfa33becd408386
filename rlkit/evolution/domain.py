"""The interface between POET and a parameterised family of environments."""

from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import PyTree, UInt32
from numpy.typing import ArrayLike

NicheConfig = dict[str, float]
"""The parameters of one environment, by name."""


class Seeds(NamedTuple):
    """The seeds that determine all randomness in a batch of B episodes.

    Attributes:
        world: Each episode's seed for generating the terrain or map, of shape [B].
        chance: Each episode's seed for the dynamics and for sampling actions, of shape [B].
        update: A seed shared by all episodes of one ES step, or None when scoring.
    """

    world: UInt32[np.ndarray, " B"]
    chance: UInt32[np.ndarray, " B"]
    update: int | None = None


class Domain(Protocol):
    """A family of environments that POET can mutate, compare and evaluate agents in.

    Results must depend only on the arguments. Worker processes require a picklable domain. See
    `Poet` for an example.
    """

    def mutate(self, config: NicheConfig, rng: np.random.Generator) -> NicheConfig:
        """Return a random mutation of `config`, sampled with `rng`."""

    def describe(self, config: NicheConfig) -> ArrayLike:
        """Return the feature vector of `config`, of shape [D], on which novelty is measured."""

    def evaluate(
        self, config: NicheConfig, members: PyTree, seeds: Seeds
    ) -> tuple[ArrayLike, ArrayLike]:
        """Run one episode per member.

        Args:
            config: The environment.
            members: Agent parameters with a leading axis of size B.
            seeds: The seeds of the B episodes.

        Returns:
            The episode returns and the episode lengths, each of shape [B].
        """
