"""What is live: the log of releases, the challenger that is held, and the feature snapshots that both carry."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal, Self

from freshrank.lifecycle.plan import Plan
from freshrank.lifecycle.versions import Release, TakenOff, Version, displaced_by
from freshrank.logs.input_files import extraction_settings
from freshrank.periods import end_of
from freshrank.spec import Spec
from freshrank.state.database import Query
from freshrank.state.journal import Journal
from freshrank.state.runs import Blameless, Outcome, Run, Versions
from freshrank.state.tables import releases
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document, Json, digest, renamed

# The lease that a process holds while it changes what is live, or acts on the answer.
RELEASE_LEASE = "release"
PENDING = "pending"
NEWEST, FOR_THE_CHALLENGER, LIVE = "newest", "newest/challenger", "live"


class PendingRelease(Document):
    """It is stored as PENDING for as long as the servers' config is between two settled states."""

    KIND = "pending_release"

    change: Release | None  # None for a refresh, which is undone if its process dies


@dataclass(frozen=True)
class ReleaseLog:
    """Releases are numbered, because two machines' clocks may disagree."""

    workspace: Workspace

    @property
    def live(self) -> Release | None:
        return next(iter(self.newest(1).values()), None)

    def newest(self, count: int) -> dict[int, Release]:
        """Return the last releases by their numbers, oldest first."""
        return self._read(self.workspace.database.select(releases).order_by(releases.c.number.desc()).limit(count))

    def overrides(self) -> list[Release]:
        """Return every rollback, promotion and approval by a person, oldest first."""
        query = self.workspace.database.select(releases).where(
            releases.c.action.in_(["rollback", "promote", "approve"])
        )
        return list(self._read(query).values())

    def fallbacks(self, count: int) -> list[Version]:
        """Return the versions that were live before this one and have not been rolled back, the latest first."""
        return Versions(self.workspace).last_live(count + 1)[1:]

    def rollback_targets(self) -> list[Version]:
        return [version for version in self.fallbacks(10) if version.model != "removed"]

    def add(self, release: Release, number: int | None = None) -> None:
        """Record a release, and the outcomes that follow from it, in one transaction."""
        database, versions = self.workspace.database, Versions(self.workspace)
        with database.transaction():
            number = number or max(self.newest(1), default=0) + 1
            database.insert(releases, {"number": number, "action": release.action, "body": release.model_dump_json()})
            self._end_hold(release)
            for displaced in displaced_by(release, versions.once_live(since=release.day)):
                versions.record_outcome(displaced)
                if release.keeps_days:
                    self.workspace.documents.put(displaced.run, Blameless())
                else:
                    self.workspace.documents.delete(Blameless, displaced.run)
            live = Version(release.version, release.day, release.run, "promoted", release.explanation, number)
            versions.add(replace(live, has_plan=False))
            versions.record_outcome(live)

    def _end_hold(self, release: Release) -> None:
        """Any release ends a hold, since the challenger was judged against the model that is no longer live."""
        held = Versions(self.workspace).held()
        if held and held.number == release.version:
            end_hold(self.workspace, "promoted", release.explanation)
        elif release.action == "rollback":
            end_hold(self.workspace, "withdrawn", f"It was held when {release.by} rolled back the model before it.")
        else:
            end_hold(self.workspace, "archived", f"It was held, and version {release.version} went live instead.")

    def _read(self, query: Query) -> dict[int, Release]:
        rows = sorted(self.workspace.database.rows(query))
        where = f"of {self.workspace.name} in the state database"
        return {row.number: Release.parse(row.body, f"Release {row.number} {where}") for row in rows}


class Hold(Document):
    """Why a run's version was held. It stays on record after the hold has ended."""

    KIND = "hold"

    format: int = 2
    reason: str
    changes: list[str] = []  # what callers must change before it can go live
    in_doubt: bool = False  # whether the gate could not compare it with the live model, or judge all its scores
    challengers: list[int]  # of its canary: those of the same recipe that it has replaced in turn, and then itself

    @classmethod
    def upgrade(cls, content: Json) -> Json:
        return renamed(content, {"trial": "challengers"})


