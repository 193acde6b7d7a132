"""The stored results of the data checks.

They outlast the records, so large logs, of which a run reads two days, still have a fortnight to be compared with.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby, islice

from freshrank.data_checks.report import DataReport
from freshrank.periods import Period
from freshrank.state.workspace import Workspace

RECENT_DAYS = 14


@dataclass(frozen=True)
class DataReports:
    """The reports made under the same extraction settings. Under others, a column may mean something else."""

    workspace: Workspace
    settings: str

    def of(self, day: Period, revision: str | None = None) -> DataReport | None:
        """Return the report on that revision, or on the last one that was checked."""
        return _latest(self.workspace.documents.all(DataReport, self._name(day, revision or "")).values())

    def unchecked(self, revisions: Mapping[Period, str]) -> set[Period]:
        checked = set(self.workspace.documents.names(DataReport, f"{self.settings}/"))
        return {day for day, revision in revisions.items() if self._name(day, revision) not in checked}

    def add(self, report: DataReport) -> None:
        self.workspace.documents.put(self._name(report.day, report.revision), report)

    def recent(self, day: Period, revisions: Mapping[Period, str], excluded: Collection[Period]) -> list[DataReport]:
        """Return the reports to compare `day` with, oldest first. For an hour, they are of the same hour."""
        earlier = self.workspace.documents.descending(DataReport, self._same_hour(day), before=self._name(day, ""))
        by_day = groupby((report for _, report in earlier if report.day not in excluded), lambda report: report.day)
        found = [
            _latest(report for report in reports if revisions.get(other) in (None, report.revision))
            for other, reports in islice(by_day, RECENT_DAYS)
        ]
        return [report for report in reversed(found) if report and report.profile.rows]

    def _same_hour(self, day: Period) -> str:
        return f"{self.settings}/{day[10:]}/"

    def _name(self, day: Period, revision: str) -> str:
        return f"{self._same_hour(day)}{day}/{revision}"


def _latest(reports: Iterable[DataReport]) -> DataReport | None:
    return max(reports, key=lambda report: report.at, default=None)
