"""Opens the snapshot and the joined tables that an export carries."""

from freshrank.history.bundle import TABLES, Bundle, JoinedTables
from freshrank.history.files import Stored
from freshrank.lifecycle.plan import Plan
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.state.logged_types import logged_types
from freshrank.state.snapshots import Snapshot
from freshrank.state.workspace import Workspace


def open_bundle(snapshot: Snapshot, workspace: Workspace, spec: Spec) -> Bundle:
    history, rows = (
        Stored.open(workspace.blobs[n].location) if n else None for n in (snapshot.history, snapshot.joined_tables)
    )
    joined = JoinedTables.read(rows.folder / TABLES) if rows else JoinedTables()
    return Bundle(Schema.of(spec), spec.serving.sent, history, joined, rows, logged_types(workspace, spec))


def bundle_of(workspace: Workspace, plan: Plan) -> Bundle:
    return open_bundle(Snapshot.of(plan), workspace, plan.spec)
