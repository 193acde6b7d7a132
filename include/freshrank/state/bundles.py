"""What an export carries besides weights: a feature snapshot, joined tables, and the types of the logged inputs."""

from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

import pyarrow as pa

from freshrank.data_checks import Profile
from freshrank.history.bundle import TABLES, Bundle, JoinedTables
from freshrank.history.clock import TableCopy
from freshrank.history.events import Stored
from freshrank.lifecycle.plan import Plan
from freshrank.logs.input_files import extraction_settings
from freshrank.logs.parts import Part
from freshrank.logs.times import DAY_MICROS
from freshrank.logs.values import type_name
from freshrank.periods import Period
from freshrank.records.interface import LoggedTypes
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.spec.features import REQUEST_TIME
from freshrank.spec.logs import Join
from freshrank.state.datasets import RECENT_DAYS
from freshrank.state.releases import Snapshot
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document, digest

# A copy is kept for so long after a newer one was taken.
KEPT_DAYS = 35
# A table that changes with every refresh is copied only so often that a day's copies take about this much.
BYTES_A_DAY = 1 << 30


def open_bundle(snapshot: Snapshot, workspace: Workspace, spec: Spec) -> Bundle:
    history, rows = (
        Stored.open(workspace.blobs[n].location) if n else None for n in (snapshot.history, snapshot.joined_tables)
    )
    joined = JoinedTables.read(rows.folder / TABLES) if rows else JoinedTables()
    return Bundle(Schema.of(spec), spec.serving.sent, history, joined, rows, logged_types(workspace, spec))


def bundle_of(workspace: Workspace, plan: Plan) -> Bundle:
    return open_bundle(Snapshot.of(plan), workspace, plan.spec)


def record_types(workspace: Workspace, spec: Spec, parts: Iterable[Part]) -> None:
    """`parts` are those of the logs, the newest day's first, and then those of the joined tables."""
    logs, stored = spec.logs, dict[str, pa.DataType]()
    for part in parts:
        for name, source in part.sources.items():
            if name not in stored and name not in logs.derive and source.type != pa.null():
                stored[name] = source.renamed if source.renamed and not source.steps else source.type
    sources = {name: name for name in (*spec.features.columns, *(key for join in logs.joins for key in join.keys))}
    sources |= {spec.group: spec.group} if spec.group else {}
    sources |= {"item": logs.expand.shown} if logs.expand else {}
    sources |= {name: sources[sequence.of] for name, sequence in spec.features.sequences.items() if sequence.by}
    sources |= {REQUEST_TIME: logs.time} if logs.time and spec.features.time else {}
    names = {column: type_name(stored[source], logs.timezone) for column, source in sources.items() if source in stored}
    types = {column: name for column, name in names.items() if name}
    workspace.documents.put(extraction_settings(spec), LoggedTypes.of(spec, types))


def logged_types(workspace: Workspace, spec: Spec) -> LoggedTypes:
    return workspace.documents.get(LoggedTypes, extraction_settings(spec)) or LoggedTypes.of(spec, {})


class KeptCopies(Document):
    """Those of the table whose path this is named after, in the order in which they were taken."""

    KIND = "table_copies"

    copies: list[TableCopy] = []


class JoinedProfile(Document):
    """What a day's rows would have got from the tables that its run carries. It is named by settings and day."""

    KIND = "joined_profile"

    profile: Profile


def recent_profiles(workspace: Workspace, settings: str, day: Period) -> list[Profile]:
    """For an hour, they are of the same hour."""
    name = _profile_name(settings, day)
    earlier = workspace.documents.descending(JoinedProfile, name.removesuffix(day), before=name)
    return [joined.profile for _, joined in islice(earlier, RECENT_DAYS)]


def record_profile(workspace: Workspace, settings: str, day: Period, profile: Profile, replace: bool) -> None:
    if replace or not workspace.documents.has(JoinedProfile, _profile_name(settings, day)):
        workspace.documents.put(_profile_name(settings, day), JoinedProfile(profile=profile))


def kept_copies(workspace: Workspace, join: Join) -> list[TableCopy]:
    """Each has the path at which its files can be listed."""
    return [copy.model_copy(update={"path": str(workspace.blobs[copy.path])}) for copy in _recorded(workspace, join)]


def keep_copy(workspace: Workspace, join: Join, copy: TableCopy, size: int, write: Callable[[Path], None]) -> None:
    """Have `write` fill a folder with the table, unless the last copy will do, and let go of the oldest."""
    for last in _recorded(workspace, join)[-1:]:
        is_early = 0 < copy.live - last.live < min(size / BYTES_A_DAY, 0.9) * DAY_MICROS
        is_same = is_early or last.fingerprint == copy.fingerprint
        if is_same and set(copy.columns) <= set(last.columns) and workspace.blobs[last.path].exists():
            return
    blob = workspace.blobs[f"copies/{digest(join.path)}/{digest(copy.fingerprint, copy.columns, copy.live)}"]
    with blob.staged() as folder:
        write(folder)
    with workspace.transaction():
        copies = [kept for kept in _recorded(workspace, join) if kept.path != blob.name]
        copies.append(copy.model_copy(update={"path": blob.name}))
        expired = sum(kept.taken < copy.taken - KEPT_DAYS * DAY_MICROS for kept in copies[1:])
        workspace.documents.put(digest(join.path), KeptCopies(copies=copies[expired:]))
    for old in copies[:expired]:
        workspace.blobs[old.path].discard()


def _recorded(workspace: Workspace, join: Join) -> list[TableCopy]:
    return (workspace.documents.get(KeptCopies, digest(join.path)) or KeptCopies()).copies


def _profile_name(settings: str, day: Period) -> str:
    return f"{settings}/{day[10:]}/{day}"
