"""Settles what the run learns and is judged on, and checks those records before a GPU is taken."""

from freshrank.plan import Rival, make_plan
from freshrank.registry import rival_for
from freshrank.runs import Run
from freshrank.window import Window
from freshrank_jobs.stages.context import Context


def plan(context: Context) -> str:
    workspace = context.workspace
    manifests = Window.read(workspace.window(context.source)).manifests(workspace)
    version = rival_for(context.day, context.registry().versions())
    rival = Rival(version=version.number, run=version.run) if version else None
    seen = {part.id for part in Run(workspace, rival.run).plan.train} if rival else set()
    planned = make_plan(context.spec, manifests, rival, seen)
    for part in (*planned.train, *planned.holdout):
        part.verify(workspace.records)
    run = Run(workspace, planned.run_name)
    if not run.plan_file.exists():
        planned.write(run.plan_file)
    return run.name
