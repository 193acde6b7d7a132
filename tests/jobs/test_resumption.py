import os
import tempfile
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from freshrank.errors import FreshrankError
from freshrank.lifecycle.versions import Lineage
from freshrank.settings import Settings
from freshrank.state.runs import Run, Training
from freshrank.storage.files import PREFIX, scratch
from freshrank_jobs.context import Context
from freshrank_jobs.training.learner import learn_plan
from freshrank_jobs.training.served_model import as_served
from freshrank_models.scorer import score
from freshrank_models.training.trainer import Trainer
from tests.builders import DAY, make_spec, manifests_of, plan_for, publish_day, shop_rows
from tests.threaded_workers import together
from tests.waiting import until


def planned(home):
    """Three passes, of one slice each."""
    context = Context(Settings(home=home, cache_size=1, checkpoint_seconds=0), make_spec(), DAY)
    workspace = context.workspace
    plan = plan_for(
        context.spec, manifests_of(workspace, publish_day(workspace, context.spec, DAY, shop_rows(4000))), Lineage()
    )
    Run(workspace, plan.run_name).put(plan)
    return replace(context, source=plan.run_name).run(), context.settings


def test_a_retry_repeats_only_the_unfinished_pass_and_ends_with_the_same_model(tmp_path, monkeypatch):
    learn_plan(*(undisturbed := planned(tmp_path / "a")))
    (run, settings), begun, learn = planned(tmp_path / "b"), [], Trainer.learn

    def failing_once(trainer, batches, schedule, before, *others):
        begun.append(before.passes)
        done = learn(trainer, batches, schedule, before, *others)
        if len(begun) == 3:
            raise FreshrankError("Lost.")
        return done

    monkeypatch.setattr(Trainer, "learn", failing_once)
    with pytest.raises(FreshrankError, match="Lost"):
        learn_plan(run, settings)
    assert len(run.partial_checkpoints()) == 1
    learn_plan(run, settings)
    assert (begun, run.require(Training).rows) == ([0, 1, 2, 2], 3000)
    ours, theirs = (each.checkpoint.folder for each in (run, undisturbed[0]))
    np.testing.assert_array_equal(np.load(ours / "table.npy"), np.load(theirs / "table.npy"))
    np.testing.assert_equal(dict(np.load(ours / "dense.npz")), dict(np.load(theirs / "dense.npz")))


def test_three_workers_go_on_from_the_checkpoint_of_two_and_learn_each_row_once(tmp_path, monkeypatch):
    (run, settings), learn = planned(tmp_path), Trainer.learn

    def failing_late(trainer, batches, schedule, before, *others):
        if trainer.workers.size == 2 and before.passes:
            until(run.partial_checkpoints, pause=0.1)
            raise FreshrankError("Lost.")
        return learn(trainer, batches, schedule, before, *others)

    monkeypatch.setattr(Trainer, "learn", failing_late)
    with pytest.raises(FreshrankError, match="Lost"):
        together(2, lambda workers: learn_plan(run, settings, workers))
    together(3, lambda workers: learn_plan(run, settings, workers))
    training = run.require(Training)
    assert (training.rows, training.passes, training.workers) == (3000, 2, 3)
    labels, scores, *_ = score(as_served(run), run.workspace.records, run.plan.holdout)
    assert roc_auc_score(labels, scores) > 0.72


def test_scratch_that_a_killed_process_left_is_cleared_and_that_in_use_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (left := tmp_path / f"{PREFIX}dead").mkdir()
    with scratch() as in_use:
        for folder in (left, in_use.parent):
            os.utime(folder, (0, 0))
        with scratch():
            assert (left.exists(), in_use.exists()) == (False, True)
    assert not list(tmp_path.iterdir())


def test_a_damaged_checkpoint_costs_a_retry_and_not_the_run(tmp_path):
    run, settings = planned(tmp_path)
    run.partial_checkpoint(1).folder.mkdir(parents=True)
    with pytest.raises(FreshrankError, match="A retry trains from the start") as raised:
        learn_plan(run, settings)
    assert (raised.value.retryable, run.partial_checkpoints()) == (True, [])
