"""Learns the plan's slices, then exports the model."""

from datetime import UTC, datetime

from filelock import FileLock

from freshrank import bulk
from freshrank.forecast import Pace, Size
from freshrank.records.shards import read_sample
from freshrank.runs import Run
from freshrank.settings import Settings
from freshrank_jobs.stages.context import Context
from freshrank_jobs.stages.train import resumption
from freshrank_jobs.stages.train.launcher import lead


def train(context: Context) -> str:
    run = context.run()
    # Two attempts with different time left would disagree on the plan.
    with FileLock(run.folder / ".training"):
        if run.export.exists() or run.retirement_file.exists():
            return run.name
        if not run.checkpoint.exists():
            if not resumption.kept(run):
                _fit_to_window(run, context.due)
            run = context.run()
            _learn(run, context.settings)
        resumption.forget(run, resumption.kept(run))
        _export(run)
    return run.name


def _fit_to_window(run: Run, due: datetime | None) -> None:
    """Done here and not in `plan`, because the wait for a GPU lies between them."""
    run.shortened_plan_file.unlink(missing_ok=True)
    if due and (pace := Pace.recent(run.workspace)):
        rows = pace.rows_within((due - datetime.now(UTC)).total_seconds(), Size.of(run.plan))
        if shortened := run.plan.shortened(rows):
            shortened.write(run.shortened_plan_file)


def _learn(run: Run, settings: Settings) -> None:
    if settings.train_slots > 1:
        lead(run, settings)
    else:
        from freshrank_jobs.stages.train.learning import learn_plan

        learn_plan(run, settings)


def _export(run: Run) -> None:
    from freshrank_jobs.stages.evaluate import as_served
    from freshrank_models.export import export

    with bulk.staged(run.workspace, run.export) as attempt:
        export(as_served(run), read_sample(run.workspace.records, run.plan.holdout[-1]), attempt)
