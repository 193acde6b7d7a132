"""Which input files have been extracted already, and what the data checks found in them."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby, islice, starmap

from freshrank.data_checks import DataReport
from freshrank.errors import DamagedError
from freshrank.lifecycle.changes import has_other_inputs
from freshrank.lifecycle.plan import DatasetVersion
from freshrank.logs.input_files import READER_VERSION, InputFiles, extraction_settings
from freshrank.logs.lister import Lister
from freshrank.periods import Period
from freshrank.spec import Spec
from freshrank.state.quarantine import Quarantine
from freshrank.state.runs import lineage_before
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document, digest

RECENT_DAYS = 14


class Receipt(Document):
    """These files, read with these settings, gave this revision. It spares a run from reading old days again."""

    KIND = "receipt"

    revision: str


class BaselineDataset(Document):
    """Names the dataset that has a run's logs as the live model's spec shapes them, or says why there is none."""

    KIND = "baseline_dataset"

    dataset: str | None
    problem: str = ""


class FoundCrosses(Document):
    """What `wide_crosses: auto` stands for under the extraction settings that this is named after."""

    KIND = "found_crosses"

    crosses: list[list[str]]


def as_extracted(workspace: Workspace, spec: Spec) -> Spec:
    search = workspace.documents.get(FoundCrosses, extraction_settings(spec))
    return spec.with_found_crosses(search.crosses) if search else spec


def baseline_dataset_name(dataset: str, baseline_spec: Spec) -> str:
    return f"{dataset}/{extraction_settings(baseline_spec)}"


def unextracted_baseline(workspace: Workspace, spec: Spec, input_files: InputFiles) -> Spec | None:
    """Return the live model's spec, if that model needs records of its own and these logs have not given them yet."""
    baseline = lineage_before(workspace, input_files.day).baseline
    if baseline is None or not has_other_inputs(live_spec := baseline.plan.spec, as_extracted(workspace, spec)):
        return None
    known = workspace.documents.has(BaselineDataset, baseline_dataset_name(input_files.dataset_name, live_spec))
    return None if known else live_spec


def find_input_files(workspace: Workspace, spec: Spec, day: Period, lister: Lister | None = None) -> InputFiles:
    quarantine = Quarantine(workspace)
    files = InputFiles.find(as_extracted(workspace, spec), day, quarantine.excluded_in_any_revision(), lister=lister)
    return files.without_counting(quarantine.uncounted_before(day)) if spec.features.history_keys else files


def is_extracted(workspace: Workspace, input_files: InputFiles) -> bool:
    dataset = workspace.documents.get(DatasetVersion, input_files.dataset_name)
    if dataset is None:
        return False
    bundled = (workspace.blobs[name] for name in (dataset.snapshot, dataset.joined_tables) if name)
    return all(blob.exists() for blob in (*bundled, *starmap(workspace.revision, dataset.revisions.items())))


def record_receipt(workspace: Workspace, settings: str, day: Period, fingerprint: str, revision: str) -> None:
    workspace.documents.put(_receipt_name(settings, day, fingerprint), Receipt(revision=revision))


def reusable_revisions(workspace: Workspace, settings: str, fingerprints: Mapping[Period, str]) -> dict[Period, str]:
    """Find the days whose records can be used as they are, with the joined values that they had then."""
    names = {day: _receipt_name(settings, day, fingerprint) for day, fingerprint in fingerprints.items()}
    revisions = {
        day: receipt.revision for day, name in names.items() if (receipt := workspace.documents.get(Receipt, name))
    }
    return {day: revision for day, revision in revisions.items() if workspace.revision(day, revision).exists()}


def unverified_revision(workspace: Workspace, settings: str, day: Period, fingerprint: str | None) -> str | None:
    """Return the revision that the newest dataset with this day has, if an older reader made it of the same files.

    A log that is read whole has no fingerprint for each day.
    """
    revisions = [blob.name.rpartition("/")[2] for blob in workspace.blobs.find(f"records/{day}/{'?' * len(digest())}")]
    older = {revision for revision in revisions if _is_older(workspace, day, revision)}
    if older and fingerprint:
        names = (_receipt_name(settings, day, fingerprint, reader) for reader in range(1, READER_VERSION))
        older &= {receipt.revision for name in names if (receipt := workspace.documents.get(Receipt, name))}
    for _, dataset in workspace.documents.descending(DatasetVersion) if older else ():
        if dataset.settings == settings and dataset.revisions.get(day) in older:
            return dataset.revisions[day]
    return None


def _is_older(workspace: Workspace, day: Period, revision: str) -> bool:
    try:
        return workspace.manifest(day, revision).reader < READER_VERSION
    except DamagedError:
        return False


def _receipt_name(settings: str, day: Period, fingerprint: str, reader: int = READER_VERSION) -> str:
    return f"{day}/{digest(settings, fingerprint, *[reader] * (reader > 1))}"


@dataclass(frozen=True)
class DataReports:
    """The data checks' reports under the same extraction settings. Under others, a column may mean something else.

    They outlast the records, so large logs, of which a run reads two days, still have a fortnight to be compared with.
    """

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
        latest = [
            _latest(report for report in reports if revisions.get(other) in (None, report.revision))
            for other, reports in islice(by_day, RECENT_DAYS)
        ]
        return [report for report in reversed(latest) if report and report.profile.rows]

    def _same_hour(self, day: Period) -> str:
        return f"{self.settings}/{day[10:]}/"

    def _name(self, day: Period, revision: str) -> str:
        return f"{self._same_hour(day)}{day}/{revision}"


def _latest(reports: Iterable[DataReport]) -> DataReport | None:
    return max(reports, key=lambda report: report.at, default=None)
