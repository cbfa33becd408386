import json

import fake_domain
from helpers import read_metrics

import rlkit
from rlkit.evolution import Niche, PoetState, Transfer
from rlkit.experiment.populations import Journal, draw_tree


def test_resume_is_exact_and_files_match_state(tmp_path):
    for iterations in (6, 12):
        poet = fake_domain.make_poet()
        with rlkit.Run(tmp_path, {}, steps=10**9) as run:
            journal = Journal(run, poet)
            state = journal.restore(poet.init(7, [fake_domain.make_root(0, 1)]))
            assert state.iteration == iterations - 6
            while state.iteration < iterations:
                state = fake_domain.run_iteration(poet, state)
                journal.record(state)
                if state.iteration in (7, 12):
                    journal.publish(state)
        assert state.transfers
        assert state.niches[0].retired
    uninterrupted = fake_domain.make_poet()
    fake_domain.assert_states_equal(state, fake_domain.run_poet(uninterrupted, 12))

    last_metrics = read_metrics(tmp_path)[-1]
    newest = list(state.agents)[-1]
    assert last_metrics["step"] == sum(uninterrupted.trials.take_episodes()[1])
    assert "niche_0/score" not in last_metrics
    assert last_metrics[f"niche_{newest}/score"] > 50

    def read_json(name):
        return json.loads((tmp_path / name).read_bytes())

    assert [*map(int, read_json("niches.json")["niches"])] == [*state.agents]
    assert read_json("lineage.json")["transfers"][-1]["source"] == state.transfers[-1].source
    for i, niche in enumerate(state.niches):
        assert read_json(f"niches/{i}.env.json") == {"config": niche.config, "seed": niche.seed}
        assert read_json(f"niches/{i}.best.json") == [
            {"w": state.champions[i]["w"]},
            niche.best_score,
        ]
    assert (tmp_path / "tree.png").read_bytes().startswith(b"\x89PNG")


def test_tree_plots_active_periods_parents_and_transfers():
    niches = (
        Niche({"x": 0}, 0, retired=7),
        Niche({"x": 1.5}, 0, parent=0, born=2, best_score=12.34),
        Niche({"x": 2}, 0, parent=0, born=4),
        Niche({"x": 3}, 0, parent=1, born=7),
    )
    transfers = Transfer(5, 1, 2, "proposal", 2, 1), Transfer(6, 0, 1, "direct", 2, 1, vetoed=True)
    axes = draw_tree(PoetState(0, 9, niches, transfers=transfers)).axes[0]
    assert [label.get_text()[-1] for label in axes.get_yticklabels()] == [*"0213"]
    lines = {tuple(line.get_xydata().ravel()) for line in axes.lines}
    active_periods = {(0, 0, 7, 0), (4, 1, 9, 1), (2, 2, 9, 2), (7, 3, 9, 3)}
    assert lines == active_periods | {(2, 0, 2, 2), (4, 0, 4, 1), (7, 2, 7, 3), (7, 0)}
    assert [(arrow.xyann, arrow.xy) for arrow in axes.texts] == [((5, 2), (5, 1))]
    assert axes.child_axes[0].get_yticklabels()[2].get_text() == "best 12.3   x=1.5"
