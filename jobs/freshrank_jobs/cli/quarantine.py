"""`freshrank exclude` and `freshrank readmit`, and the days that a rollback excludes."""

import getpass
from typing import Literal

from freshrank.errors import InputError
from freshrank.ledger import Ledger
from freshrank.periods import periods_between
from freshrank.quarantine import Decision, after_rollbacks, decisions, in_force, record_early
from freshrank.runs import Run
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.workspace import Workspace
from freshrank_jobs.cli.console import results


def decide(
    settings: Settings, spec: Spec, action: Literal["exclude", "readmit"], span: tuple[str, str], reason: str
) -> None:
    workspace, days = Workspace.of(settings, spec.name), periods_between(*span, spec.logs.hourly)
    ledger = Ledger.read(workspace)
    if action == "readmit":
        record_early(ledger, days)
        excluded = in_force(decisions(workspace), {})
        if not (days := [day for day in days if day in excluded]):
            raise InputError(f"Nothing from {span[0]} to {span[1]} is excluded. `freshrank status` lists what is.")
    for day in days:
        Decision(day=day, action=action, reason=reason, by=getpass.getuser()).record(workspace)
    if action == "readmit":
        results.print(f"Readmitted {', '.join(days)}. Run a refused day again, or the next run learns it.")
        return
    results.print(f"Excluded {', '.join(days)}.")
    champion = ledger.live
    if champion and not Run(workspace, champion.run).plan.coverage.learnt.keys().isdisjoint(days):
        results.print("The live model has learnt some of that already. `freshrank run --full` makes one that has not.")


def show_suspects(settings: Settings, spec: Spec) -> None:
    workspace = Workspace.of(settings, spec.name)
    if days := sorted({due.day for due in after_rollbacks(Ledger.read(workspace), decisions(workspace))}):
        results.print(f"Later runs leave out {', '.join(days)}. If the data was not to blame, use `freshrank readmit`.")
