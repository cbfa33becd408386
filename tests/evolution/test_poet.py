import jax.numpy as jnp
import numpy as np
import pytest
from fake_domain import FakeDomain, make_root

from rlkit.errors import ConfigError, DivergedError
from rlkit.evolution import Es, Niche, Poet, Transfer, Trials

# Steps do not change an agent's parameters, so proposals tie with their sources.
FROZEN_ES = Es(learning_rate=1e-12)


class RecordingDomain(FakeDomain):
    """Records each `evaluate` call's x, members, seeds and returns."""

    def evaluate(self, config, members, seeds):
        returns, lengths = super().evaluate(config, members, seeds)
        calls = vars(self).setdefault("calls", [])
        calls.append((config["x"], np.array(members["w"], float), seeds, returns))
        return returns, lengths


def init_poet(niches, children=(), es=FROZEN_ES, **kwargs):
    """Return a `Poet` and its state after one iteration, with one niche per (x, w)."""
    trials = Trials(RecordingDomain([*children]), pairs=4, episodes=1, pairs_per_task=4)
    criterion = {"repro_threshold": 95, "mc_lower": 40, "mc_upper": 90}
    poet = Poet(trials, es, children=len(children), **criterion | kwargs)
    return poet, poet.optimise(poet.init(0, [make_root(x, w) for x, w in niches]))


def get_agent_weights(state):
    return {index: float(agent.params["w"]) for index, agent in state.agents.items()}


def test_reproduce_admits_only_most_novel_viable_child():
    # From the parent at 1, these score 95 (too easy), 70, 50, 20 (too hard) and 80.
    poet, state = init_poet([(1, 1)], children=[1.5, 4, -4, 9, 3])
    next_state = poet.reproduce(state)
    child = next_state.niches[1]
    assert child == Niche({"x": -4}, child.seed, parent=0, donor=0, born=1, score=50, best_score=50)
    assert get_agent_weights(next_state) == {0: 1, 1: 1}
    assert [int(agent.updates) for agent in next_state.agents.values()] == [1, 0]
    assert len(state.niches) == len(state.agents) == 1


@pytest.mark.parametrize(("x", "admitted"), [(2, True), (7, True), (1.9, False), (7.1, False)])
def test_minimal_criterion_bounds_are_inclusive(x, admitted):
    poet, state = init_poet([(1, 1)], children=[x])
    assert len(poet.reproduce(state).niches) == 1 + admitted


@pytest.mark.parametrize(("threshold", "admitted"), [(90, True), (90.1, False)])
def test_parent_must_reach_repro_threshold(threshold, admitted):
    poet, state = init_poet([(2, 1)], children=[4], repro_threshold=threshold)
    assert len(poet.reproduce(state).niches) == 1 + admitted


def test_parents_are_sampled_from_all_eligible_niches():
    poet, state = init_poet([(1, 1), (9, 1), (2, 2)], children=[5])
    poet.trials.domain.child_positions = [5] * 12
    parents = {poet.reproduce(state._replace(seed=seed)).niches[3].parent for seed in range(12)}
    assert parents == {0, 2}


def test_child_too_easy_for_another_agent_is_skipped():
    # Only niche 0 is a parent. -5 is the more novel, but the agent at -5 scores 100 there.
    poet, state = init_poet([(1, 1), (3, -5), (2, 3)], children=[5, -5])
    next_state = poet.reproduce(state)
    child = next_state.niches[3]
    assert (child.config, child.parent, child.donor, child.score) == ({"x": 5}, 0, 2, 80)
    assert get_agent_weights(next_state)[3] == 3


def test_retired_niches_stay_in_archive_and_can_be_readmitted():
    poet, state = init_poet([(5, 9), (1, 1)], children=[5, 5], max_niches=2)
    assert poet.reproduce(state).niches == state.niches
    state = state.without_oldest()
    # 6 is further than -2 from the active niche.
    poet.trials.domain.child_positions = [6, -2, 5, 5]
    assert poet.reproduce(state).niches[2].config == {"x": -2}
    assert poet.reproduce(state).niches[2].config == {"x": 5}


def test_oldest_niche_retires_and_keeps_champion():
    poet, state = init_poet([(1, 1), (20, 30)], children=[4], max_niches=2)
    next_state = poet.reproduce(state)
    assert [*next_state.agents] == [1, 2]
    assert [niche.retired for niche in next_state.niches] == [1, None, None]
    assert [float(params["w"]) for params in next_state.champions] == [1, 30, 1]


def test_transfer_uses_original_agents_and_requires_higher_score():
    # The first two swap. The third is equidistant from its agent and the one at 9.
    poet, state = init_poet([(1, 9), (8, 2), (10, 11)])
    next_state = poet.transfer(state)
    assert next_state.transfers == (
        Transfer(1, 1, 0, "direct", 90, 20),
        Transfer(1, 0, 1, "direct", 90, 40),
    )
    assert get_agent_weights(next_state) == {0: 2, 1: 9, 2: 11}
    assert [int(agent.updates) for agent in next_state.agents.values()] == [0, 0, 1]
    assert [float(agent.optimiser[0].nu["w"]) > 0 for agent in next_state.agents.values()] == [
        0,
        0,
        1,
    ]


@pytest.mark.parametrize(
    ("veto", "held", "vetoed"), [(True, 91, True), (True, 90, False), (False, 91, False)]
)
def test_veto_compares_with_previous_round_without_rollback(veto, held, vetoed):
    poet, state = init_poet([(1, 9), (2, 2)], veto=veto)
    assert state.niches[0].held == 20
    next_state = poet.transfer(poet.optimise(state.amended(0, held=held)))
    assert [transfer.vetoed for transfer in next_state.transfers] == [vetoed]
    assert (get_agent_weights(next_state)[0], next_state.niches[0].held) == (
        (9, 20) if vetoed else (2, 90)
    )


