"""Checks each day of a window once, keeps what it found, and quarantines the days that fail.

Reports outlast the window, so large logs, of which a run reads two days, still have a fortnight to be compared with.
"""

from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field

from freshrank import quarantine
from freshrank.data_checks.profile import Profile, profile
from freshrank.data_checks.rules import VOLUME_FALL, Finding, findings
from freshrank.periods import Period, day_number, shifted
from freshrank.records.manifest import Manifest
from freshrank.spec import Spec
from freshrank.storage import Document
from freshrank.window import Window
from freshrank.workspace import Workspace

RECENT_DAYS = 14


class DataReport(Document):
    day: Period
    revision: str
    profile: Profile
    judged: bool  # False for the history that a pipeline starts with, which is only a baseline
    findings: list[Finding]
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))

    @property
    def failed(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.passed]


class Reports:
    """Those made under the same extraction settings. Under others, a column or a label may mean something else."""

    def __init__(self, workspace: Workspace, settings: str) -> None:
        self._folder = workspace.checks / settings
        self._read: dict[Path, DataReport] = {}

    def days(self) -> list[Period]:
        return sorted(path.name for path in self._folder.glob("[0-9]*"))

    def of(self, day: Period, revision: str | None = None) -> DataReport | None:
        """Of that revision, or else the last that was checked."""
        paths = list((self._folder / day).glob(f"{revision or '[0-9a-z]*'}.json"))
        self._read |= {path: DataReport.read(path) for path in paths if path not in self._read}
        return max((self._read[path] for path in paths), key=lambda report: report.at, default=None)

    def add(self, report: DataReport) -> DataReport:
        report.write(self._folder / report.day / f"{report.revision}.json")
        return report

    def recent(self, day: Period, revisions: Mapping[Period, str], excluded: Collection[Period]) -> list[DataReport]:
        """An hour is compared with the same hour of other days."""
        earlier = [other for other in self.days() if other < day and other[10:] == day[10:] and other not in excluded]
        found = (self.of(other, revisions.get(other)) for other in earlier[-RECENT_DAYS:])
        return [report for report in found if report and report.profile.rows]


def inspect(workspace: Workspace, spec: Spec, window: Window) -> dict[Period, quarantine.Decision]:
    """Returns the exclusions in force."""
    reports, excluded = Reports(workspace, window.settings), quarantine.review(workspace, window, [])
    readmitted = {decision.day for decision in quarantine.decisions(workspace) if decision.action == "readmit"}
    before: Manifest | None = None
    for day in window.manifests(workspace):
        own = day.day == window.day
        if not (report := reports.of(day.day, day.revision)):
            recent = reports.recent(day.day, window.revisions, excluded)
            judged = own or any(other.judged for other in recent)
            needed = judged or day_number(window.day) - day_number(day.day) <= RECENT_DAYS
            # More is unseen after a gap or a thin day, and a refusal for that would widen the gap.
            comparable = before and before.day == shifted(day.day, -1) and before.kept * VOLUME_FALL >= day.kept
            figures = profile(workspace.records, day, before if needed and comparable else None)
            found = findings(figures, [other.profile for other in recent if judged], spec.checks.ignore)
            report = reports.add(
                DataReport(day=day.day, revision=day.revision, profile=figures, judged=judged, findings=found)
            )
        if report.failed and (own or day.day not in readmitted):
            excluded = quarantine.review(workspace, window, [_exclusion(report, window.settings)])
        if day.kept and day.day not in excluded:
            before = day
    return excluded


def _exclusion(report: DataReport, settings: str) -> quarantine.Decision:
    first, *others = report.failed
    return quarantine.Decision(
        day=report.day,
        revision=report.revision,
        # Another way of reading the logs may make their rows usable, and then they are checked again.
        settings=None if first.check == "rejected" else settings,
        action="exclude",
        by=f"the data check `{first.check}`",
        reason=first.detail + (f"; {len(others)} more failed too" if others else ""),
    )
