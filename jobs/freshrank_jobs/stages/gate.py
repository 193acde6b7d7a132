"""Stores the verdict. A refusal does not end the run here, because a refused model is still registered."""

from freshrank.evaluation import Evaluation
from freshrank.gate import judge
from freshrank_jobs.stages.context import Context


def gate(context: Context) -> str:
    run = context.run()
    if not run.verdict_file.exists():
        judge(Evaluation.read(run.evaluation_file), run.plan.spec).write(run.verdict_file)
    return run.name
