"""POET's state: all niches so far, their agents, and the transfers between them."""

from typing import Literal, NamedTuple, Self

from jaxtyping import PyTree

from rlkit.evolution.domain import NicheConfig
from rlkit.evolution.es import EsState

TransferKind = Literal["direct", "proposal"]


class Niche(NamedTuple):
    """One environment and its history. Niches are identified by index in `PoetState.niches`.

    Attributes:
        config: The environment's parameters.
        seed: The seed of its terrain or map.
        parent: The niche that was mutated to produce it. None for a root.
        donor: The niche from which its initial agent came. None for a root.
        born: The number of completed iterations when it was admitted.
        retired: The number of completed iterations when it was retired. None while active.
        score: The latest score of its agent.
        best_score: The highest score so far, which is that of its entry in `PoetState.champions`.
        held: The baseline for `Poet.veto`: its score after the latest round of transfers or,
            before any, after its first ES step.
    """

    config: NicheConfig
    seed: int
    parent: int | None = None
    donor: int | None = None
    born: int = 0
    retired: int | None = None
    score: float | None = None
    best_score: float | None = None
    held: float | None = None


class Transfer(NamedTuple):
    """A record of an agent that outscored another niche's agent in that niche.

    Attributes:
        iteration: The number of completed iterations.
        source: The index of the niche that the agent came from.
        target: The index of the niche in which it was evaluated.
        kind: ``direct`` for the unchanged agent, or ``proposal`` after one ES step in `target`.
        score: Its score in `target`.
        incumbent_score: The score of the agent that `target` had.
        vetoed: True if `Poet.veto` rejected the transfer.
    """

    iteration: int
    source: int
    target: int
    kind: TransferKind
    score: float
    incumbent_score: float
    vetoed: bool = False


class PoetState(NamedTuple):
    """The immutable state of a POET run. Its methods return modified copies.

    Attributes:
        seed: Together with `iteration`, it determines all future random numbers.
        iteration: The number of completed `Poet.optimise` calls.
        niches: All niches, active or retired, in order of admission. This is the novelty archive.
        agents: The ES state of each active niche, by niche index, oldest first.
        champions: The best-scoring parameters so far in each of `niches`.
        transfers: All transfers so far, including vetoed ones.

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit.evolution import Es, Niche, PoetState
        >>> agent = Es().init(jnp.zeros(2))
        >>> state = PoetState(seed=0).with_niche(Niche({"slope": 0.0}, seed=1), agent)
        >>> state = state.with_agent(0, agent, score=5.0).with_agent(0, agent, score=3.0)
        >>> state.niches[0].score, state.niches[0].best_score
        (3.0, 5.0)
    """

    seed: int
    iteration: int = 0
    niches: tuple[Niche, ...] = ()
    agents: dict[int, EsState] = {}  # noqa: RUF012 (It is never mutated.)
    champions: tuple[PyTree, ...] = ()
    transfers: tuple[Transfer, ...] = ()

    def with_niche(self, niche: Niche, agent: EsState) -> Self:
        """Return the state with `niche` appended as an active niche whose agent is `agent`."""
        return self._replace(
            niches=(*self.niches, niche),
            agents=self.agents | {len(self.niches): agent},
            champions=(*self.champions, agent.params),
        )

    def with_agent(self, index: int, agent: EsState, score: float) -> Self:
        """Return the state with `agent` in niche `index`, as champion too if `score` is best."""
        state = self._replace(agents=self.agents | {index: agent}).amended(index, score=score)
        best_score = self.niches[index].best_score
        if best_score is not None and score <= best_score:
            return state
        champions = _replace_item(self.champions, index, agent.params)
        return state._replace(champions=champions).amended(index, best_score=score)

    def without_oldest(self) -> Self:
        """Return the state with its oldest active niche retired. That niche keeps its champion."""
        oldest_index, *remaining_indices = self.agents
        state = self._replace(agents={index: self.agents[index] for index in remaining_indices})
        return state.amended(oldest_index, retired=self.iteration)

    def amended(self, index: int, **changes: float | None) -> Self:
        """Return the state with the `Niche` fields in `changes` replaced in niche `index`."""
        niche = self.niches[index]._replace(**changes)  # type: ignore[arg-type]
        return self._replace(niches=_replace_item(self.niches, index, niche))


def _replace_item[T](items: tuple[T, ...], index: int, item: T) -> tuple[T, ...]:
    return (*items[:index], item, *items[index + 1 :])
