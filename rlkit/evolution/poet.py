"""The three stages of POET (Wang et al. 2019), as host-side functions from state to state."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import PyTree

from rlkit._checks import check_positive
from rlkit.errors import ConfigError
from rlkit.evolution.domain import NicheConfig
from rlkit.evolution.es import Es, EsState
from rlkit.evolution.evaluator import Trials
from rlkit.evolution.novelty import novelty
from rlkit.evolution.poet_state import Niche, PoetState, Transfer, TransferKind

# Each stage of an iteration has an independent random stream.
_REPRODUCE_STREAM = 0
_OPTIMISE_STREAM = 1
_TRANSFER_STREAM = 2

_jitted_tell = jax.jit(Es.tell, static_argnums=0)


class _Candidate(NamedTuple):
    """An agent from niche `source`, and its score in another niche."""

    source: int
    kind: TransferKind
    params: PyTree
    score: float


@dataclasses.dataclass(frozen=True)
class Poet:
    """POET (Wang et al. 2019), which evolves environments together with their agents.

    The caller's loop schedules the three stages: `reproduce`, `optimise` and `transfer`. A
    *proposal* is another niche's agent after one ES step in the target niche.

    Attributes:
        trials: Runs the domain's episodes.
        es: The optimiser of each niche's agent.
        repro_threshold: The minimum score of a parent niche.
        mc_lower, mc_upper: The minimal criterion: the inclusive range of scores for which a child
            is neither too hard nor too easy.
        children: The number of mutations sampled per `reproduce` call.
        max_niches: The maximum number of active niches. Beyond it, the oldest is retired.
        propose_with_adam: In transfers, compute proposals with the target's optimiser state and
            step size, instead of with SGD at the initial step size.
        veto: Reject a transfer that scores below the target's `Niche.held`.

    Examples:
        >>> import numpy as np
        >>> from rlkit.evolution import Poet, Trials
        >>> class Archery:
        ...     def mutate(self, config, rng):
        ...         return {"distance": config["distance"] + rng.uniform(0.5, 1)}
        ...     def describe(self, config):
        ...         return [config["distance"]]
        ...     def evaluate(self, config, members, seeds):
        ...         returns = 100 - 50 * abs(members["aim"] - config["distance"])
        ...         return returns, np.ones(len(returns))
        >>> poet = Poet(Trials(Archery(), pairs=2, episodes=1), repro_threshold=90, mc_upper=90)
        >>> state = poet.init(seed=0, roots=[({"distance": 0}, 0, {"aim": np.float32(0)})])
        >>> state = poet.reproduce(poet.transfer(poet.optimise(state)))
        >>> [niche.parent for niche in state.niches]
        [None, 0]
    """

    trials: Trials
    es: Es = dataclasses.field(default_factory=Es)
    repro_threshold: float = 100.0
    mc_lower: float = 25.0
    mc_upper: float = 340.0
    children: int = 8
    max_niches: int = 100
    propose_with_adam: bool = False
    veto: bool = False

    def __post_init__(self) -> None:
        check_positive(max_niches=self.max_niches)
        check_positive(or_zero=True, children=self.children)
        if not self.mc_lower <= self.mc_upper:
            raise ConfigError(
                f"mc_lower ({self.mc_lower}) must not exceed mc_upper ({self.mc_upper})"
            )

    def init(self, seed: int, roots: Iterable[tuple[NicheConfig, int, PyTree]]) -> PoetState:
        """Create the initial state.

        Args:
            seed: The seed of all noise and mutations.
            roots: The config, seed and initial agent parameters of each initial niche.

        Returns:
            A state at iteration 0, with all the roots active.

        Raises:
            ConfigError: If the number of roots is not from 1 to `max_niches`, or a config is not a
                dict of numbers.
        """
        state = PoetState(seed)
        for config, niche_seed, params in roots:
            niche = Niche(_normalise_config(config), int(niche_seed))
            state = state.with_niche(niche, self.es.init(params))
        if not 1 <= len(state.niches) <= self.max_niches:
            raise ConfigError(
                f"the number of initial niches must be from 1 to max_niches ({self.max_niches}), "
                f"got {len(state.niches)}"
            )
        return state

    def reproduce(self, state: PoetState) -> PoetState:
        """Mutate eligible niches, and admit at most one child.

        The admitted child is the most novel one in which both its parent's agent, and the best of
        all active agents and their proposals, meet the minimal criterion. It starts from that best
        agent.

        Args:
            state: The current state.

        Returns:
            The next state. If it would exceed `max_niches`, the oldest niche is retired.
        """
        rng = _make_rng(state, _REPRODUCE_STREAM)
        children = self._sample_viable_children(state, rng)
        for child in self._sort_by_novelty(children, state):
            best = self._find_best_candidate(child, None, state.agents, rng)
            if self._meets_minimal_criterion(best.score):
                child = child._replace(donor=best.source, score=best.score, best_score=best.score)
                state = state.with_niche(child, self.es.init(best.params))
                return state.without_oldest() if len(state.agents) > self.max_niches else state
        return state

    def optimise(self, state: PoetState) -> PoetState:
        """Take one ES step in every active niche, and score the updated agents.

        Args:
            state: The current state.

        Returns:
            The next state, with `iteration` incremented. No other stage increments it.
        """
        rng = _make_rng(state, _OPTIMISE_STREAM)
        niches = [state.niches[index] for index in state.agents]
        agents = self._run_es_steps(self.es, niches, list(state.agents.values()), rng)
        entries = [(niche, agent.params) for niche, agent in zip(niches, agents, strict=True)]
        scores = self.trials.scores(entries, rng)
        for index, agent, score in zip(state.agents, agents, scores, strict=True):
            state = state.with_agent(index, agent, score)
            if state.niches[index].held is None:
                state = state.amended(index, held=score)
        return state._replace(iteration=state.iteration + 1)

    def transfer(self, state: PoetState) -> PoetState:
        """Replace each niche's agent with the best other agent or proposal, if that scores higher.

        All candidates come from the agents as they were before this call. A transferred agent
        starts with a new ES state.

        Args:
            state: A state in which every active niche has been optimised at least once.

        Returns:
            The next state, with the new records appended to `transfers`.

        Raises:
            ConfigError: If an active niche has never been optimised.
        """
        rng = _make_rng(state, _TRANSFER_STREAM)
        original_agents = state.agents
        for target, incumbent in original_agents.items():
            niche = state.niches[target]
            if niche.score is None or niche.held is None:
                raise ConfigError(
                    f"niche {target} must be optimised before a transfer; call optimise first"
                )
            sources = {index: agent for index, agent in original_agents.items() if index != target}
            best = self._find_best_candidate(niche, incumbent, sources, rng) if sources else None
            if best is not None and best.score > niche.score:
                transfer = Transfer(
                    iteration=state.iteration,
                    source=best.source,
                    target=target,
                    kind=best.kind,
                    score=best.score,
                    incumbent_score=niche.score,
                    vetoed=self.veto and best.score < niche.held,
                )
                state = state._replace(transfers=(*state.transfers, transfer))
                if not transfer.vetoed:
                    state = state.with_agent(target, self.es.init(best.params), best.score)
            state = state.amended(target, held=state.niches[target].score)
        return state

    def _sample_viable_children(self, state: PoetState, rng: np.random.Generator) -> list[Niche]:
        """Sample mutations. Keep the inactive ones in which the parent meets the criterion."""
        active_niches = {index: state.niches[index] for index in state.agents}
        parents = [
            index
            for index, niche in active_niches.items()
            if niche.score is not None and niche.score >= self.repro_threshold
        ]
        entries = []
        for _ in range(self.children if parents else 0):
            parent = parents[rng.integers(len(parents))]
            mutated_config = self.trials.domain.mutate(dict(active_niches[parent].config), rng)
            config = _normalise_config(mutated_config)
            child = Niche(config, int(rng.integers(2**32)), parent, born=state.iteration)
            if all(config != niche.config for niche in active_niches.values()):
                entries.append((child, state.agents[parent].params))
        scores = self.trials.scores(entries, rng)
        return [
            child
            for (child, _), score in zip(entries, scores, strict=True)
            if self._meets_minimal_criterion(score)
        ]

    def _sort_by_novelty(self, children: list[Niche], state: PoetState) -> list[Niche]:
        """Sort by decreasing novelty. Ties keep their order."""
        if len(children) < 2:
            return children
        describe = self.trials.domain.describe
        # A config that was readmitted after retirement counts once.
        archive = {frozenset(niche.config.items()): niche.config for niche in state.niches}
        novelties = novelty(
            np.array([describe(child.config) for child in children]),
            np.array([describe(config) for config in archive.values()]),
        )
        return [children[index] for index in np.argsort(-np.asarray(novelties), kind="stable")]

    def _find_best_candidate(
        self,
        niche: Niche,
        incumbent: EsState | None,
        sources: dict[int, EsState],
        rng: np.random.Generator,
    ) -> _Candidate:
        """Score `sources` and then their proposals in `niche`, and return the first best."""
        direct_params = [agent.params for agent in sources.values()]
        proposal_params = self._compute_proposals(niche, incumbent, direct_params, rng)
        all_params = direct_params + proposal_params
        scores = self.trials.scores([(niche, params) for params in all_params], rng)
        best_index = int(np.argmax(scores))
        return _Candidate(
            source=list(sources)[best_index % len(sources)],
            kind="direct" if best_index < len(sources) else "proposal",
            params=all_params[best_index],
            score=scores[best_index],
        )

    def _compute_proposals(
        self,
        niche: Niche,
        incumbent: EsState | None,
        source_params: list[PyTree],
        rng: np.random.Generator,
    ) -> list[PyTree]:
        """Return each of `source_params` after one ES step in `niche`."""
        if incumbent is not None and self.propose_with_adam:
            es = self.es
            agents = [incumbent._replace(params=params) for params in source_params]
        else:
            es = self._sgd_es
            agents = [es.init(params) for params in source_params]
            if incumbent is not None:
                # The update count selects the incumbent's noise scale.
                agents = [agent._replace(updates=incumbent.updates) for agent in agents]
        updated_agents = self._run_es_steps(es, [niche] * len(agents), agents, rng)
        return [agent.params for agent in updated_agents]

    def _run_es_steps(
        self, es: Es, niches: Sequence[Niche], agents: Sequence[EsState], rng: np.random.Generator
    ) -> list[EsState]:
        entries = [
            (niche, agent.params, float(es.std(agent)))
            for niche, agent in zip(niches, agents, strict=True)
        ]
        populations = self.trials.populations(entries, rng)
        return [
            _jitted_tell(es, agent, keys, returns)
            for agent, (keys, returns) in zip(agents, populations, strict=True)
        ]

    def _meets_minimal_criterion(self, score: float) -> bool:
        return self.mc_lower <= score <= self.mc_upper

    @functools.cached_property
    def _sgd_es(self) -> Es:
        """`es` with SGD at its initial step size."""
        return dataclasses.replace(self.es, optimiser=optax.sgd(1.0), lr_decay=1.0)


def _make_rng(state: PoetState, stream: int) -> np.random.Generator:
    seed_sequence = np.random.SeedSequence(state.seed, spawn_key=(state.iteration, stream))
    return np.random.default_rng(seed_sequence)


def _normalise_config(config: NicheConfig) -> NicheConfig:
    """Convert the values to Python floats, which round-trip through a checkpoint exactly."""
    try:
        return {str(name): float(value) for name, value in config.items()}
    except (AttributeError, TypeError, ValueError):
        raise ConfigError(f"a niche config must be a dict of numbers, got {config!r}") from None
