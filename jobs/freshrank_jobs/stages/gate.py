"""Stores the verdict. A refusal does not end the run here, because a refused model is still registered."""

from freshrank.evaluation.gate import Verdict, judge
from freshrank.evaluation.results import Evaluation
from freshrank_jobs.context import Context


def gate(context: Context) -> str:
    run = context.run()
    if not run.has(Verdict):
        run.put(judge(run.require(Evaluation), run.brief_plan.spec))
    return run.name
