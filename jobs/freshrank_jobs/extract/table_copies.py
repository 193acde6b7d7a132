"""Finds the copies of a joined table that a run's rows were served with, and keeps the one that it will serve."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from freshrank.history.clock import EPOCH, NEVER, Clock, micros
from freshrank.history.copies import Spell, TableCopy, spells
from freshrank.logs.sources import Listing, days_on_disk, list_files, list_snapshots
from freshrank.periods import Period
from freshrank.spec import Spec
from freshrank.spec.logs import DAY, Join, Table
from freshrank.state.table_copies import keep_copy
from freshrank.state.workspace import Workspace
from freshrank_jobs.extract.inventory import Inventory
from freshrank_jobs.extract.reading import BOOKKEEPING, Reader


@dataclass(frozen=True)
class ServedCopies:
    """Each list has an entry for each spell. A path is empty where rows get the copy of their own day."""

    reader: Reader  # its `days` are the paths
    times: list[int]
    paths: list[str]
    hindsight: list[bool]

    @classmethod
    def of(
        cls,
        spec: Spec,
        join: Join,
        inventory: Inventory,
        own: Reader,
        newest: Listing,
        kept: Sequence[TableCopy],
        day: Period,
        days: Collection[Period] | None,
    ) -> "ServedCopies":
        """`own` reads the copies of the rows' own days, and `days` has those, if they are known."""
        clock, dates = Clock.of(spec), [date for date in days_on_disk(join) if date[:10] <= day[:10]]
        ends = {date: clock.end(date) for date in dates}
        dated = {date: TableCopy(path=date, taken=end, live=_live(clock, end)) for date, end in ends.items()}
        found = spells([*kept, *(dated.values() or [_as_of_now(clock, newest, clock.end(day))])])
        if dates:  # Rows from before the first copy's own period get none.
            none = TableCopy(path="", taken=NEVER, live=NEVER)
            found = [Spell(NEVER, none), Spell(clock.start(dates[0]), found[0].copy), *found[1:]]
        stops = [*(spell.since for spell in found[1:]), 2**62]
        found = [
            spell
            for spell, stop in zip(found, stops, strict=True)
            if days is None or any(spell.since < clock.end(each) and clock.start(each) < stop for each in days)
        ]
        listings = list_snapshots(join, {spell.copy.path for spell in found} & dated.keys()) if dated else {}
        others = {s.copy.path for s in found if s.copy.fingerprint not in ("", newest.fingerprint)}
        stored = {path: listing for path in others if (listing := list_files(path)).files}
        listings = {date: each for date, each in listings.items() if {each.path} != set(own.days)}
        names = {date: listing.path for date, listing in listings.items()} | {path: path for path in stored}
        first = inventory.reader(join, {listing.path: listing for listing in listings.values()})
        second = inventory.reader(Table(path=join.path, format="parquet"), stored)
        return cls(
            Reader([*first.parts, *second.parts], [*first.days, *second.days]),
            times=[NEVER, *(spell.since for spell in found[1:])],
            paths=[names.get(spell.copy.path, "") for spell in found],
            hindsight=[spell.has_hindsight or spell.copy.path in others - stored.keys() for spell in found],
        )


def keep_newest(workspace: Workspace, spec: Spec, join: Join, reader: Reader, newest: Listing, cutoff: int) -> None:
    """Keep the table as an export carries it. A dated copy whose period has ended stays where it is."""
    clock = Clock.of(spec)
    if DAY in join.path:
        ended = list_snapshots(join, [date for date in days_on_disk(join) if clock.end(date) <= cutoff][-1:])
        if any(listing.path == newest.path for listing in ended.values()):
            return
    columns = sorted({name for part in reader.parts for name in part.sources})
    copy = _as_of_now(clock, newest, cutoff).model_copy(update={"columns": columns})
    keep_copy(workspace, join, copy, newest.size, partial(_write, reader))


def _as_of_now(clock: Clock, listing: Listing, cutoff: int) -> TableCopy:
    now = micros(datetime.now(UTC) - EPOCH)
    return TableCopy(path="", taken=now, live=_live(clock, cutoff), fingerprint=listing.fingerprint)


def _live(clock: Clock, cutoff: int) -> int:
    return int(clock.live_at(np.array([cutoff]))[0])


def _write(reader: Reader, folder: Path) -> None:
    for number, (_, rows) in enumerate(reader.read(range(len(reader.parts)))):
        kept = rows.select([name for name in rows.column_names if name not in BOOKKEEPING])
        pq.write_table(kept, folder / f"{number:05}.parquet")
