"""Learns the plan's slices, then exports the model.

The loss is in `include/freshrank/labels/kinds.py`: each label has its own, and `row_losses` adds them. On the way,
`learn_plan` runs the passes, a `Step` differentiates `Model.loss`, and that calls `row_losses`.
"""

import math
from datetime import UTC, datetime

from freshrank.lifecycle.plan import Plan
from freshrank.operations.schedule import RuntimeEstimator, Size
from freshrank.records.interface import Canary
from freshrank.records.shards import read_sample
from freshrank.state.bundles import bundle_of
from freshrank.state.runs import Epochs, Retirement, Run
from freshrank_jobs.context import Context
from freshrank_jobs.training.hosts import run_on_workers

# The time to spare that the epoch search, and then the most epochs, are sure to fit in.
SECONDS_FOR_EPOCHS = 30 * 60


def train(context: Context) -> str:
    run = context.run()
    # Two attempts with different time left would disagree on the plan.
    with run.workspace.lease(f"train/{run.name}") as token:
        if run.export.exists() or run.has(Retirement):
            return run.name
        if not run.checkpoint.exists():
            if not run.partial_checkpoints():
                _fit_to_window(run, context.due)
            run = context.run()
            _learn(context, run, token)
        for blob in run.partial_checkpoints():
            blob.discard()
        if not context.is_backtest:
            _export(run)
    return run.name


def _fit_to_window(run: Run, due: datetime | None) -> None:
    """Do less if time is short. This is not decided in `plan`, because the wait for a GPU comes after that."""
    whole, estimator = run.require(Plan), RuntimeEstimator.recent(run.workspace) if due else None
    left, size = (due - datetime.now(UTC)).total_seconds() if due else math.inf, Size.of(whole)
    run.set_shortened_plan(whole.shortened(estimator.rows_within(left, size)) if estimator else None)
    spare = left - (estimator.seconds_from("train", size) if estimator else 0)
    if spare < SECONDS_FOR_EPOCHS and whole.spec.train.epochs == "auto":
        run.put(Epochs(count=1))


def _learn(context: Context, run: Run, lease_token: str) -> None:
    if context.settings.train_slots > 1:
        run_on_workers("train", context, run, lease_token)
    else:
        from freshrank_jobs.training.learner import learn_plan

        learn_plan(run, context.settings)


def _export(run: Run) -> None:
    from freshrank_jobs.training.served_model import as_served
    from freshrank_models.export import export

    with run.export.staged() as attempt:
        export(
            as_served(run),
            read_sample(run.workspace.records, run.plan.holdout[-1]),
            attempt,
            bundle_of(run.workspace, run.plan),
            Canary.of(run.plan.spec),
        )
