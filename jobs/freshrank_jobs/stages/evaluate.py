"""Scores the holdout with the candidate and its baselines, on the training workers if it is large."""

import psutil

from freshrank.evaluation.results import Evaluation
from freshrank.state.runs import Run, Training
from freshrank_jobs.context import Context
from freshrank_jobs.training.launcher import lead

# One process scores fewer rows in less time than the workers take to start.
ROWS_FOR_WORKERS = 2_000_000


def evaluate(context: Context) -> str:
    run, settings = context.run(), context.settings
    if run.has(Evaluation):
        return run.name
    if not settings.train_address:  # Engines start hosts for training only.
        settings = settings.model_copy(update={"train_hosts": 1})
    if settings.train_slots > 1 and run.plan.holdout_rows >= ROWS_FOR_WORKERS:
        settings = settings.model_copy(update={"train_workers": _fitting_in_memory(run, settings.train_workers)})
        with run.workspace.lease(f"evaluate/{run.name}") as token:
            lead("evaluate", run, settings, token)
    else:
        from freshrank_jobs.training.evaluating import evaluate_plan

        evaluate_plan(run, settings, for_release=not context.is_backtest)
    return run.name


def _fitting_in_memory(run: Run, workers: int) -> int:
    """Each worker holds the whole table, which takes 4 bytes an entry and about 40 a key for looking it up."""
    width = run.plan.spec.model.vector_width + len(run.plan.spec.labels)
    table_bytes = (run.require(Training).keys + 1) * (4 * width + 40)
    return max(min(workers, int(psutil.virtual_memory().available) // 2 // table_bytes), 1)
