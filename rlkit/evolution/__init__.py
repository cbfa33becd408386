"""Evolution strategies, and POET, which evolves environments along with their agents."""

from rlkit.evolution.domain import Domain, NicheConfig, Seeds
from rlkit.evolution.es import Es, EsState, perturb
from rlkit.evolution.evaluator import Trials
from rlkit.evolution.novelty import novelty
from rlkit.evolution.poet import Poet
from rlkit.evolution.poet_state import Niche, PoetState, Transfer
from rlkit.evolution.shaping import Normalisation, centred_ranks, standardise

__all__ = [
    "Domain",
    "Es",
    "EsState",
    "Niche",
    "NicheConfig",
    "Normalisation",
    "Poet",
    "PoetState",
    "Seeds",
    "Transfer",
    "Trials",
    "centred_ranks",
    "novelty",
    "perturb",
    "standardise",
]
