"""Days that are run long after their time, beside newer ones."""

from datetime import UTC, datetime, timedelta

import pytest

from freshrank.operations.retention import apply_retention
from freshrank.state.runs import Outcome, Retirement, Run
from freshrank.state.schedule import Deadline
from freshrank_jobs.release.overrides import roll_back
from freshrank_jobs.stages.runner import run_stage


@pytest.mark.faults
def test_a_backfill_gives_way_to_a_newer_scheduled_run_and_retention_breaks_no_rerun(pipeline):
    now, workspace = datetime.now(UTC), pipeline.workspace
    first, backfill, scheduled = pipeline.run(0), pipeline.prepare(1), pipeline.prepare(3, stages=["check", "plan"])
    Deadline(day=scheduled.day, scheduled=now, due=now + timedelta(hours=1), airflow_run="r").record(workspace)
    run_stage("deploy", backfill)
    assert (pipeline.outcomes(), pipeline.live()) == (["promoted", "archived"], 1)
    assert pipeline.run(3).outcome == "promoted"

    apply_retention(pipeline.settings, pipeline.spec, now + timedelta(days=8))
    assert not Run(workspace, backfill.source).checkpoint.exists()
    assert pipeline.run(1).version == 2
    assert not Run(workspace, backfill.source).checkpoint.exists()

    # As if it had been live long ago, and were no fallback.
    Run(workspace, first.run).checkpoint.discard()
    Run(workspace, first.run).export.discard()
    Run(workspace, first.run).put(Retirement(at=now))
    late = pipeline.run(2)
    assert (late.outcome, pipeline.live()) == ("archived", 3)
    assert late.start == "Started cold: the checkpoint of version 1 is past its retention."

    # MLflow's copy is enough to serve that version, and to compare the next with it.
    roll_back(pipeline.settings, pipeline.spec, 1, "ann", "why not")
    following = pipeline.run(4)
    assert following.baseline_auc > 0.7
    assert (following.outcome, pipeline.live()) == ("promoted", following.version)


def test_a_shortened_run_that_is_refused_can_be_run_whole(pipeline):
    context = pipeline.prepare(0, stages=["check", "plan"])
    run = context.run()
    run.set_shortened_plan(run.plan.shortened(1000))
    assert pipeline.prepare(0, stages=["check", "plan"]).source == run.name
    run.put(Outcome(outcome="refused", reason="Too weak."))
    assert pipeline.prepare(0, stages=["check", "plan"]).run().plan.train_rows == 3000
