import os
import tempfile
from dataclasses import replace

import numpy as np
import pytest

from freshrank.errors import FreshrankError
from freshrank.lineage import Lineage
from freshrank.planner import make_plan
from freshrank.runs import Run, Training
from freshrank.scratch import PREFIX, scratch
from freshrank.settings import Settings
from freshrank.window import Window
from freshrank_jobs.stages.context import Context
from freshrank_jobs.stages.train import resumption
from freshrank_jobs.stages.train.learning import learn_plan
from freshrank_models.trainer import Trainer
from tests.builders import DAY, make_spec, publish_day, shop_rows


def planned(home):
    """Three passes, of one slice each."""
    context = Context(Settings(home=home, cache_size=1, checkpoint_seconds=0), make_spec(), DAY)
    workspace = context.workspace
    window = Window.read(workspace.window(publish_day(workspace, context.spec, DAY, shop_rows(4000))))
    plan = make_plan(context.spec, window.manifests(workspace), Lineage())
    plan.write(Run(workspace, plan.run_name).plan_file)
    return replace(context, source=plan.run_name).run(), context.settings


def test_a_retry_repeats_only_the_unfinished_pass_and_ends_with_the_same_model(tmp_path, monkeypatch):
    learn_plan(*(undisturbed := planned(tmp_path / "a")))
    (run, settings), begun, learn = planned(tmp_path / "b"), [], Trainer.learn

    def failing_once(trainer, batches, steps, before, report):
        begun.append(before.passes)
        done = learn(trainer, batches, steps, before, report)
        if len(begun) == 3:
            raise FreshrankError("Lost.")
        return done

    monkeypatch.setattr(Trainer, "learn", failing_once)
    with pytest.raises(FreshrankError, match="Lost"):
        learn_plan(run, settings)
    assert len(resumption.kept(run)) == 1
    learn_plan(run, settings)
    assert (begun, Training.read(run.training_file).rows) == ([0, 1, 2, 2], 3000)
    ours, theirs = (each.checkpoint for each in (run, undisturbed[0]))
    np.testing.assert_array_equal(np.load(ours / "table.npy"), np.load(theirs / "table.npy"))
    np.testing.assert_equal(dict(np.load(ours / "dense.npz")), dict(np.load(theirs / "dense.npz")))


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
    (run.progress / "000000001").mkdir(parents=True)
    with pytest.raises(FreshrankError, match="A retry trains from the start") as raised:
        learn_plan(run, settings)
    assert (raised.value.retryable, resumption.kept(run)) == (True, [])
