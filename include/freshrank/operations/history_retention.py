"""Chooses the events, snapshots and joined tables that nothing needs any more."""

from collections.abc import Collection, Iterator

from freshrank.history.chain import Deliveries, events_name
from freshrank.history.clock import Clock, micros
from freshrank.history.memories import reach_of
from freshrank.logs.input_files import extraction_settings
from freshrank.periods import Period, shifted
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.state.blobs import Blob
from freshrank.state.snapshots import FOR_THE_CHALLENGER, NEWEST, Snapshot, challenger_snapshot, live_snapshot
from freshrank.state.workspace import Workspace


def unneeded_history(
    workspace: Workspace, specs: Collection[Spec], first: Period, named: Collection[str], oldest: float, given_up: float
) -> list[Blob]:
    """`specs` are those in use, `first` is the newest run's oldest day, and `named` has the blobs that runs still need.

    What runs have made of whole days stays until `oldest`, so that a corrected day can be counted on from the one
    before. What hourly runs and refreshes have made in between goes at `given_up`.
    """
    documents = workspace.documents
    theirs = challenger_snapshot(workspace)
    made = [documents.get(Snapshot, NEWEST), theirs and documents.get(Snapshot, FOR_THE_CHALLENGER)]
    in_use = filter(None, [live_snapshot(workspace), theirs, *made])
    needed, ledgers = {*named, *(name for each in in_use for name in each.blobs)}, documents.all(Deliveries)
    of_runs = {events_name(*entry) for ledger in ledgers.values() for entry in ledger.periods.items()}
    found = {
        blob: written
        for pattern in ("events/*/*", "snapshots/*/*", "tables/*")
        for blob, written in workspace.blobs.find(pattern).items()
    }
    snapshots = [blob.name for blob in found if blob.name.startswith("snapshots/")]
    for spec in specs:
        if ledger := ledgers.get(extraction_settings(spec)):
            needed.update(_needed_by(spec, first, ledger.periods, snapshots))

    def lasts(name: str) -> bool:
        kind, day, *own = name.split("/")
        return name in of_runs or (kind == "snapshots" and day[10:] in ("", "T23") and "-" not in own[0])

    return [
        blob
        for blob, written in found.items()
        if blob.name not in needed and written < (oldest if lasts(blob.name) else given_up)
    ]


def _needed_by(spec: Spec, first: Period, deliveries: dict[Period, str], snapshots: list[str]) -> Iterator[str]:
    """Yield the events that the next run needs to correct any day that it reads, and the snapshots to go on from."""
    clock, following = Clock.of(spec), shifted(max(deliveries), 1)
    reach = clock.start(min(first, following)) - reach_of(Schema.of(spec), clock)
    yield from (events_name(day, own) for day, own in deliveries.items() if clock.end(day) > reach)
    earliest = clock.earliest_cutoff_for(following) - micros("1d")
    yield from (name for name in snapshots if name.count("-") == 2 and clock.end(name.split("/")[1]) >= earliest)
