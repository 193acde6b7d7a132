"""Tells which snapshot, and which copy of a joined table, the servers had when a row was shown.

Times are microseconds since 1970.
"""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple, Self
from zoneinfo import ZoneInfo

import numpy as np
from croniter import croniter

from freshrank.logs.times import DAY_MICROS, Micros
from freshrank.periods import Period, end_of, periods_between, start_of
from freshrank.spec import Schedule, Spec
from freshrank.spec.common import length_of
from freshrank.storage.documents import Value

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MINUTE, HOUR = 60_000_000, 3_600_000_000
# The cutoff of the empty snapshot, in 1900.
NEVER = -25_567 * DAY_MICROS
# How far outside its period a row's time may be. A row that is earlier gets no history, and a later one is not counted.
SLACK = DAY_MICROS
# The start of 2026, after which no clocks change for two months.
_SOME_DAY = 20_454 * DAY_MICROS
REFRESH_LAG = "15m"
# Hourly runs have to keep up, so they are taken to end within this unless the spec gives a window of its own.
HOURLY_WINDOW = "50m"


def micros(length: str | timedelta) -> int:
    return (length_of(length) if isinstance(length, str) else length) // timedelta(microseconds=1)


def moment(time: int) -> datetime:
    return EPOCH + timedelta(microseconds=time)


@dataclass(frozen=True)
class Clock:
    """Snapshots are cut at the start of each period, and then after every `step` within it."""

    timezone: str
    hourly: bool
    step: int | None
    cron: str | None  # when a snapshot is begun; None if that is at its cutoff
    wait: int  # from then until it is live
    grain: int  # divides every cutoff and every window, so rows within one grain need not be told apart

    @classmethod
    def of(cls, spec: Spec) -> Self:
        logs, features = spec.logs, spec.features
        lag, window = features.refresh_lag or (features.refresh and REFRESH_LAG), spec.schedule.window
        window = HOURLY_WINDOW if logs.hourly and window == Schedule().window else window
        windows = [window for counter in features.counters.values() for window in counter.windows]
        # Every time zone's offset is a multiple of a quarter of an hour.
        grain = math.gcd(*map(micros, ["15m", features.refresh or "15m", *windows]))
        step = micros(features.refresh) if features.refresh else None
        wait = micros(logs.delay) + micros(lag or window)
        return cls(logs.timezone, logs.hourly, step, None if lag else spec.cron, wait, grain)

    @property
    def lag(self) -> int:
        """Return the longest time from a cutoff until its snapshot, or a later one, is live."""
        cutoffs, live = _timetable(self, _SOME_DAY, _SOME_DAY + (8 if self.hourly else 60) * DAY_MICROS)
        return int((live - cutoffs).max())

    def live_at(self, cutoffs: Micros) -> Micros:
        """Return when the snapshot of each of these rising cutoffs, or a later one, is live."""
        starts = cutoffs.tolist()
        for at, cutoff in enumerate(starts if self.cron else ()):
            if at and starts[at - 1] >= cutoff:
                starts[at] = starts[at - 1]
            else:
                just_before = moment(cutoff - MINUTE).astimezone(ZoneInfo(self.timezone))
                starts[at] = micros(croniter(self.cron or "", just_before).get_next(datetime) - EPOCH)
        return np.array(starts, np.int64) + self.wait

    def start(self, period: Period) -> int:
        return micros(start_of(period, self.timezone) - EPOCH)

    def end(self, period: Period) -> int:
        return micros(end_of(period, self.timezone) - EPOCH)

    def period_of(self, time: int) -> Period:
        local = moment(time).astimezone(ZoneInfo(self.timezone))
        return local.isoformat()[: 13 if self.hourly else 10]

    def last_cutoff(self, time: int) -> int:
        """Return the last cutoff that is not after this time."""
        grid = _grid(self, time, time)
        return int(grid[grid <= time][-1])

    def next_cutoff(self, time: int) -> int:
        grid = _grid(self, time, time)
        return int(grid[grid > time][0])

    def cutoffs_for(self, period: Period, times: Micros) -> Micros:
        """Return the cutoff of the snapshot that each of a period's rows sees."""
        earliest, latest = self.start(period) - SLACK, self.end(period) - 1
        cutoffs, live = _timetable(self, earliest - self.lag, latest)
        at = np.searchsorted(live, np.clip(times, earliest, latest), "right") - 1
        return np.where((times >= earliest) & (at >= 0), cutoffs[at], NEVER)

    def earliest_cutoff_for(self, period: Period, first_time: int = NEVER) -> int:
        """Return the oldest cutoff that the period's rows need, if none of them is before `first_time`."""
        return int(self.cutoffs_for(period, np.array([max(first_time, self.start(period) - SLACK)]))[0])


@lru_cache(256)
def _timetable(clock: Clock, first: int, last: int) -> tuple[Micros, Micros]:
    """List the cutoffs from before `first` until after `last`, and when each is live."""
    return (cutoffs := _grid(clock, first, last)), clock.live_at(cutoffs)


@lru_cache(256)
def _grid(clock: Clock, first: int, last: int) -> Micros:
    """List the cutoffs from before `first` until after `last`."""
    periods = periods_between(clock.period_of(first - 2 * HOUR), clock.period_of(last + 2 * DAY_MICROS), clock.hourly)
    spans = [(clock.start(period), clock.end(period)) for period in periods]
    return np.unique(np.concatenate([np.arange(*span, clock.step or 2 * DAY_MICROS) for span in spans]))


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
