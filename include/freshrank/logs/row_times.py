"""Reads the time column of some logs, to tell how a period's rows are spread over it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice

import numpy as np

from freshrank.errors import InputError
from freshrank.logs import times
from freshrank.logs.formats import parts_of
from freshrank.logs.listing import Listing
from freshrank.logs.parts import Part, Wanted
from freshrank.logs.times import HOUR_MICROS
from freshrank.periods import Period, day_number, is_hour
from freshrank.spec.logs import Logs
from freshrank.storage.location import Location

# A waiting run reads up to this much at each look.
READ_BYTES = 128 << 20
SAMPLED_PARTS = 5


@dataclass
class RowTimes:
    # The rows in each 24th of the period. The numbering goes on for rows that are earlier or later.
    slots: Counter[int] = field(default_factory=Counter)
    unfinished: Counter[Location] = field(default_factory=Counter)  # the period's rows in files that end within it
    is_whole: bool = True


def row_times(logs: Logs, listing: Listing, period: Period, offset: float, now: datetime) -> RowTimes | None:
    """Return None if there are no times that can be read without Spark. Extraction reports a broken file."""
    rows, left, are_dates = RowTimes(), READ_BYTES, not is_hour(period)
    start, width = _start(period) + int(offset * HOUR_MICROS), HOUR_MICROS // 24 if is_hour(period) else HOUR_MICROS
    try:
        for part in (part for file in reversed(_oldest_first(listing)) for part in _parts(logs, listing, file)[::-1]):
            if left <= 0:
                rows.is_whole = False
                break
            left, within, last = left - part.size, 0, 0
            for micros in _times(logs, part):
                local = times.local_times(micros[micros <= now.timestamp() * 1e6], logs.timezone)
                slots, are_dates = (local - start) // width, are_dates and not (local % times.DAY_MICROS).any()
                rows.slots.update(dict(np.stack(np.unique(slots, return_counts=True), 1).tolist()))
                within, last = within + int(((slots >= 0) & (slots < 24)).sum()), slots[-1] if len(slots) else last
            rows.unfinished[part.file.location] += within if last < 24 else 0
    except InputError:
        return None
    return rows if rows.slots and not (are_dates and logs.in_day_files) else None


def offset_of(logs: Logs, listings: Mapping[Period, Listing]) -> float:
    """Return the hours by which the periods must be moved to hold their files' rows, or 0 if that gains little."""
    hours, offsets = sampled_times(logs, listings) / HOUR_MICROS, [halves / 2 for halves in range(28, -49, -1)]
    outside = {at: np.sum((hours < at) | (hours >= at + (1 if logs.hourly else 24))) for at in offsets}
    best = min(offsets, key=outside.__getitem__)  # Of equals, this is the one that begins with the first rows.
    return best if outside[0] > 2 * outside[best] + max(len(hours) / 100, 10) else 0


def sampled_times(logs: Logs, listings: Mapping[Period, Listing]) -> times.Micros:
    """Return the times of some rows from first to last, each counted from the start of its file's period."""
    samples = [np.empty(0, np.int64)]
    for period, listing in listings.items():
        with suppress(InputError):
            files = _oldest_first(listing)
            parts = [part for at in _spread(len(files)) for part in _parts(logs, listing, files[at])]
            pieces = (piece for at in _spread(len(parts)) for piece in islice(_times(logs, parts[at]), 2))
            samples += [times.local_times(piece, logs.timezone) - _start(period) for piece in pieces]
    return np.concatenate(samples)


def _spread(count: int) -> list[int]:
    return [int(at) for at in np.linspace(0, count - 1, min(count, SAMPLED_PARTS))]


def _start(period: Period) -> int:
    return round(day_number(period) * 24) * HOUR_MICROS


def _oldest_first(listing: Listing) -> list[Location]:
    """Order the files of one hour's writing by name, since an export's last rows are in its last file."""
    newest = listing.modified
    return sorted(listing.entries, key=lambda file: (-((newest - listing.written(file)) // 3600), file.parts))


def _parts(logs: Logs, listing: Listing, file: Location) -> list[Part]:
    is_unreadable = times.needs_spark(logs) and logs.time_format not in times.PATTERNS
    if not logs.time or logs.time in logs.derive or is_unreadable:
        return []
    return parts_of(logs, listing, file, Wanted([logs.time]))


def _times(logs: Logs, part: Part) -> Iterator[times.Micros]:
    for rows in part.read([logs.time or ""]):
        values, pattern = rows[0].combine_chunks(), logs.time_format or ""
        micros = times.as_micros(times.parsed(values, pattern) if pattern in times.PATTERNS else values, logs)
        yield micros[(micros != times.NO_TIME) & ~times.look_like_dates(micros)]
