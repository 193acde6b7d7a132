"""Scores the holdout with the candidate and its baselines, on the training workers if it is large."""

from dataclasses import replace

from freshrank.evaluation.results import Evaluation
from freshrank.stages import ROWS_FOR_WORKERS
from freshrank_jobs.context import Context
from freshrank_jobs.training.hosts import run_on_workers


def evaluate(context: Context) -> str:
    run = context.run()
    if run.has(Evaluation):
        return run.name
    if not context.engine:  # Nothing has started other hosts, and this one can do the work alone.
        context = replace(context, settings=context.settings.model_copy(update={"train_hosts": 1}))
    if context.settings.train_slots > 1 and run.plan.holdout_rows >= ROWS_FOR_WORKERS:
        with run.workspace.lease(f"evaluate/{run.name}") as token:
            run_on_workers("evaluate", context, run, token)
    else:
        from freshrank_jobs.training.evaluator import evaluate_plan

        evaluate_plan(run, context.settings, for_release=not context.is_backtest)
    return run.name
