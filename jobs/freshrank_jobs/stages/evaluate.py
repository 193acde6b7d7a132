"""Scores the holdout with the candidate and its baselines, on the training workers if it is large."""

from freshrank.evaluation.results import Evaluation
from freshrank_jobs.context import Context
from freshrank_jobs.training.launcher import lead

# One process scores fewer rows in less time than the workers take to start.
ROWS_FOR_WORKERS = 2_000_000


def evaluate(context: Context) -> str:
    run, settings = context.run(), context.settings
    if run.has(Evaluation):
        return run.name
    if settings.train_slots > 1 and run.plan.holdout_rows >= ROWS_FOR_WORKERS:
        with run.workspace.lease(f"evaluate/{run.name}") as token:
            lead("evaluate", run, settings, token, lambda: run.has(Evaluation))
    else:
        from freshrank_jobs.training.evaluating import evaluate_plan

        evaluate_plan(run, settings)
    return run.name
