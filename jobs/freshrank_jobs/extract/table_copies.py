"""Tells which copy of a joined table a row gets, and keeps the copy that a run will serve."""

from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from freshrank.history.clock import EPOCH, NEVER, Clock, micros
from freshrank.history.copies import Spell, TableCopy, spells
from freshrank.logs.listing import Listing
from freshrank.logs.source import Source
from freshrank.periods import Period
from freshrank.spec import Spec
from freshrank.spec.logs import DAY, Join, Table
from freshrank.state.table_copies import keep_copy
from freshrank.state.workspace import Workspace
from freshrank_jobs.extract.carried import JoinUse
from freshrank_jobs.extract.inventory import Inventory
from freshrank_jobs.extract.reading import BOOKKEEPING, Reader

# Where this is served, rows get the newest copy of their own day.
_NEWEST = TableCopy(path="", taken=NEVER, live=NEVER)


class TableFiles(NamedTuple):
    """The newest copy of a joined table for each period."""

    reader: Reader  # its `days` are the paths
    paths: Mapping[Period, str]

    def copy(self, path: str) -> Reader:
        return self.reader.only([at for at, day in enumerate(self.reader.days) if day == path])


class Choice(NamedTuple):
    """The numbers of the copies that rows get, from `since` until the next choice."""

    since: int
    newest: int
    served: int
    has_hindsight: bool  # the served copy is younger than the rows


class Timeline(NamedTuple):
    join: Join
    use: JoinUse
    columns: Sequence[str]  # those that the join adds
    choices: Sequence[Choice]
    copies: Sequence[Reader]


def served_spells(
    source: Source, clock: Clock, join: Join, day: Period, newest: Listing, kept: Sequence[TableCopy]
) -> list[Spell]:
    """Say which copy the servers had at each time. A dated copy has its date in place of a path."""
    ends = {date: clock.end(date) for date in source.periods(join) if date[:10] <= day[:10]}
    dated = [TableCopy(path=date, taken=end, live=_live(clock, end)) for date, end in ends.items()]
    first, *later = spells([*kept, *(dated or [_as_of_now(clock, newest, clock.end(day))])])
    # Rows from before the first dated copy's own period get none.
    start = [Spell(NEVER, _NEWEST), Spell(clock.start(dated[0].path), first.copy)] if dated else [first]
    return [*start, *later]


def chosen_copies(
    source: Source,
    clock: Clock,
    join: Join,
    files: TableFiles,
    served: Sequence[Spell],
    days: Collection[Period] | None,
    fingerprint: str,
    inventory: Inventory,
) -> tuple[list[Choice], list[Reader]]:
    """Open the copies that the rows of `days` need. `fingerprint` is that of the run's own copy."""
    periods, served = sorted(files.paths), served or [Spell(NEVER, _NEWEST)]
    starts, live = [NEVER, *map(clock.start, periods[1:])], [spell.since for spell in served]
    times, copies, choices = sorted({*starts, *live}), dict[str, Reader](), list[Choice]()
    for since, until in zip(times, [*times[1:], 2**62], strict=True):
        if days is not None and not any(since < clock.end(day) and clock.start(day) < until for day in days):
            continue
        newest, spell = files.paths[periods[bisect_right(starts, since) - 1]], served[bisect_right(live, since) - 1]
        copies.setdefault(newest, files.copy(newest))
        path, is_lost = newest, False
        if spell.copy.path and spell.copy.fingerprint != fingerprint:
            is_kept, name = bool(spell.copy.fingerprint), spell.copy.path
            listing = source.lister.listing(name) if is_kept else source.copies(join, [name])[name]
            is_lost = is_kept and not listing.files
            path, table = newest if is_lost else listing.path, Table(path=join.path, format="parquet")
            if path not in copies:
                copies[path] = inventory.reader(table if is_kept else join, {path: listing})
        choices.append(Choice(since, *map(list(copies).index, (newest, path)), spell.has_hindsight or is_lost))
    return [next(same) for _, same in groupby(choices, lambda choice: choice[1:])], list(copies.values())


def keep_newest(
    workspace: Workspace, spec: Spec, source: Source, join: Join, reader: Reader, newest: Listing, cutoff: int
) -> None:
    """Keep the table as an export carries it. A dated copy whose period has ended stays where it is."""
    clock = Clock.of(spec)
    if DAY in join.path:
        ended = source.copies(join, [date for date in source.periods(join) if clock.end(date) <= cutoff][-1:])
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
