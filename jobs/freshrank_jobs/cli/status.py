"""`freshrank status` shows what is live and held, live quality, the runs, the overrides and the quarantine."""

import json
from datetime import UTC, datetime
from operator import not_

from pydantic import Field
from rich.table import Table
from rich.text import Text

from freshrank.evaluation.live_quality import LiveQuality
from freshrank.lifecycle.plan import Plan
from freshrank.lifecycle.quarantine import Decision
from freshrank.lifecycle.versions import Release
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.journal import RunSummary, history, recent_history, recent_quality
from freshrank.state.quarantine import Quarantine
from freshrank.state.releases import ReleaseLog, challenger_of, live_snapshot
from freshrank.state.runs import Run, Versions
from freshrank.state.workspace import open_workspace
from freshrank.storage.documents import Value
from freshrank_jobs.cli.console import results
from freshrank_jobs.release.rollout import catch_up_with_servers

_COLOURS = {
    "promoted": "green",
    "held": "cyan",
    "refused": "yellow",
    "rejected": "yellow",
    "withdrawn": "yellow",
    "rolled back": "yellow",
    "archived": "dim",
    "failed": "red",
}


DAYS_SHOWN = 60


class Live(Value):
    version: int
    day: Period
    learnt_through: Period | None  # the holdout is not learnt, so this may lag `day`
    # The cutoff of its counters and sequences, and the folder that has those. Other models' status has neither key.
    features_as_of: datetime | None = Field(None, exclude_if=not_)
    snapshot: str | None = Field(None, exclude_if=not_)


class Held(Value):
    version: int
    day: Period
    reason: str
    caller_changes: list[str]


class Status(Value):
    name: str
    live: Live | None
    held: Held | None = Field(None, exclude_if=not_)
    live_quality: list[LiveQuality] = Field([], exclude_if=not_)  # of the newest periods, oldest first
    runs: list[RunSummary]
    quarantine: list[Decision]  # every exclusion and readmission, oldest first
    overrides: list[Release]  # every rollback, promotion and approval by a person, oldest first
    rolled_back: list[int]

    def outcome_of(self, run: RunSummary) -> str:
        """Return the run's outcome, unless an override has changed that of its version."""
        if run.version in self.rolled_back:
            return "rolled back"
        return "promoted" if any(each.version == run.version for each in self.overrides) else run.outcome

    def as_json(self) -> str:
        content = self.model_dump(mode="json", by_alias=True, exclude={"runs": {"__all__": {"format", "cold_start"}}})
        if self.live_quality:
            content["live_quality"] = [_as_json(each) for each in self.live_quality]
        return json.dumps(content, indent=2, ensure_ascii=False)


def _as_json(quality: LiveQuality) -> dict[str, object]:
    figures = {name.removeprefix("live."): value for name, value in quality.metrics.items()}
    return {"day": quality.day, **figures, "summary": " ".join(quality.sentences)}


def read_status(settings: Settings, spec: Spec, days: int | None = None) -> Status:
    """Read the status with every run, or only with the runs of so many of the newest days."""
    catch_up_with_servers(settings, spec)
    workspace, live = open_workspace(settings, spec.name), None
    releases, quarantine = ReleaseLog(workspace), Quarantine(workspace)
    if release := releases.live:
        run = Run(workspace, release.run)
        learnt = (run.brief_plan.coverage.learnt or run.plan.coverage.learnt) if run.has(Plan) else {}
        live = Live(version=release.version, day=release.day, learnt_through=max(learnt, default=None))
        if (snapshot := live_snapshot(workspace)) and snapshot.history:
            place = str(workspace.blobs[snapshot.history])
            live = live.model_copy(update={"features_as_of": snapshot.cutoff.astimezone(UTC), "snapshot": place})
    held = challenger_of(workspace)
    return Status(
        name=spec.name,
        live=live,
        held=Held(version=held.number, day=held.version.day, reason=held.hold.reason, caller_changes=held.hold.changes)
        if held
        else None,
        live_quality=recent_quality(workspace),
        runs=history(workspace) if days is None else recent_history(workspace, days),
        quarantine=[*quarantine.decisions(), *quarantine.pending()],
        overrides=releases.overrides(),
        rolled_back=[version.number for version in Versions(workspace).rolled_back()],
    )


def show_status(status: Status) -> None:
    if live := status.live:
        learnt = f" It has learnt rows up to {live.learnt_through}." if live.learnt_through else ""
        results.print(f"{status.name}: version {live.version}, of {live.day}, is live.{learnt}", style="bold")
        if live.features_as_of:
            results.print(f"Its counters and sequences are as of {live.features_as_of:%Y-%m-%d %H:%M} UTC.")
    else:
        results.print(f"{status.name}: nothing is live.", style="bold")
    if held := status.held:
        results.print(f"Version {held.version}, of {held.day}, is held. {held.reason}", style="bold")
    for quality in status.live_quality[-1:]:
        results.print(" ".join(quality.sentences))
    for release in status.overrides:
        results.print(f"Version {release.version}: on {release.at:%Y-%m-%d at %H:%M} UTC, {release.explanation}")
    for decision in status.quarantine:
        done = "excluded" if decision.action == "exclude" else "readmitted"
        scope = ", as it was then delivered," if decision.revision else ""
        results.print(f"{decision.day}{scope} was {done} by {decision.by} on {decision.at:%Y-%m-%d}: {decision.reason}")
    if not status.runs:
        results.print("No run has ended yet. Start one with `freshrank run SPEC --day YYYY-MM-DD`.")
        return
    table = Table("day", "outcome", box=None, pad_edge=False)
    for heading in ("version", "AUC", "live model's", "trained", "held out", "seconds"):
        table.add_column(heading, justify="right")
    for run in status.runs:
        aucs = (f"{auc:.4f}" if auc is not None else "" for auc in (run.auc, run.baseline_auc))
        counts = (f"{count:,.0f}" for count in (run.rows.trained, run.rows.held_out, sum(run.seconds.values())))
        outcome, is_live = status.outcome_of(run), status.live and status.live.version == run.version
        shown = Text("live" if is_live else outcome, _COLOURS[outcome])
        table.add_row(str(run.day), shown, str(run.version or ""), *aucs, *counts)
    results.print(table)
    for run in status.runs:
        if run.outcome not in ("promoted", "held") and status.outcome_of(run) == run.outcome:
            results.print(f"{run.day} {run.outcome}: {run.reason}")
        if run.rows.duplicates:
            results.print(f"{run.day}: Of {run.rows.read:,} rows read, {run.rows.duplicates:,} were duplicates.")
        if run.cold_start or run.unlearnt:
            results.print(f"{run.day}: {run.start}")
    for note in status.runs[-1].notes:
        results.print(f"{status.runs[-1].day}: {note}", style="yellow")
    if len({run.day for run in status.runs}) >= DAYS_SHOWN:
        results.print(f"These are the newest {DAYS_SHOWN} periods. `freshrank status --json` lists every run.")
