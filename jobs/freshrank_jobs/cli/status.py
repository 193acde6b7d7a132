"""`freshrank status`."""

from rich.table import Table
from rich.text import Text

from freshrank.history import RunSummary, history
from freshrank.ledger import Change, Ledger
from freshrank.periods import Period
from freshrank.quarantine import Decision, after_rollbacks, decisions
from freshrank.runs import Run
from freshrank.settings import Settings
from freshrank.storage import Value
from freshrank.workspace import Workspace
from freshrank_jobs.cli.console import results

_COLOURS = {"promoted": "green", "refused": "yellow", "rolled back": "yellow", "archived": "dim", "failed": "red"}


class Live(Value):
    version: int
    day: Period
    learnt_through: Period | None  # the holdout is not learnt, so this may lag `day`


class Status(Value):
    name: str
    live: Live | None
    runs: list[RunSummary]
    quarantine: list[Decision]  # every exclusion and readmission, oldest first
    overrides: list[Change]  # every rollback and promotion by a person, oldest first
    rolled_back: list[int]


def read_status(settings: Settings, name: str) -> Status:
    workspace, live = Workspace.of(settings, name), None
    ledger = Ledger.read(workspace)
    if champion := ledger.live:
        run = Run(workspace, champion.run)
        learnt_through = max(run.plan.coverage.learnt) if run.plan_file.exists() else None
        live = Live(version=champion.version, day=champion.day, learnt_through=learnt_through)
    overrides = [change for change in ledger.made if change.action != "release"]
    made, outcomes = decisions(workspace), ledger.outcomes()
    return Status(
        name=name,
        live=live,
        runs=history(workspace),
        quarantine=[*made, *after_rollbacks(ledger, made)],
        overrides=overrides,
        rolled_back=sorted({change.version for change in ledger.made if outcomes[change.run][0] == "rolled_back"}),
    )


def show_status(status: Status) -> None:
    if live := status.live:
        learnt = f" It has learnt rows up to {live.learnt_through}." if live.learnt_through else ""
        results.print(f"{status.name}: version {live.version}, of {live.day}, is live.{learnt}", style="bold")
    else:
        results.print(f"{status.name}: nothing is live.", style="bold")
    for change in status.overrides:
        results.print(f"Version {change.version}: on {change.at:%Y-%m-%d at %H:%M} UTC, {change.explanation}")
    for decision in status.quarantine:
        done = "excluded" if decision.action == "exclude" else "readmitted"
        scope = ", as it was then delivered," if decision.revision else ""
        results.print(f"{decision.day}{scope} was {done} by {decision.by} on {decision.at:%Y-%m-%d}: {decision.reason}")
    if not status.runs:
        results.print("No run has ended yet. Start one with `freshrank run SPEC --day YYYY-MM-DD`.")
        return
    table = Table("day", "outcome", box=None, pad_edge=False)
    for heading in ("version", "AUC", "rival's", "trained", "held out", "seconds"):
        table.add_column(heading, justify="right")
    for run in status.runs:
        aucs = (f"{auc:.4f}" if auc is not None else "" for auc in (run.auc, run.rival_auc))
        counts = (f"{count:,.0f}" for count in (run.rows.trained, run.rows.held_out, sum(run.seconds.values())))
        outcome = "rolled back" if run.version in status.rolled_back else run.outcome
        table.add_row(str(run.day), Text(outcome, _COLOURS[outcome]), str(run.version or ""), *aucs, *counts)
    results.print(table)
    for run in status.runs:
        if run.outcome != "promoted":
            results.print(f"{run.day} {run.outcome}: {run.reason}")
        if run.start and run.start.startswith("Started cold"):
            results.print(f"{run.day}: {run.start}")
