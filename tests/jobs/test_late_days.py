"""Days that are run long after their time, beside newer ones."""

from datetime import UTC, datetime, timedelta

from freshrank.deadlines import Deadline
from freshrank.retention import tidy
from freshrank.runs import Outcome, Run
from freshrank_jobs.release.overrides import roll_back
from freshrank_jobs.stages.runner import run_stage


def test_a_backfill_gives_way_to_a_newer_scheduled_run_and_retention_breaks_no_rerun(pipeline):
    now, workspace = datetime.now(UTC), pipeline.workspace
    first, backfill, scheduled = pipeline.run(0), pipeline.prepare(1), pipeline.prepare(3, stages=["check", "plan"])
    Deadline(day=scheduled.day, scheduled=now, due=now + timedelta(hours=1), airflow_run="r").record(workspace)
    run_stage("deploy", backfill)
    assert (pipeline.outcomes(), pipeline.live()) == (["promoted", "archived"], 1)
    assert pipeline.run(3).outcome == "promoted"

    tidy(workspace, timedelta(days=1), timedelta(hours=1), now + timedelta(days=2))
    assert not Run(workspace, backfill.source).checkpoint.exists()
    assert pipeline.run(1).version == 2
    assert not Run(workspace, backfill.source).checkpoint.exists()

    # As if it had been live long ago, and were no fallback.
    Run(workspace, first.run).checkpoint.rename(workspace.root / "gone")
    Run(workspace, first.run).retirement_file.write_text("")
    late = pipeline.run(2)
    assert (late.outcome, late.rival_auc, pipeline.live()) == ("archived", None, 3)
    assert late.start == "Started cold: the checkpoint of version 1 is past its retention."

    roll_back(pipeline.settings, pipeline.spec, 1, "ann", "why not")
    assert "Version 1 is past its retention, so the two could not be compared" in pipeline.run(4).reason
    assert pipeline.live() == 1


def test_a_shortened_run_that_is_refused_can_be_run_whole(pipeline):
    context = pipeline.prepare(0, stages=["check", "plan"])
    run = context.run()
    run.plan.shortened(1000).write(run.shortened_plan_file)
    assert pipeline.prepare(0, stages=["check", "plan"]).source == run.name
    Outcome(outcome="refused", reason="Too weak.").write(run.outcome_file)
    assert pipeline.prepare(0, stages=["check", "plan"]).run().plan.train_rows == 3000
