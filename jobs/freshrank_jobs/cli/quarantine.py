"""`freshrank exclude` and `freshrank readmit` record which days are kept out of training."""

from typing import Literal

from freshrank.errors import InputError
from freshrank.lifecycle.plan import Plan
from freshrank.lifecycle.quarantine import Decision, in_force
from freshrank.periods import periods_between
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.opening import open_workspace
from freshrank.state.quarantine import Quarantine
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run
from freshrank_jobs.cli.console import results


def decide(
    settings: Settings, spec: Spec, action: Literal["exclude", "readmit"], span: tuple[str, str], by: str, reason: str
) -> None:
    workspace, days = open_workspace(settings, spec.name), periods_between(*span, spec.logs.hourly)
    quarantine = Quarantine(workspace)
    if action == "readmit":
        quarantine.record_pending(days)
        excluded = in_force(quarantine.decisions(), {})
        if not (days := [day for day in days if day in excluded]):
            raise InputError(f"Nothing from {span[0]} to {span[1]} is excluded. `freshrank status` lists what is.")
    with workspace.transaction():
        for day in days:
            quarantine.record(Decision(day=day, action=action, reason=reason, by=by))
    if action == "readmit":
        results.print(f"Readmitted {', '.join(days)}. Run a refused day again, or the next run learns it.")
        return
    results.print(f"Excluded {', '.join(days)}.")
    live = ReleaseLog(workspace).live
    if live and (run := Run(workspace, live.run)).has(Plan) and not run.plan.coverage.learnt.keys().isdisjoint(days):
        results.print("The live model has learnt some of that already. The next run unlearns it.")


def show_suspects(settings: Settings, spec: Spec) -> None:
    if days := sorted({due.day for due in Quarantine(open_workspace(settings, spec.name)).pending()}):
        results.print(f"Later runs leave out {', '.join(days)}. If the data was not to blame, use `freshrank readmit`.")
