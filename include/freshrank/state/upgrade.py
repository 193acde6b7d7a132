"""Brings a pipeline's earlier state into the database: release 0.1's JSON files, or the default SQLite file.

The earlier state is only read.
"""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from freshrank.data_checks import DataReport
from freshrank.errors import DamagedError, PermanentError
from freshrank.evaluation.gate import Verdict
from freshrank.lifecycle.plan import DatasetVersion, Plan
from freshrank.lifecycle.quarantine import Decision
from freshrank.lifecycle.versions import Action, Release, Version, day_of_run
from freshrank.records.manifest import MANIFEST
from freshrank.state import tables
from freshrank.state.database import Database
from freshrank.state.datasets import DataReports
from freshrank.state.journal import Attempt, update_history
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Outcome, Registration, Run, Versions
from freshrank.state.workspace import Workspace, has_json_state, sqlite_url
from freshrank.storage.documents import Document

log = logging.getLogger("freshrank")
_ROWS_A_COPY = 1000
# For each pattern of files, the kind of document and its name, from the parts of the path without its suffix.
_DOCUMENTS = {
    "journal/*/[0-9]*.json": ("attempt", "{1}/{2}"),
    "deadlines/[0-9]*.json": ("deadline", "{1}"),
    "incidents/[0-9]*.json": ("incident", "open/{1}"),
    "incidents/closed/[0-9]*.json": ("incident", "closed/{2}"),
    "records/*/boundaries-*.json": ("boundaries", "{1}/{2}"),
    "records/*/receipts/[!.]*.json": ("receipt", "{1}/{3}"),
    "releases/pending.json": ("pending_release", "pending"),
    "runs/*/checkpoint/training.json": ("training", "{1}"),
    "runs/*/evaluation.json": ("evaluation", "{1}"),
    "runs/*/probe.json": ("probe", "{1}"),
    "runs/*/verdict.json": ("verdict", "{1}"),
    "runs/*/registration.json": ("registration", "{1}"),
    "runs/*/outcome.json": ("outcome", "{1}"),
    "runs/*/retirement.json": ("retirement", "{1}"),
}
# These have fields that go by period, so they are parsed and stored as the database stores them.
_PARSED: dict[str, tuple[type[Document], str]] = {
    "runs/*/plan.json": (Plan, "{1}"),
    "runs/*/shortened-plan.json": (Plan, "{1}/shortened"),
    "windows/[0-9]*.json": (DatasetVersion, "{1}"),
}
D = TypeVar("D", bound=Document)


class _Pointer(Document):
    url: str
    sizes: dict[str, int] = {}


class _Claim(Document):
    url: str
    target: str


def import_earlier_state(workspace: Workspace, sqlite: Path | None) -> bool:
    """Import what the database still lacks. Return whether it holds the earlier history."""
    if not _is_imported(workspace.database):
        _import(workspace, Database.connect(sqlite_url(sqlite), workspace.name) if sqlite else None)
    return _is_imported(workspace.database)


def _import(workspace: Workspace, sqlite: Database | None) -> None:
    """Copy the earlier state in one transaction, and leave its files as they are."""
    database = workspace.database
    with database.transaction():
        if _is_imported(database):
            return
        if sqlite and (_is_imported(sqlite) or _has_rows(sqlite, tables.versions)):
            _require_unused(workspace, sqlite.address)
            _copy(sqlite, database)
        elif has_json_state(workspace.root):
            _require_unused(workspace, workspace.root)
            _import_json(workspace)
        else:
            # This file has no version, so the history may still come from another machine's.
            is_unused = not (_has_rows(database, tables.documents) or _has_rows(database, tables.versions))
            if sqlite and is_unused and _has_rows(sqlite, tables.documents):
                _copy(sqlite, database)
            return
        database.update(tables.pipelines, imported=True)


def _is_imported(database: Database) -> bool:
    return any(imported for (imported,) in database.rows(database.select(tables.pipelines, "imported")))


def _has_rows(database: Database, table: sa.Table) -> bool:
    return bool(database.rows(database.select(table, "pipeline").limit(1)))


def _require_unused(workspace: Workspace, source: object) -> None:
    database = workspace.database
    if _has_rows(database, tables.versions):
        raise PermanentError(
            f"Both {source} and the database at {database.address} hold a history of {workspace.name}. To go on with "
            "the database's, point FRESHRANK_STORAGE at an empty folder. For the other, use an empty database."
        )


def _copy(source: Database, target: Database) -> None:
    for table in tables.metadata.sorted_tables:
        if table not in (tables.pipelines, tables.leases):
            target.delete(table)
            with source.engine.connect() as connection:
                for rows in connection.execute(source.select(table)).mappings().partitions(_ROWS_A_COPY):
                    target.insert(table, *map(dict, rows))


