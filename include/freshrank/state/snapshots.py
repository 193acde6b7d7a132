"""Which snapshot of the counters, sequences and joined tables is live, and which is the newest."""

from datetime import datetime
from typing import Self

from freshrank.lifecycle.plan import Plan
from freshrank.logs.input_files import extraction_settings
from freshrank.periods import end_of
from freshrank.spec import Spec
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run, Versions
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document, digest

NEWEST, FOR_THE_CHALLENGER, LIVE = "newest", "newest/challenger", "live"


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
