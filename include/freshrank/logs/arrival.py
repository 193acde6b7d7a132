"""Tells whether all of a period's logs have arrived, by comparing them with those of the days before.

What is missing may never come, because nothing happened then. So a gap is accepted once the writer has had time to
fill it. A gap at the period's end looks like a writer that has stopped, and is accepted only once later logs exist.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

from freshrank.logs.listing import files_under
from freshrank.logs.sources import QUIET_TIME, Listing, days_on_disk, label_span, labels_until, list_periods, own_part
from freshrank.periods import Period, end_of, is_hour, shifted
from freshrank.spec.logs import DAY, Logs, Table
from freshrank.storage.location import Location, locate

if TYPE_CHECKING:
    from freshrank.logs.row_times import RowTimes

EARLIER_DAYS, SLOTS = 7, 24
# How long a gap is waited for, in a day and in an hour.
PATIENCE, HOURLY_PATIENCE = timedelta(hours=3), timedelta(minutes=15)
# A run by hand takes a period that ended this long ago with the rows that it has, as the last day of a data set.
LONG_AGO = timedelta(days=3)
# A slot is a gap if it usually has this many times more rows. Gaps that usually hold few rows in all are chance.
THINNER, FEW_ROWS = 10, 20
# Late events trickle in for hours. Up to this share of a period may be that new.
TRICKLE = 0.01
_BEHIND = "Nothing has been written to {} since the period ended and its last labels were due."
_HOUR_FOLDER = re.compile(r"(?:/(?:h|hr|hour)=|\d/(?=\d\d/)|-\d\dT)([01]?\d|2[0-3])(?!\d)", re.IGNORECASE)
_HOUR_IN_NAME = re.compile(r"\d{4}-?\d\d-?\d\d[_-]?([01]\d|2[0-3])(?!\d)[^/]*$")

K = TypeVar("K")


def has_arrived(logs: Logs, day: Period, now: datetime) -> bool:
    return not shortfall(logs, day, now)


def shortfall(logs: Logs, day: Period, now: datetime, by_hand: bool = False) -> str | None:
    """Say why the period's logs and late labels are not complete. A run `by_hand` does not wait for quiet files."""
    if not (logs.time or logs.in_day_files) and by_hand:
        return None  # Such a log is whichever day is run.
    if now < (until := labels_until(logs, day)):
        return f"They cannot be complete before {until.astimezone(UTC):%Y-%m-%d %H:%M} UTC."
    own = _Delivery(logs, logs, day, now, by_hand)
    return (own.shortfall() if logs.path else None) or next(filter(None, _shortfalls_of_tables(own, until)), None)


def _shortfalls_of_tables(main: "_Delivery", until: datetime) -> Iterator[str | None]:
    logs = main.logs
    dated = [table for table in logs.tables.values() if DAY in table.path]
    for table in dated:
        for period in label_span(logs, table.path, main.period):
            own = replace(main, table=table, period=period)
            if own.end > until:
                is_behind = own.listing.modified < until.timestamp() and not (main.by_hand or own.is_overtaken)
                yield _BEHIND.format(own.listing.path) if is_behind or not own.listing.files else None
            elif own.listing.files or not (is_hour(period) and own.is_overtaken and main.now >= until + main.patience):
                yield own.shortfall()
    if logs.label_delay and logs.tables and not dated and not main.by_hand:
        # The labels are in the table that is written most often. One that the period left untouched holds none.
        newest = max((replace(main, table=table).listing for table in logs.tables.values()), key=lambda at: at.modified)
        if end_of(shifted(main.period, -1), logs.timezone).timestamp() <= newest.modified < until.timestamp():
            yield _BEHIND.format(newest.path)


class _Gap(NamedTuple):
    lacking: str
    is_at_end: bool = False