@pytest.mark.parametrize("with_adam", [False, True])
def test_proposal_matches_numpy_reference(with_adam):
    es = Es(
        learning_rate=0.2,
        lr_decay=0.5,
        lr_limit=0,
        noise_std=0.4,
        noise_decay=0.5,
        noise_limit=0,
        l2_coeff=0.1,
    )
    poet, state = init_poet([(10, -20), (5, 5)], es=es, propose_with_adam=with_adam)
    target = state.agents[0]
    theta = get_agent_weights(state)[1]
    source = state.agents[1]._replace(updates=jnp.int32(5))  # The source's decay is ignored.
    poet.trials.domain.calls.clear()
    next_state = poet.transfer(state._replace(agents={0: target, 1: source}))

    x, members, _, returns = poet.trials.domain.calls[0]
    assert (x, members.mean()) == (10, pytest.approx(theta))
    noise = (members[::2] - members[1::2]) / (2 * 0.2)  # The target's std after one step.
    shaped = (returns - returns.mean()) / (returns.std() + 1e-5)
    loss_gradient = 0.1 * theta - np.mean((shaped[::2] - shaped[1::2]) * noise)
    if with_adam:  # The target's second step, at its current step size.
        m = 0.9 * target.optimiser[0].mu["w"] + 0.1 * loss_gradient
        v = 0.999 * target.optimiser[0].nu["w"] + 0.001 * loss_gradient**2
        expected = theta - 0.1 * m / (1 - 0.9**2) / np.sqrt(v / (1 - 0.999**2))
    else:
        expected = theta - 0.2 * loss_gradient
    assert next_state.transfers[0][1:4] == (1, 0, "proposal")
    assert get_agent_weights(next_state) == pytest.approx({0: float(expected), 1: theta}, abs=1e-4)
    assert next_state.agents[1] is source


def test_optimise_improves_each_niche_and_tracks_champion():
    poet, state = init_poet([(2, 0), (-1, 0)], es=Es(learning_rate=0.3))
    history = [state]
    for _ in range(9):
        state = poet.optimise(state)
        history.append(state)
    assert (state.iteration, [niche.score > 90 for niche in state.niches]) == (10, [True, True])
    best = max(history, key=lambda s: s.niches[1].score)
    assert best is not state
    assert state.niches[1].best_score == best.niches[1].score
    assert state.champions[1]["w"] == get_agent_weights(best)[1]


@pytest.mark.parametrize("stochastic", [False, True])
def test_episode_seeds(stochastic):
    domain = RecordingDomain()
    trials = Trials(
        domain, pairs=4, episodes=3, pairs_per_task=4, episodes_per_task=3, stochastic=stochastic
    )
    poet = Poet(trials, FROZEN_ES)
    poet.optimise(poet.optimise(poet.init(0, [make_root(0, 0, seed=42)])))
    step, score, next_step, next_score = seeds = [call[2] for call in domain.calls]
    assert (score.update, step.update == next_step.update) == (None, False)
    worlds, chances = ({x for s in seeds for x in s[field]} for field in (0, 1))
    if stochastic:
        assert len(worlds) == len(chances) == 22
    else:
        assert (worlds, len(chances)) == ({42}, 5)
        assert len({*score.chance}) == 3
        assert [*score.chance] == [*next_score.chance]


def test_all_episodes_are_recorded_and_task_size_has_no_effect():
    results = []
    for size in (1, 3, 9):
        domain = RecordingDomain(noise_scale=1)
        trials = Trials(
            domain,
            pairs=4,
            episodes=5,
            pairs_per_task=size,
            episodes_per_task=size,
            stochastic=True,
        )
        poet = Poet(trials)
        state = poet.optimise(poet.init(0, [make_root(1, 0), make_root(-3, 0)]))
        assert max(len(call[1]) for call in domain.calls) == min(2 * size, 8)
        returns, lengths = trials.take_episodes()
        assert (lengths, trials.take_episodes()) == ([3] * 26, ([], []))
        assert [n.score for n in state.niches] == [np.mean(returns[16:21]), np.mean(returns[21:])]
        results.append([*returns, *get_agent_weights(state).values()])
    np.testing.assert_allclose(results[:2], results[1:], rtol=1e-6)


def test_invalid_input_raises():
    domain = FakeDomain()
    poet = Poet(Trials(domain, pairs=4), FROZEN_ES, max_niches=1)
    with pytest.raises(ConfigError, match=r"mc_lower \(400\) must not exceed"):
        Poet(poet.trials, mc_lower=400)
    with pytest.raises(ConfigError, match=r"max_niches \(1\), got 2"):
        poet.init(0, [make_root(0, 0)] * 2)
    with pytest.raises(ConfigError, match="dict of numbers"):
        poet.init(0, [make_root([1, 2], 0)])
    with pytest.raises(ConfigError, match="optimised before a transfer"):
        poet.transfer(poet.init(0, [make_root(0, 0)]))
    with pytest.raises(DivergedError, match=r"not finite in the niche \{'x': 3.0\}"):
        poet.optimise(poet.init(0, [make_root(3, np.nan)]))
    domain.evaluate = lambda *_: (0.0, 1)
    with pytest.raises(ConfigError, match="must return 8 returns and lengths"):
        poet.optimise(poet.init(0, [make_root(0, 0)]))
