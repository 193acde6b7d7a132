"""Tells which copy of a joined table the servers had when a row was shown. Times are microseconds since 1970."""

from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from freshrank.history.clock import EPOCH, NEVER, Clock, micros
from freshrank.periods import Period
from freshrank.storage.documents import Value


class TableCopy(Value):
    path: str  # of its files; in the state, the name of its blob
    taken: int  # it knows nothing of later rows
    live: int  # when the schedule has the run or the refresh that carried it go live
    fingerprint: str = ""  # of the files that it was made from
    columns: list[str] = []


class Spell(NamedTuple):
    """The rows from `since` until the next spell are joined to one copy."""

    since: int
    copy: TableCopy

    @property
    def has_hindsight(self) -> bool:
        return self.copy.taken > self.since


# In this spell, rows get the newest copy of their own day.
_UNSERVED = Spell(NEVER, TableCopy(path="", taken=NEVER, live=NEVER))


def as_of_now(clock: Clock, fingerprint: str, cutoff: int, columns: Sequence[str] = ()) -> TableCopy:
    now = micros(datetime.now(UTC) - EPOCH)
    return TableCopy(path="", taken=now, live=_live(clock, cutoff), fingerprint=fingerprint, columns=list(columns))


def served_spells(clock: Clock, kept: Sequence[TableCopy], dates: Sequence[Period], current: TableCopy) -> list[Spell]:
    """A table has either dated copies, each of which gets its date for a path, or the `current` one."""
    dated = [TableCopy(path=date, taken=clock.end(date), live=_live(clock, clock.end(date))) for date in dates]
    first, *later = _spells([*kept, *(dated or [current])])
    return [_UNSERVED, Spell(clock.start(dates[0]), first.copy), *later] if dates else [first, *later]


def copies_by_time(
    clock: Clock, newest: Mapping[Period, str], served: Sequence[Spell], days: Collection[Period] | None
) -> Iterator[tuple[int, str, Spell]]:
    """Yield each time within `days` at which the newest copy or the served one changes, with those two."""
    periods, served = sorted(newest), served or [_UNSERVED]
    starts, live = [NEVER, *map(clock.start, periods[1:])], [spell.since for spell in served]
    times, spans = sorted({*starts, *live}), [(clock.start(day), clock.end(day)) for day in days or ()]
    for since, until in zip(times, [*times[1:], 2**62], strict=True):
        if days is None or any(since < end and start < until for start, end in spans):
            yield since, newest[periods[bisect_right(starts, since) - 1]], served[bisect_right(live, since) - 1]


def _live(clock: Clock, cutoff: int) -> int:
    return int(clock.live_at(np.array([cutoff]))[0])


def _spells(copies: Sequence[TableCopy]) -> list[Spell]:
    """A row gets the newest copy that was live at its time.

    Where runs came later than their schedule, as in a backfill, no copy may be that old. The row then gets the one that
    would have been live, or else the oldest.
    """
    oldest, spells = min(copies, key=lambda copy: (copy.live, -copy.taken)), list[Spell]()
    for time in sorted({NEVER, *(time for copy in copies for time in (copy.taken, copy.live))}):
        due = [copy for copy in copies if copy.live <= time]
        would_be = max(due, key=lambda copy: (copy.live, copy.taken), default=oldest)
        spell = Spell(time, max((c for c in due if c.taken <= time), key=lambda copy: copy.taken, default=would_be))
        if not spells or (spells[-1].copy, spells[-1].has_hindsight) != (spell.copy, spell.has_hindsight):
            spells.append(spell)
    return spells
