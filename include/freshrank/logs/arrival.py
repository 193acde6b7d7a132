"""Tells whether all of a period's logs have arrived, by comparing them with those of the days before.

What is missing may never come, because nothing happened then. So a gap is accepted once the writer has had time to
fill it. A gap at the period's end looks like a writer that has stopped, and is accepted only once later logs exist.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeVar
from zoneinfo import ZoneInfo

from freshrank.logs.lister import ANY_HOUR, Lister, period_part
from freshrank.logs.listing import UNFINISHED, Listing
from freshrank.periods import Period, end_of, is_hour, shifted
from freshrank.spec.logs import DAY, Logs
from freshrank.storage.location import Location, files_under, locate

if TYPE_CHECKING:
    from freshrank.logs.row_times import RowTimes

# Files that nobody has written to for this long are taken to be whole.
QUIET_TIME = timedelta(minutes=5)
EARLIER_DAYS, SLOTS = 7, 24
# How long a gap is waited for, in a day and in an hour.
PATIENCE, HOURLY_PATIENCE = timedelta(hours=3), timedelta(minutes=15)
# A run by hand takes a period that ended this long ago with the rows that it has, as the last day of a data set.
LONG_AGO = timedelta(days=3)
# A slot is a gap if it usually has this many times more rows. Gaps that usually hold few rows in all are chance.
THINNER, FEW_ROWS = 10, 20
# Late events trickle in for hours. Up to this share of a period may be that new.
TRICKLE = 0.01
BEHIND = "Nothing has been written to {} since the period ended and its last labels were due."
_HOUR_FOLDER = re.compile(
    r"(?:/(?:h|hr|hour)=|\d/(?=\d\d/)|-\d\dT|(?:\d{8}[-_T]?|-\d\d-\d\d[-_]?)(?=\d\d/))([01]?\d|2[0-3])(?!\d)", re.I
)
_HOUR_IN_NAME = re.compile(r"\d{4}-?\d\d-?\d\d[_-]?([01]\d|2[0-3])(?!\d)[^/]*/?$")

K = TypeVar("K")


def labels_until(logs: Logs, period: Period) -> datetime:
    end = end_of(period, logs.timezone)
    return (end.astimezone(UTC) + logs.delay).astimezone(end.tzinfo)


class _Gap(NamedTuple):
    lacking: str
    is_at_end: bool = False


@dataclass(frozen=True)
class Delivery:
    """What the logs, or one of a query's tables, hold for one period."""

    lister: Lister
    logs: Logs
    path: str
    period: Period
    now: datetime
    by_hand: bool
    offset: float = 0  # the hours from the period's start to that of its files' rows

    def shortfall(self) -> str | None:
        path = self.listing.path
        if not self.listing.entries:
            return f"No data file is at {path}.{self.listing.remark}"
        if sign := self._sign_of_a_writer():
            return f"{path} is still being written: it has {sign}."
        if not self.by_hand and self._is_being_written():
            return f"{path} is still being written."
        if not (self.by_hand or self._is_dated or self._is_written_since_the_end()):
            return BEHIND.format(path)
        gaps = filter(None, [None if self._marked_at else self._missing_time(), self._missing_folder()])
        if not (gap := next((gap for gap in gaps if not self._is_final(gap)), None)):
            return None
        can_be_marked = self._folders and not self._marked_at
        return f"{path} lacks {gap.lacking}." + " If it is complete, put a `_SUCCESS` file in it." * bool(can_be_marked)

    @property
    def listing(self) -> Listing:
        return self.lister.listing(self.path, [self.period])

    @property
    def end(self) -> datetime:
        return end_of(self.period, self.logs.timezone) + timedelta(hours=self.offset)

    @property
    def patience(self) -> timedelta:
        return HOURLY_PATIENCE if is_hour(self.period) else PATIENCE

    @cached_property
    def is_overtaken(self) -> bool:
        """Say whether the writer has gone on to later periods. One row from just after the end does not show that."""
        if self._is_dated:
            return max(self.lister.periods(self.path), default="") > self.period
        return bool(self._rows and max(self._rows.slots) >= SLOTS + PATIENCE // timedelta(hours=1))

    def _sign_of_a_writer(self) -> str | None:
        """An unfinished file that has long been idle, or that is older than the period's marker, was abandoned."""
        if any((folder / "_temporary").exists() for folder in self._folders):
            return "a `_temporary` folder"
        since = max((self.now - self.patience).timestamp(), self._marked_at) * 1e9
        unread = self.listing.unread.items() if self._is_dated and not self._is_taken_as_it_is else ()
        return next((file.name for file, at in unread if UNFINISHED.search(file.name) and at.written_ns > since), None)

    def _is_being_written(self) -> bool:
        if self._marked_at >= self.listing.modified or not (recent := self._written_within(QUIET_TIME)).entries:
            return False
        if self._is_dated:
            return recent.size > TRICKLE * self.listing.size or not self.is_overtaken
        due = labels_until(self.logs, self.period)
        if not self._rows:  # A log that is never quiet must not wait for ever.
            return not self.logs.time or self.now < due + self.patience
        arriving = sum(self._rows.unfinished[file] for file in recent.entries)
        return self.now < due + QUIET_TIME or arriving > TRICKLE * sum(self._rows.slots[slot] for slot in range(SLOTS))

    def _is_written_since_the_end(self) -> bool:
        """A log that is usually idle in the last hour of the day need not be."""
        if self.listing.modified >= labels_until(self.logs, self.period).timestamp():
            return True
        return not self.logs.label_delay and max(self._usual_slots(), default=SLOTS) < SLOTS - 1

    def _is_final(self, gap: _Gap) -> bool:
        if not self._is_dated and self.is_overtaken:
            return True
        return not self._written_within(self.patience).entries and (not gap.is_at_end or self.is_overtaken)

    def _written_within(self, span: timedelta) -> Listing:
        listing, since = self.listing, (self.now - span).timestamp()
        return listing.only(file for file in listing.entries if listing.written(file) > since)

    def _missing_folder(self) -> _Gap | None:
        """Find a folder that other days have, such as a region's. A marker vouches for those below it."""
        if (self._marked_at and self.listing.depth >= self._depth) or len(self._earlier) < 2:
            return None
        depth = self._depth if self._marked_at else None
        usual = _usual([Counter(earlier._folder_names(depth)) for earlier in self._earlier])
        missing = usual.keys() - self._folder_names(depth, every_hour=True)
        return _Gap(f"{min(missing)}, which other days have") if missing else None

    def _missing_time(self) -> _Gap | None:
        """Find the hours that are missing: by the rows' times, by the names of files, or by when they were written."""
        hours = self._hours(_HOUR_FOLDER)
        if self._is_taken_as_it_is and not hours:
            return None
        if self._rows and (usual := self._usual_slots()):
            return self._thin(self._rows.slots, usual, FEW_ROWS)
        pattern = _HOUR_FOLDER if hours else _HOUR_IN_NAME
        usual = _usual([earlier._hours(pattern) for earlier in self._earlier])
        if hours or len(usual) > SLOTS / 2:
            return self._thin(self._hours(pattern), usual or dict.fromkeys(range(SLOTS), 1), 1)
        if self._rows and all(earlier._rows for earlier in self._earlier[:1]):
            return self._early_end(self._rows)
        return None if self.by_hand or not self._is_dated else self._early_last_write()

    def _thin(self, counts: Counter[int], usual: Mapping[int, float], least: int) -> _Gap | None:
        width, zone = timedelta(hours=1 if is_hour(self.period) else 24) / SLOTS, ZoneInfo(self.logs.timezone)
        start = datetime.fromisoformat(self.period).replace(tzinfo=zone) + timedelta(hours=self.offset)
        times = {slot: start + slot * width for slot in usual}
        # The hour that the clocks skip is no gap, and nor is a day that is quiet throughout.
        slots = [slot for slot, time in times.items() if time.astimezone(UTC).astimezone(zone).hour == time.hour]
        filled = [slot for slot in slots if counts[slot]]
        scale = min(sum(counts[slot] for slot in filled) / sum(usual[slot] for slot in filled), 1) if filled else 1
        gaps = sorted(slot for slot in slots if scale * usual[slot] > THINNER * counts[slot])
        if not gaps or (scale * sum(usual[slot] for slot in gaps) < least and any(map(counts.get, range(SLOTS)))):
            return None
        span = f"{times[gaps[0]]:%H:%M} and {times[gaps[-1]] + width:%H:%M}"
        return _Gap(f"rows of {self.period} between {span}", gaps[-1] == max(usual))

    def _early_end(self, rows: "RowTimes") -> _Gap | None:
        """With no usual hours to go by, expect rows up to the end. Of a large log, only the newest have been read."""
        if not rows.is_whole:
            total, newest = (sum(n for slot, n in rows.slots.items() if slot >= first) for first in (0, SLOTS - 1))
            return None if newest * SLOTS * THINNER > total else _Gap(f"the last rows of {self.period}", True)
        mean = sum(rows.slots[slot] for slot in range(SLOTS)) / SLOTS
        last = max((slot for slot in range(SLOTS) if rows.slots[slot] * THINNER > mean), default=-1)
        is_sparse = mean and (self._earlier or min(rows.slots) < 0)  # The earlier days have no usual hours.
        expected = dict.fromkeys(range(last + 1, SLOTS), mean if is_sparse else max(mean, FEW_ROWS / 5))
        return self._thin(Counter({last: 1}), expected, FEW_ROWS)

    def _early_last_write(self) -> _Gap | None:
        lead, *leads = (max(day.end.timestamp() - day.listing.modified, 0) for day in (self, *self._earlier))
        usual = sorted(leads, reverse=True)[len(leads) // 4] if leads else 0
        is_early = lead > usual + (self.patience / 3).total_seconds()
        return _Gap(f"any write from near the end of {self.period}", True) if is_early else None

    def _usual_slots(self) -> dict[int, int]:
        if not (self._rows and self._rows.is_whole):
            return {}
        if self._is_dated:
            from freshrank.logs.row_times import READ_BYTES

            is_small = self.listing.size * (EARLIER_DAYS + 1) <= READ_BYTES
            earlier = self._earlier if is_small else [*self._earlier[:1], *self._earlier[1:][-1:]]
            days = [day._rows.slots for day in earlier if day._rows]
        else:
            slots, ago = self._rows.slots, range(1, EARLIER_DAYS + 1)
            days = [+Counter({slot: slots[slot - SLOTS * back] for slot in range(SLOTS)}) for back in ago]
        return _usual(list(filter(None, days)))

    @cached_property
    def _rows(self) -> "RowTimes | None":
        from freshrank.logs.row_times import READ_BYTES, row_times  # Airflow loads this module without Arrow.

        if self._is_dated and (self.path != self.logs.path or self.listing.size > READ_BYTES):
            return None
        last_week = self.now - self.end + timedelta(days=EARLIER_DAYS + 1)
        listing = self.listing if self._is_dated else self._written_within(last_week)
        return row_times(self.logs, listing, self.period, self.offset, self.now)

    @cached_property
    def _earlier(self) -> list["Delivery"]:
        steps = range(1, EARLIER_DAYS + 1) if self._is_dated else ()
        periods = (shifted(self.period, -step * (24 if is_hour(self.period) else 1)) for step in steps)
        return [earlier for period in periods if (earlier := replace(self, period=period)).listing.entries]

    @cached_property
    def _marked_at(self) -> float:
        """Return when the period was marked as complete, or 0. A job that appends all day writes markers all day."""
        markers = {
            folder: entry.modified_ns / 1e9
            for folder in self._folders
            if len(folder.parts) <= max(self._depth, self.listing.depth)
            for _, entry in files_under(folder / "_SUCCESS")
            if entry.modified_ns / 1e9 >= self.end.timestamp()
        }
        # Where a folder is an hour's, as dt=2026010305 is, its marker does not speak for the day.
        is_hours = ANY_HOUR in self.listing.path
        is_marked = markers and not is_hours and all(markers.keys() & file.parents for file in self.listing.entries)
        return max(markers.values()) if is_marked else 0

    @cached_property
    def _folders(self) -> set[Location]:
        """Return the folders of this period alone. What lies in a shared one says nothing about it."""
        files = self.listing.entries if self._is_dated and not self.listing.table else ()
        return {folder for file in files for folder in file.parents if len(folder.parts) >= self._depth}

    def _folder_names(self, depth: int | None, every_hour: bool = False) -> set[str]:
        """Name the folders and the marker alike on each day. Hours are expected here only of several writers."""
        slashes = self._depth - len(locate(period_part(self.path)).parts)  # as when {day} stands for 2026/01/03
        pattern = locate(self.path.replace(DAY, DAY + f"/{DAY}" * slashes, 1)).parts
        fixed = {at for at, step in enumerate(pattern) if not re.fullmatch(r"[^{]*[*?][^{]*", step)}
        steps = (enumerate(path.split("/")[:-1][:depth]) for path in self._paths)
        names = {"/".join(step for at, step in path if at not in fixed) for path in steps}
        writers = {re.sub(r"(^|/)((h|hr|hour|min|minute)=)?\d\d?(?=/|$)", "", name) for name in names}
        marker = ["`_SUCCESS`"] * bool(self._marked_at and not depth)
        return {*writers, *(names if every_hour or len(writers) > 1 else ()), *marker} - {""}

    def _hours(self, pattern: re.Pattern[str]) -> Counter[int]:
        paths = self._paths if self._is_dated and not is_hour(self.period) else ()
        matches = (pattern.search("/".join(path.split("/")[self._depth - 1 :])) for path in paths)
        return Counter({int(match[1]): 1 for match in matches if match})

    @cached_property
    def _paths(self) -> list[str]:
        """List the files' paths, by their steps. A table's are spelt as its partitions would have them."""
        if self.listing.table:
            partitions = (entry.partition.items() for entry in self.listing.entries.values())
            return ["/" * self._depth + "".join(f"{key}={value}/" for key, value in pairs) for pairs in partitions]
        return ["/".join(step.strip("/") for step in file.parts) for file in self.listing.entries]

    @property
    def _is_taken_as_it_is(self) -> bool:
        return self.by_hand and self.now > self.end + LONG_AGO

    @property
    def _is_dated(self) -> bool:
        return DAY in self.path

    @cached_property
    def _depth(self) -> int:
        """Count the steps of the path up to the last that names the period."""
        below = len(locate(self.path).parts) - len(locate(period_part(self.path)).parts)
        return len(locate(self.listing.path).parts) - below


def _usual(days: Sequence[Counter[K]]) -> dict[K, int]:
    """Return the count that three days in four reach, and the same day of last week too. The newest is first."""
    last_week = days[EARLIER_DAYS - 1 :]
    lows = {key: sorted(day[key] for day in days)[len(days) // 4] for key in set[K]().union(*days)}
    lows = {key: min([count, *(day[key] for day in last_week)]) for key, count in lows.items()}
    return {key: count for key, count in lows.items() if count}