@dataclass(frozen=True)
class _Delivery:
    """What one table, or the logs themselves, hold for one period."""

    logs: Logs
    table: Table
    period: Period
    now: datetime
    by_hand: bool

    def shortfall(self) -> str | None:
        path = self.listing.path
        if not self.listing.files:
            return f"No data file is at {path}."
        if any((folder / "_temporary").exists() for folder in self._folders):
            return f"{path} is still being written: it has a `_temporary` folder."
        if not self.by_hand and self._is_being_written():
            return f"{path} is still being written."
        if not (self.by_hand or self._is_dated or self._is_written_since_the_end()):
            return _BEHIND.format(path)
        gaps = filter(None, [None if self._marked_at else self._missing_time(), self._missing_folder()])
        if not (gap := next((gap for gap in gaps if not self._is_final(gap)), None)):
            return None
        can_be_marked = self._folders and not self.listing.snapshot and not self._marked_at
        return f"{path} lacks {gap.lacking}." + " If it is complete, put a `_SUCCESS` file in it." * bool(can_be_marked)

    @cached_property
    def listing(self) -> Listing:
        return list_periods(self.table.path, [self.period])

    @property
    def end(self) -> datetime:
        return end_of(self.period, self.logs.timezone)

    @property
    def patience(self) -> timedelta:
        return HOURLY_PATIENCE if is_hour(self.period) else PATIENCE

    @cached_property
    def is_overtaken(self) -> bool:
        """Say whether the writer has gone on to later periods. One row from just after the end does not show that."""
        if self._is_dated:
            return max(days_on_disk(self.table), default="") > self.period
        return bool(self._rows and max(self._rows.slots) >= SLOTS + PATIENCE // timedelta(hours=1))

    def _is_final(self, gap: _Gap) -> bool:
        if not self._is_dated and self.is_overtaken:
            return True
        return not self._bytes_within(self.patience) and (not gap.is_at_end or self.is_overtaken)

    def _is_being_written(self) -> bool:
        if self._marked_at >= self.listing.modified or not (recent := self._bytes_within(QUIET_TIME)):
            return False
        if self._is_dated:
            return recent > TRICKLE * self.listing.size or not self.is_overtaken
        if not self._rows:  # A log that is never quiet must not wait for ever.
            return not self.logs.time or self.now < labels_until(self.logs, self.period) + self.patience
        rows = sum(self._rows.slots[slot] for slot in range(SLOTS))
        return self.now < labels_until(self.logs, self.period) + QUIET_TIME or self._rows.arriving > TRICKLE * rows

    def _is_written_since_the_end(self) -> bool:
        """A log that is usually idle in the last hour of the day need not be."""
        if self.listing.modified >= labels_until(self.logs, self.period).timestamp():
            return True
        return not self.logs.label_delay and max(self._usual_slots(), default=SLOTS) < SLOTS - 1

    def _bytes_within(self, span: timedelta) -> int:
        since = (self.now - span).timestamp()
        return sum(size for file, size in self.listing.sizes.items() if self.listing.written(file) > since)

    def _missing_folder(self) -> _Gap | None:
        """Find a folder that other days have, such as a region's. A marker vouches for those below it."""
        if not self._is_dated or (self._marked_at and self.listing.depth >= self._depth) or len(self._earlier) < 2:
            return None
        depth = self._depth if self._marked_at else None
        usual = _usual([Counter(earlier._folder_names(depth)) for earlier in self._earlier])
        missing = usual.keys() - self._folder_names(depth, every_hour=True)
        return _Gap(f"{min(missing)}, which other days have") if missing else None

    def _missing_time(self) -> _Gap | None:
        """Find the hours that are missing: by the rows' times, by the names of files, or by when they were written."""
        if self.by_hand and self.now > self.end + LONG_AGO and not self._hours(_HOUR_FOLDER):
            return None
        rows, usual = self._rows, self._usual_slots()
        if rows and rows.is_whole and usual:
            return self._thin(rows.slots, usual, FEW_ROWS)
        if hours := self._hours(_HOUR_FOLDER):
            others = [earlier._hours(_HOUR_FOLDER) for earlier in self._earlier]
            return self._thin(hours, _usual(others) or dict.fromkeys(range(SLOTS), 1), 1)
        if len(named := _usual([earlier._hours(_HOUR_IN_NAME) for earlier in self._earlier])) > SLOTS / 2:
            return self._thin(self._hours(_HOUR_IN_NAME), named, 1)
        if rows and (rows.is_whole or not self._is_dated) and all(other._rows for other in self._earlier[:1]):
            return self._early_end(rows)
        return None if self.by_hand or not self._is_dated else self._early_last_write()

    def _thin(self, own: Counter[int], usual: Mapping[int, float], least: int) -> _Gap | None:
        start, zone = datetime.fromisoformat(self.period), ZoneInfo(self.logs.timezone)
        width = (datetime.fromisoformat(shifted(self.period, 1)) - start) / SLOTS
        times = {slot: (start + slot * width).replace(tzinfo=zone) for slot in usual}
        # The hour that the clocks skip is no gap, and nor is a day that is quiet throughout.
        slots = [slot for slot, time in times.items() if time.astimezone(UTC).astimezone(zone).hour == time.hour]
        filled = [slot for slot in slots if own[slot]]
        scale = min(sum(own[slot] for slot in filled) / sum(usual[slot] for slot in filled), 1) if filled else 1
        gaps = sorted(slot for slot in slots if scale * usual[slot] > THINNER * own[slot])
        if scale * sum(usual[slot] for slot in gaps) < least and (not gaps or any(own[slot] for slot in range(SLOTS))):
            return None
        spans = f"{start + gaps[0] * width:%H:%M} and {start + (gaps[-1] + 1) * width:%H:%M}"
        return _Gap(f"rows of {self.period} between {spans}", gaps[-1] == max(usual))

    def _early_end(self, rows: "RowTimes") -> _Gap | None:
        """With no usual hours to go by, expect rows up to the end. Of a large log, only the newest have been read."""
        total = sum(count for slot, count in rows.slots.items() if slot >= 0)
        if not rows.is_whole:
            newest = sum(count for slot, count in rows.slots.items() if slot >= SLOTS - 1)
            return None if newest * SLOTS * THINNER > total else _Gap(f"the last rows of {self.period}", True)
        mean = sum(rows.slots[slot] for slot in range(SLOTS)) / SLOTS
        last = max((slot for slot in range(SLOTS) if rows.slots[slot] * THINNER > mean), default=-1)
        is_sparse = mean and (self._earlier or min(rows.slots) < 0)  # The earlier days have no usual hours.
        expected = dict.fromkeys(range(last + 1, SLOTS), mean if is_sparse else max(mean, FEW_ROWS / 5))
        return self._thin(Counter({last: 1}), expected, FEW_ROWS)

    def _early_last_write(self) -> _Gap | None:
        def lead(delivery: _Delivery) -> float:
            return max(delivery.end.timestamp() - delivery.listing.modified, 0)

        leads = sorted(map(lead, self._earlier), reverse=True) or [0]
        is_early = lead(self) > leads[len(leads) // 4] + (self.patience / 3).total_seconds()
        return _Gap(f"any write from near the end of {self.period}", True) if is_early else None

    def _usual_slots(self) -> dict[int, int]:
        if not (self._rows and self._rows.is_whole):
            return {}
        if self._is_dated:
            from freshrank.logs.row_times import READ_BYTES

            is_small = self.listing.size * (EARLIER_DAYS + 1) <= READ_BYTES
            earlier = self._earlier if is_small else [*self._earlier[:1], *self._earlier[1:][-1:]]
            days = [other._rows.slots for other in earlier if other._rows and other._rows.is_whole]
        else:
            slots, ago = self._rows.slots, range(1, EARLIER_DAYS + 1)
            days = [+Counter({slot: slots[slot - SLOTS * back] for slot in range(SLOTS)}) for back in ago]
        return _usual(list(filter(None, days)))

    @cached_property
    def _rows(self) -> "RowTimes | None":
        from freshrank.logs.row_times import READ_BYTES, row_times  # Airflow loads this module without Arrow.

        if not self._is_dated:
            since = (self.end - timedelta(days=EARLIER_DAYS + 1)).timestamp()
            recent = self.listing.only(file for file in self.listing.files if self.listing.written(file) >= since)
            return row_times(self.logs, recent, self.period, self.now)
        is_small = self.table is self.logs and self.listing.size <= READ_BYTES
        return row_times(self.logs, self.listing, self.period, self.now) if is_small else None

    @cached_property
    def _earlier(self) -> list["_Delivery"]:
        steps = range(1, EARLIER_DAYS + 1) if self._is_dated else ()
        periods = (shifted(self.period, -step * (24 if is_hour(self.period) else 1)) for step in steps)
        return [earlier for period in periods if (earlier := replace(self, period=period)).listing.files]

    @cached_property
    def _marked_at(self) -> float:
        """Return when the period was marked as complete, or 0. A job that appends all day writes markers all day."""
        deepest = max(self._depth, self.listing.depth)
        markers = {
            folder: modified / 1e9
            for folder in self._folders
            for _, _, modified in (files_under(folder / "_SUCCESS") if len(folder.parts) <= deepest else ())
            if modified / 1e9 >= self.end.timestamp()
        }
        is_marked = markers and all(not markers.keys().isdisjoint(file.parents) for file in self.listing.files)
        return max(markers.values()) if is_marked else 0

    @cached_property
    def _folders(self) -> set[Location]:
        """Return the folders of this period alone. What lies in a shared one says nothing about it."""
        files = self.listing.files if self._is_dated and not self.listing.snapshot else ()
        return {folder for file in files for folder in file.parents if len(folder.parts) >= self._depth}

    def _folder_names(self, depth: int | None, every_hour: bool = False) -> set[str]:
        """Name the folders and the marker alike on each day. Hours are expected here only of several writers."""
        pattern = locate(self.table.path).parts
        steps = (enumerate(path.split("/")[:-1][:depth]) for path in self._paths)
        names = {
            "/".join(step for at, step in own if at >= len(pattern) or re.fullmatch(r"[^{]*[*?][^{]*", pattern[at]))
            for own in steps
        }
        writers = {re.sub(r"(^|/)((h|hr|hour|min|minute)=)?\d\d?(?=/|$)", "", name) for name in names}
        marker = ["`_SUCCESS`"] * bool(self._marked_at and not depth)
        return {*writers, *(names if every_hour or len(writers) > 1 else ()), *marker} - {""}

    def _hours(self, pattern: re.Pattern[str]) -> Counter[int]:
        if is_hour(self.period) or not self._is_dated:
            return Counter()
        own = ("/".join(path.split("/")[self._depth - 1 :]) for path in self._paths)
        return Counter({int(found[1]): 1 for found in map(pattern.search, own) if found})

    @cached_property
    def _paths(self) -> list[str]:
        """List the files' paths, by their steps. A table's are spelt as its partitions would have them."""
        if snapshot := self.listing.snapshot:
            partitions = (entry.partition.items() for entry in map(snapshot.files.__getitem__, self.listing.files))
            return ["/" * self._depth + "".join(f"{key}={value}/" for key, value in own) for own in partitions]
        return ["/".join(step.strip("/") for step in file.parts) for file in self.listing.files]

    @property
    def _is_dated(self) -> bool:
        return DAY in self.table.path

    @cached_property
    def _depth(self) -> int:
        return len(locate(own_part(self.table.path)).parts)


def _usual(days: Sequence[Counter[K]]) -> dict[K, int]:
    """Return the count that three days in four reach, and the same day of last week too. The newest is first."""
    last_week = days[EARLIER_DAYS - 1 :]
    lows = {key: sorted(day[key] for day in days)[len(days) // 4] for key in set[K]().union(*days)}
    lows = {key: min([count, *(day[key] for day in last_week)]) for key, count in lows.items()}
    return {key: count for key, count in lows.items() if count}
