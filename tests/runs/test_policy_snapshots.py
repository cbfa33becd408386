import shutil

import numpy as np
import pytest
from helpers import Scripted

from rlkit import Policy, Run, load_policy
from rlkit.errors import RunFolderError
from rlkit.experiment import load_policies, saved_steps
from rlkit.exploration import Greedy
from rlkit.runs.checkpoints import Checkpoints


class ActionRewardEnv(Scripted):
    def __init__(self):
        super().__init__([0, (0, 0, "terminated")])

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(action), *rest


def apply_constant(params, obs):
    return params + 0 * obs


def record_policies(run_directory, params_by_update, **options):
    with Run(run_directory, {}, keep_checkpoints=1, **options) as run:
        run.load("policy")
        for params in params_by_update:
            run.record(1, policy=Policy(apply_constant, np.asarray(params), Greedy()))


def test_best_policy_is_kept_after_lower_scores_and_a_resume(tmp_path):
    evaluation = {"env": ActionRewardEnv, "games": 1}
    options = {"steps": 1000, "evaluate_steps": 1, "evaluate_options": evaluation}
    for scores in ([1, 2, 0], [1, 0]):
        record_policies(tmp_path, np.eye(3)[scores, None], **options)
    [(step, best)] = load_policies(tmp_path, step="best", apply=apply_constant).items()
    assert (step, best.params.argmax()) == (2, 2)
    assert load_policy(tmp_path, apply=apply_constant).params.argmax() == 0

    shutil.rmtree(tmp_path / "checkpoints/5")
    with pytest.raises(RunFolderError, match="would replace its saved policies"):
        Run(tmp_path, {}, steps=10)
    assert load_policy(tmp_path, step="best", apply=apply_constant).params.argmax() == 2


def test_run_without_evaluations_has_no_best_policy(tmp_path):
    record_policies(tmp_path, [0], steps=1)
    with pytest.raises(RunFolderError, match="--evaluate-steps"):
        load_policy(tmp_path, step="best")


def test_snapshots_span_a_run_evenly_as_it_is_extended(tmp_path):
    for first_step, last_step in [(1, 20), (21, 200)]:
        record_policies(tmp_path, range(first_step, last_step + 1), steps=last_step)
        policies = load_policies(tmp_path, apply=apply_constant)
        steps = saved_steps(tmp_path)
        assert [policy.params for policy in policies.values()] == list(policies) == steps
        assert (steps[0], steps[-1]) == (1, last_step)
        assert 8 < len(steps) <= 18
        assert np.diff(steps).max() <= last_step / 8


def test_snapshots_after_the_last_checkpoint_are_replaced(tmp_path):
    record_policies(tmp_path, [1], steps=10)
    with pytest.raises(TypeError):
        record_policies(tmp_path, map(abs, [-9, -9, -9, None]), steps=10)
    assert saved_steps(tmp_path) == [1]
    record_policies(tmp_path, [2, 3, 4, 5], steps=10)
    policies = load_policies(tmp_path, apply=apply_constant)
    assert [policy.params for policy in policies.values()] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("step", "expected"), [(None, [3]), ("all", [1, 3])])
def test_loading_continues_if_training_prunes_a_checkpoint(tmp_path, monkeypatch, step, expected):
    open_checkpoint = Checkpoints.open

    def train_then_open(checkpoints, checkpoint_step):
        if run.step == 2:
            record_and_save(3)
        return open_checkpoint(checkpoints, checkpoint_step)

    def record_and_save(value):
        run.record(1, policy=Policy(apply_constant, np.asarray(value), Greedy()))
        run.save()

    with Run(tmp_path, {}, steps=1000, keep_checkpoints=1) as run:
        record_and_save(1)
        record_and_save(2)
        monkeypatch.setattr(Checkpoints, "open", train_then_open)
        policies = load_policies(tmp_path, step=step, apply=apply_constant)
    assert [policy.params for policy in policies.values()] == list(policies) == expected