def _import_json(workspace: Workspace) -> None:
    root, documents = workspace.root, workspace.documents
    log.warning("Importing the history of %s into the database at %s.", workspace.name, workspace.database.address)
    for pattern, (kind, name) in _DOCUMENTS.items():
        for path in root.glob(pattern):
            if _read(Document, path):
                body = path.read_text(encoding="utf-8")
                documents.put_json(kind, _name(name, root, path), body, path.stat().st_mtime)
    for pattern, (model, name) in _PARSED.items():
        for path in root.glob(pattern):
            if document := _read(model, path):
                documents.put(_name(name, root, path), document, path.stat().st_mtime)
    for path in root.glob("checks/*/*/[!.]*.json"):
        if report := _read(DataReport, path):
            DataReports(workspace, path.parent.parent.name).add(report)
    _import_quarantine(workspace)
    _import_blobs(workspace)
    _import_releases(workspace, _import_versions(workspace))
    for day in {name.partition("/")[0] for name in documents.names(Attempt)}:
        update_history(workspace, day)


def _name(template: str, root: Path, path: Path) -> str:
    return template.format(*path.relative_to(root).with_suffix("").parts)


def _read(kind: type[D], path: Path) -> D | None:
    try:
        return kind.read(path)
    except DamagedError:
        log.warning("%s is damaged, so it was not imported.", path)
        return None


def _import_quarantine(workspace: Workspace) -> None:
    for path in sorted(workspace.root.glob("quarantine/[0-9]*.json")):
        try:
            workspace.documents.put(path.stem, Decision.read(path))
        except DamagedError as error:
            raise DamagedError(
                f"{error} It excluded or readmitted a day. If there is no backup, move it elsewhere, and then check "
                "with `freshrank status` that every bad day is still excluded before the next run."
            ) from None


def _import_blobs(workspace: Workspace) -> None:
    root = workspace.root
    claims = {
        claim.url: (claim.target, path, None)
        for path in root.glob("claims/[!.]*.json")
        if (claim := _read(_Claim, path))
    }
    published: dict[str, tuple[str, Path, str | None]] = {}
    for pattern in ("records/*/[!.]*", "runs/*/[!.]*", "runs/*/progress/[!.]*"):
        for path in root.glob(f"{pattern}/location.json"):
            if pointer := _read(_Pointer, path):
                sizes = pointer.sizes or {MANIFEST: path.with_name(MANIFEST).stat().st_size}
                published[pointer.url] = path.parent.relative_to(root).as_posix(), path, json.dumps(sizes)
    for url, (name, path, listed) in {**claims, **published}.items():
        under, _, suffix = url.rpartition(f"/{name}")
        row = {"location": name + suffix, "name": name, "written_under": under, "sizes": listed}
        workspace.database.insert(tables.remote_blobs, row | {"claimed": path.stat().st_mtime})


def _import_versions(workspace: Workspace) -> list[Version]:
    """Return the versions that their own run says were promoted."""
    promoted = []
    for name, registration in workspace.documents.all(Registration).items():
        run = Run(workspace, name)
        outcome, verdict = run.get(Outcome), run.get(Verdict)
        version = Version(
            registration.version, day_of_run(name), name, "refused", has_plan=bool(verdict and run.has(Plan))
        )
        if outcome and outcome.outcome != "promoted":
            version = replace(version, outcome=outcome.outcome, reason=outcome.reason)
        elif verdict:
            version = replace(version, outcome="passed" if verdict.passed else "refused", reason=verdict.reason)
        Versions(workspace).add(version)
        if outcome and outcome.outcome == "promoted":
            promoted.append(version)
    return sorted(promoted, key=lambda version: version.number)


def _import_releases(workspace: Workspace, promoted: list[Version]) -> None:
    releases = ReleaseLog(workspace)
    entries = {path: _read(Release, path) for path in sorted(workspace.root.glob("releases/" + "[0-9]" * 8 + ".json"))}
    listed = {release.run for release in entries.values() if release}
    unlisted = [version for version in promoted if version.run not in listed]
    for path, entry in entries.items():
        later = (other for at, other in entries.items() if at > path and other and not other.undone)
        if (release := entry or _stand_in(path, releases, unlisted, next(later, None))) and not release.undone:
            run = Run(workspace, release.run)
            if run.has(Plan) and run.has(Verdict):  # Its registration may have been damaged.
                Versions(workspace).add(Version(release.version, release.day, release.run, "passed"))
            releases.add(release, int(path.stem))
    Versions(workspace).pin_released()
    # Each run of that release corrected MLflow's tags, and writing thousands again would hold up a rollback.
    for version in releases.fallbacks(len(entries)):
        Versions(workspace).mark_mirrored(version)


def _stand_in(path: Path, releases: ReleaseLog, unlisted: list[Version], following: Release | None) -> Release | None:
    """Work out what a damaged entry was. If no run accounts for it, take the safe side: a rollback."""
    action: Action
    if unlisted:
        action, version = "release", unlisted.pop(0)
    elif target := _live_before(releases.workspace, following) or next(iter(releases.fallbacks(1)), None):
        action, version = "rollback", target
    else:
        return None
    return Release.of(version, action, "freshrank", f"its record, {path.name}, was damaged")


def _live_before(workspace: Workspace, release: Release | None) -> Version | None:
    """Return the version that the gate compared this release with, which was live until then."""
    if not (release and release.action == "release" and (plan := Run(workspace, release.run).get(Plan))):
        return None
    return Versions(workspace).get(plan.baseline.version) if plan.baseline else None
