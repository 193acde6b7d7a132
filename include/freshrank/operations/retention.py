"""Removes the records, checkpoints, exports, snapshots and abandoned attempts that nothing needs. Run history stays."""

import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path

from freshrank.clients.registry import Registry
from freshrank.history.aggregators import reach_of
from freshrank.history.chain import Deliveries, events_name
from freshrank.history.clock import Clock, micros
from freshrank.lifecycle.plan import DatasetVersion, Plan
from freshrank.lifecycle.versions import Version
from freshrank.logs.input_files import extraction_settings
from freshrank.logs.source import Source
from freshrank.periods import Period, shifted
from freshrank.records.manifest import MANIFEST
from freshrank.records.schema import Schema
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.blobs import Blob
from freshrank.state.datasets import as_extracted
from freshrank.state.experiments import experiments_folder
from freshrank.state.releases import (
    FOR_THE_CHALLENGER,
    NEWEST,
    RELEASE_LEASE,
    Snapshot,
    challenger_snapshot,
    live_snapshot,
)
from freshrank.state.runs import Outcome, Registration, Retirement, Run, Versions
from freshrank.state.workspace import Workspace, open_workspace, using_reserve
from freshrank.storage.location import Location, Remote


def apply_retention(settings: Settings, spec: Spec, now: datetime) -> list[object]:
    """Return what was removed. Space is freed before anything is written, so this works on a full disk."""
    oldest = (now - timedelta(days=settings.retention_days)).timestamp()
    given_up = (now - max(2 * spec.schedule.window_length, timedelta(days=1))).timestamp()
    with using_reserve(settings.storage):
        removed: list[object] = [*map(_remove, _abandoned(settings.storage / spec.name, given_up))]
        removed += map(_remove, _untouched(experiments_folder(settings, spec.name).glob("*"), oldest))
        workspace = open_workspace(settings, spec.name)
        removed += _remove_old_rejects(workspace, oldest)
        # Under this lease, no rollback can make an old version live while its files are chosen for removal.
        with workspace.lease(RELEASE_LEASE):
            needs = _Needs(workspace, spec, oldest)
            for blob in (*needs.unneeded_blobs(), *needs.unneeded_history(given_up)):
                removed.append(blob.name)
                if hidden := _unpublish(workspace, blob, now):
                    _remove(hidden)
            models = needs.unneeded_models(settings.rollback_versions)
        workspace.blobs.sweep(given_up)
    return removed + list(_remove_models(settings, workspace, models))


class _Needs:
    """Works out what a rollback, a run that is under way and the next run still need."""

    def __init__(self, workspace: Workspace, spec: Spec, oldest: float) -> None:
        self._workspace, self._spec, self._oldest = workspace, spec, oldest
        names = {name.partition("/")[0] for name in workspace.documents.names(Plan, since=oldest)}
        self._recent = [Run(workspace, name) for name in names]
        self._unfinished = [run for run in self._recent if not run.has(Outcome)]

    def unneeded_blobs(self) -> list[Blob]:
        blobs, runs, records = self._workspace.blobs, self._runs(rollback_versions=1), self._records()
        of_runs = [blob for part in ("checkpoint", "export", "progress/*") for blob in blobs.find(f"runs/*/{part}")]
        old_records = [blob for blob, written in blobs.find("records/*/*").items() if written < self._oldest]
        # What this state has no record of may be needed by the right one, if this is the wrong database.
        unneeded = (blob for blob in of_runs if _run_of(blob) not in runs)
        return [
            *(blob for blob in unneeded if Run(self._workspace, _run_of(blob)).has(Plan)),
            *(blob for blob in old_records if records and blob not in records and _holds_records(blob)),
        ]

    def unneeded_history(self, given_up: float) -> list[Blob]:
        if not self._newest_datasets:  # This may be the wrong database.
            return []
        workspace, plans = self._workspace, [run.brief_plan for run in self._unfinished]
        standing = [Run(workspace, version.run).brief_plan for version in self._standing(2) if version.has_plan]
        in_use: list[DatasetVersion | Plan] = [*self._newest_datasets, *plans, *standing]
        named = [name for user in in_use for name in (user.snapshot, user.joined_tables)]
        specs = [as_extracted(workspace, self._spec), *(plan.spec for plan in standing)]
        first = min(min(dataset.revisions) for dataset in self._newest_datasets)
        return unneeded_history(workspace, specs, first, set(filter(None, named)), self._oldest, given_up)

    def unneeded_models(self, rollback_versions: int) -> list[Version]:
        runs = self._runs(rollback_versions)
        return [version for version in Versions(self._workspace).with_stored_model() if version.run not in runs]

    def _runs(self, rollback_versions: int) -> set[str]:
        """Name the recent runs, the live one, so many fallbacks, and their parents and baselines."""
        workspace, standing = self._workspace, self._standing(1 + rollback_versions)
        # After a restore, the next run goes on from the newest version whose run is on record.
        if standing and not standing[0].has_plan:
            standing += Versions(workspace).around(standing[0].day)
        planned = [Run(workspace, version.run) for version in standing if version.has_plan]
        plans = (run.brief_plan for run in (*planned, *self._unfinished))
        baselines = {other.run for plan in plans for other in (plan.baseline, plan.best_baseline, plan.parent) if other}
        return {run.name for run in self._recent} | {version.run for version in standing} | baselines

    def _standing(self, count: int) -> list[Version]:
        """Return so many versions from the live one backwards, and then the challenger."""
        versions = Versions(self._workspace)
        return [*versions.last_live(count), *filter(None, [versions.held()])]

    @cached_property
    def _newest_datasets(self) -> list[DatasetVersion]:
        datasets = self._workspace.documents.descending(DatasetVersion)
        begun = (dataset for _, dataset in datasets if Source(self._spec.logs).has_begun(dataset.day))
        return list(next(groupby(begun, lambda dataset: dataset.day), (None, ()))[1])

    def _records(self) -> set[Blob]:
        """The next run reads at most the days of the newest dataset, and its own."""
        workspace, documents = self._workspace, self._workspace.documents
        names = documents.names(DatasetVersion, since=self._oldest)
        recent = (documents.require(DatasetVersion, name) for name in names)
        revisions = {entry for dataset in chain(self._newest_datasets, recent) for entry in dataset.revisions.items()}
        plans = (run.brief_plan for run in self._unfinished)
        parts = (part for plan in plans for part in (*plan.train, *plan.holdout, *plan.baseline_holdout))
        revisions |= {(part.day, part.revision) for part in parts}
        return {workspace.revision(*entry) for entry in revisions}


