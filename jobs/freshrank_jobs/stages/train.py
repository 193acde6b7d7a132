"""Learns the plan's slices, then exports the model."""

from datetime import UTC, datetime

from freshrank.lifecycle.plan import Plan
from freshrank.operations.forecast import RuntimeEstimator, Size
from freshrank.records.shards import read_sample
from freshrank.settings import Settings
from freshrank.state.runs import Retirement, Run
from freshrank.state.snapshots import bundle_of
from freshrank_jobs.context import Context
from freshrank_jobs.training.launcher import lead


def train(context: Context) -> str:
    run = context.run()
    # Two attempts with different time left would disagree on the plan.
    with run.workspace.lease(f"train/{run.name}") as token:
        if run.export.exists() or run.has(Retirement):
            return run.name
        if not run.checkpoint.exists():
            if not run.partial_checkpoints():
                run.set_shortened_plan(_fitted_to_window(run, context.due))
            run = context.run()
            _learn(run, context.settings, token)
        for blob in run.partial_checkpoints():
            blob.discard()
        if not context.is_backtest:
            _export(run)
    return run.name


def _fitted_to_window(run: Run, due: datetime | None) -> Plan | None:
    """Shorten the plan if time is short. This is not done in `plan`, because the wait for a GPU comes after that."""
    if not (due and (estimator := RuntimeEstimator.recent(run.workspace))):
        return None
    whole = run.require(Plan)
    return whole.shortened(estimator.rows_within((due - datetime.now(UTC)).total_seconds(), Size.of(whole)))


def _learn(run: Run, settings: Settings, lease_token: str) -> None:
    if settings.train_slots > 1:
        lead("train", run, settings, lease_token, run.checkpoint.exists)
    else:
        from freshrank_jobs.training.learning import learn_plan

        learn_plan(run, settings)


def _export(run: Run) -> None:
    from freshrank_jobs.training.loading import as_served
    from freshrank_models.export.saved_model import export

    with run.export.staged() as attempt:
        export(
            as_served(run),
            read_sample(run.workspace.records, run.plan.holdout[-1]),
            attempt,
            bundle_of(run.workspace, run.plan),
        )
