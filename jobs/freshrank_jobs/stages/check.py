"""Compares each new day with recent ones, quarantines those that fail, and stops the run if its own is among them."""

from collections.abc import Collection

from freshrank.data_checks.profiling import profile
from freshrank.data_checks.report import DataReport
from freshrank.data_checks.rules import VOLUME_FALL, findings
from freshrank.lifecycle.datasets import DatasetVersion
from freshrank.lifecycle.quarantine import Decision, refuse_if_excluded
from freshrank.periods import Period, day_number, shifted
from freshrank.records.manifest import Manifest
from freshrank.spec import Spec
from freshrank.state.data_reports import RECENT_DAYS, DataReports
from freshrank.state.quarantine import Quarantine
from freshrank.state.workspace import Workspace
from freshrank_jobs.context import Context


def check(context: Context) -> str:
    refuse_if_excluded(context.day, check_days(context.workspace, context.spec, context.dataset()))
    return context.source


def check_days(workspace: Workspace, spec: Spec, dataset: DatasetVersion) -> dict[Period, Decision]:
    """Check each revision of a day once, and return the exclusions that are in force."""
    reports, quarantine = DataReports(workspace, dataset.settings), Quarantine(workspace)
    excluded = quarantine.review(dataset)
    readmitted = {decision.day for decision in quarantine.decisions() if decision.action == "readmit"}
    for day in sorted(reports.unchecked(dataset.revisions) | {dataset.day} & dataset.revisions.keys()):
        report = reports.of(day, dataset.revisions[day]) or _examine(workspace, spec, dataset, day, excluded)
        with workspace.transaction():
            reports.add(report)
            if report.failed and (day == dataset.day or day not in readmitted):
                excluded = quarantine.review(dataset, [_exclusion(report, dataset.settings)])
    return excluded


def _examine(
    workspace: Workspace, spec: Spec, dataset: DatasetVersion, day: Period, excluded: Collection[Period]
) -> DataReport:
    recent = DataReports(workspace, dataset.settings).recent(day, dataset.revisions, excluded)
    judged = day == dataset.day or any(other.judged for other in recent)
    manifest = workspace.manifest(day, dataset.revisions[day])
    is_recent = judged or day_number(dataset.day) - day_number(day) <= RECENT_DAYS
    figures = profile(workspace.records, manifest, _seen(workspace, dataset, manifest, excluded) if is_recent else [])
    found = findings(figures, [other.profile for other in recent if judged], spec.checks.ignore)
    return DataReport(day=day, revision=manifest.revision, profile=figures, judged=judged, findings=found)


def _seen(workspace: Workspace, dataset: DatasetVersion, day: Manifest, excluded: Collection[Period]) -> list[Manifest]:
    """Return the periods whose values count as seen, the newest first."""
    earlier = sorted((each for each in dataset.revisions if each < day.day and each not in excluded), reverse=True)
    manifests = (workspace.manifest(each, dataset.revisions[each]) for each in earlier[:RECENT_DAYS])
    last = next(manifests, None)
    # More is unseen after a gap or a thin day, and a refusal for that would widen the gap.
    if last is None or last.day != shifted(day.day, -1) or not last.kept or last.kept * VOLUME_FALL < day.kept:
        return []
    return [last, *manifests]


def _exclusion(report: DataReport, settings: str) -> Decision:
    first, *others = report.failed
    return Decision(
        day=report.day,
        revision=report.revision,
        # Another way of reading the logs may make their rows usable, and then they are checked again.
        settings=None if first.check in ("rejected", "biased", "copies") else settings,
        action="exclude",
        by=f"the data check `{first.check}`",
        reason=first.detail + (f"; {len(others)} more failed too" if others else ""),
    )