def _holds_records(blob: Blob) -> bool:
    """Tell a revision's folder from the JSON state that release 0.1 kept beside it."""
    return not blob.folder.exists() or (blob.folder / MANIFEST).exists()


def _run_of(blob: Blob) -> str:
    return blob.name.split("/")[1]


def _unpublish(workspace: Workspace, blob: Blob, now: datetime) -> Path | None:
    if blob.name.startswith("runs/") and (run := Run(workspace, _run_of(blob))).has(Registration):
        run.put(Retirement(at=now))
    return blob.unpublish()


def _remove_models(settings: Settings, workspace: Workspace, candidates: Sequence[Version]) -> Iterator[str]:
    """Remove MLflow's copies, except of the versions to which someone has given an alias."""
    if not candidates:
        return
    registry = Registry(settings, workspace.name)
    aliased = set(registry.aliases().values())
    for version in (candidate for candidate in candidates if candidate.number not in aliased):
        with workspace.lease(RELEASE_LEASE):
            if Versions(workspace).get(version.number) == version:  # It has not been put live meanwhile.
                registry.remove_model(version.number)
                Versions(workspace).mark_model_removed(version)
                yield f"MLflow's copy of version {version.number}"


def _remove_old_rejects(workspace: Workspace, oldest: float) -> list[Location]:
    local = [path for path in (workspace.root / "rejected").glob("[0-9]*") if path.stat().st_mtime < oldest]
    remote = workspace.rejected.files() if isinstance(workspace.rejected, Remote) else {}
    old = [file for file, entry in remote.items() if entry.modified_ns < oldest * 1e9]
    for file in old:
        file.remove_file()
    return [*map(_remove, local), *old]


def _abandoned(root: Path, oldest: float) -> Iterator[Path]:
    for depth in ("*", "*/[!.]*", "runs/*/progress"):
        yield from _untouched(root.glob(f"{depth}/.attempt-*"), oldest)


def _untouched(paths: Iterable[Path], oldest: float) -> Iterator[Path]:
    for path in list(paths):
        with suppress(FileNotFoundError):  # It has just been published.
            if all(entry.stat().st_mtime < oldest for entry in (path, *path.rglob("*"))):
                yield path


def _remove(path: Path) -> Path:
    """Remove a file or a folder, and then its parent if that is empty, so that later listings stay short."""
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    if path.parent.name[:1].isdigit():
        with suppress(OSError):
            path.parent.rmdir()
    return path


def unneeded_history(
    workspace: Workspace, specs: Collection[Spec], first: Period, named: Collection[str], oldest: float, given_up: float
) -> list[Blob]:
    """Choose the events, feature snapshots and joined tables that nothing needs any more.

    `specs` are those in use, `first` is the newest run's oldest day, and `named` has the blobs that runs still need.
    What runs have made of whole days stays until `oldest`, so that a corrected day can be counted on from the one
    before. What hourly runs and refreshes have made in between goes at `given_up`.
    """
    documents = workspace.documents
    held = challenger_snapshot(workspace)
    made = [documents.get(Snapshot, NEWEST), held and documents.get(Snapshot, FOR_THE_CHALLENGER)]
    in_use = filter(None, [live_snapshot(workspace), held, *made])
    needed, ledgers = {*named, *(name for snapshot in in_use for name in snapshot.blobs)}, documents.all(Deliveries)
    of_runs = {events_name(*entry) for ledger in ledgers.values() for entry in ledger.periods.items()}
    stored = {
        blob: written
        for pattern in ("events/*/*", "snapshots/*/*", "tables/*")
        for blob, written in workspace.blobs.find(pattern).items()
    }
    snapshots = [blob.name for blob in stored if blob.name.startswith("snapshots/")]
    for spec in specs:
        if ledger := ledgers.get(extraction_settings(spec)):
            needed.update(_needed_by(spec, first, ledger.periods, snapshots))

    def lasts(name: str) -> bool:
        kind, day, *revision = name.split("/")
        return name in of_runs or (kind == "snapshots" and day[10:] in ("", "T23") and "-" not in revision[0])

    return [
        blob
        for blob, written in stored.items()
        if blob.name not in needed and written < (oldest if lasts(blob.name) else given_up)
    ]


def _needed_by(spec: Spec, first: Period, deliveries: dict[Period, str], snapshots: list[str]) -> Iterator[str]:
    """Yield the events that the next run needs to correct any day that it reads, and the snapshots to go on from."""
    clock, following = Clock.of(spec), shifted(max(deliveries), 1)
    reach = clock.start(min(first, following)) - reach_of(Schema.of(spec), clock)
    yield from (events_name(day, delivery) for day, delivery in deliveries.items() if clock.end(day) > reach)
    earliest = clock.earliest_cutoff_for(following) - micros("1d")
    yield from (name for name in snapshots if name.count("-") == 2 and clock.end(name.split("/")[1]) >= earliest)