@dataclass(frozen=True)
class Challenger:
    """A version that has passed the gate, and is served beside the live one until it is decided on."""

    version: Version
    hold: Hold

    @property
    def number(self) -> int:
        return self.version.number


def challenger_of(workspace: Workspace) -> Challenger | None:
    version = Versions(workspace).held()
    return Challenger(version, Run(workspace, version.run).require(Hold)) if version else None


def begin_hold(workspace: Workspace, version: Version, hold: Hold) -> None:
    with workspace.transaction():
        if version.outcome != "held":
            end_hold(workspace, "archived", f"It was held, and version {version.number} took its place.")
        Versions(workspace).record_outcome(replace(version, outcome="held", reason=hold.reason))
        Run(workspace, version.run).put(hold)


def end_hold(workspace: Workspace, outcome: Literal["promoted", "archived", TakenOff], reason: str) -> None:
    """Give the challenger, if there is one, and its run their final outcome."""
    with workspace.transaction():
        if version := Versions(workspace).held():
            Versions(workspace).record_outcome(replace(version, outcome=outcome, reason=reason))
            Journal(workspace).record_outcome(Run(workspace, version.run), Outcome(outcome=outcome, reason=reason))


class Snapshot(Document):
    """Names the blobs that an export carries. The one that the last refresh made is stored as NEWEST.

    If the challenger has other features, the one that was made for it is stored as FOR_THE_CHALLENGER.
    """

    KIND = "snapshot"

    fits: str  # what `fit_of` gives for the specs that it suits
    cutoff: datetime
    history: str | None
    joined_tables: str | None

    @classmethod
    def of(cls, plan: Plan) -> Self:
        cutoff = plan.snapshot_cutoff or end_of(plan.day, plan.spec.logs.timezone)
        return cls(fits=fit_of(plan.spec), cutoff=cutoff, history=plan.snapshot, joined_tables=plan.joined_tables)

    @property
    def blobs(self) -> list[str]:
        return [name for name in (self.history, self.joined_tables) if name]


class Refresh(Document):
    """The last snapshot that was put behind live weights. It is stored as LIVE, and lapses with the next release.

    A challenger's is stored under the name of its run.
    """

    KIND = "refresh"

    release: int  # its number in the release log
    snapshot: Snapshot


def fit_of(spec: Spec) -> str:
    return digest(extraction_settings(spec), sorted(spec.serving.sent))


def live_snapshot(workspace: Workspace) -> Snapshot | None:
    """Return None if nothing is live, if the live model carries nothing, or if the record of its run is lost."""
    for number, release in ReleaseLog(workspace).newest(1).items():
        if (refresh := workspace.documents.get(Refresh, LIVE)) and refresh.release == number:
            return refresh.snapshot
        return _own_snapshot(Run(workspace, release.run))
    return None


def challenger_snapshot(workspace: Workspace) -> Snapshot | None:
    if (held := Versions(workspace).held()) is None:
        return None
    refresh = (run := Run(workspace, held.run)).get(Refresh)
    return refresh.snapshot if refresh else _own_snapshot(run)


def served_since_live_version(workspace: Workspace) -> list[Snapshot]:
    """List the stored snapshots of the last refresh, and of the versions that the live one has displaced."""
    live, refresh = ReleaseLog(workspace).live, workspace.documents.get(Refresh, LIVE)
    runs = [Run(workspace, version.run) for version in Versions(workspace).once_live(since=live.day)] if live else []
    known = filter(None, [refresh.snapshot if refresh else None, *map(_own_snapshot, runs)])
    return [snapshot for snapshot in known if all(workspace.blobs[name].exists() for name in snapshot.blobs)]


def can_be_refreshed(workspace: Workspace) -> bool:
    return bool(ReleaseLog(workspace).live and (live_snapshot(workspace) or challenger_snapshot(workspace)))


def _own_snapshot(run: Run) -> Snapshot | None:
    return snapshot if run.has(Plan) and (snapshot := Snapshot.of(run.brief_plan)).blobs else None
