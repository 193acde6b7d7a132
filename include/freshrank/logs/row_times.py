"""Reads the time column of the newest logs, to tell how a period's rows are spread over it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime

import numpy as np

from freshrank.errors import InputError
from freshrank.logs.files import Wanted
from freshrank.logs.parts import Part, parts_of
from freshrank.logs.sources import QUIET_TIME, Listing
from freshrank.logs.times import (
    DAY_MICROS,
    NO_TIME,
    PATTERNS,
    Micros,
    as_micros,
    local_times,
    look_like_dates,
    needs_spark,
    parsed,
)
from freshrank.periods import Period, day_number, is_hour
from freshrank.spec.logs import Logs

# A waiting run reads up to this much at each look.
READ_BYTES = 128 << 20


@dataclass
class RowTimes:
    # The rows in each 24th of the period. The numbering goes on for rows that are earlier or later.
    slots: Counter[int] = field(default_factory=Counter)
    arriving: int = 0  # the period's rows in files that are being written, and have not passed its end
    is_whole: bool = True


def row_times(logs: Logs, listing: Listing, period: Period, now: datetime) -> RowTimes | None:
    """Return None if there are no times that can be read without Spark. Extraction reports a broken file."""
    if not logs.time or logs.time in logs.derive or (needs_spark(logs) and logs.time_format not in PATTERNS):
        return None
    found, left, are_dates = RowTimes(), READ_BYTES, not is_hour(period)
    start, width = round(day_number(period) * 24) * DAY_MICROS // 24, DAY_MICROS // (24 * 24 if is_hour(period) else 24)
    try:
        for part in _newest_first(logs, listing):
            if left <= 0:
                found.is_whole = False
                break
            left, own, last = left - part.size, 0, 0
            for times in _times(logs, part):
                local = local_times(times[times <= now.timestamp() * 1e6], logs.timezone)
                slots, are_dates = (local - start) // width, are_dates and not (local % DAY_MICROS).any()
                found.slots.update(dict(np.stack(np.unique(slots, return_counts=True), 1).tolist()))
                own, last = own + int(((slots >= 0) & (slots < 24)).sum()), slots[-1] if len(slots) else last
            if listing.written(part.file.location) > (now - QUIET_TIME).timestamp() and last < 24:
                found.arriving += own
    except InputError:
        return None
    return found if found.slots and not (are_dates and logs.in_day_files) else None


def _newest_first(logs: Logs, listing: Listing) -> Iterator[Part]:
    """Order the files of one hour's writing by name, since an export's last rows are in its last file."""
    files = sorted(listing.files, key=lambda file: (-((listing.modified - listing.written(file)) // 3600), file.parts))
    for file in reversed(files):
        yield from reversed(parts_of(logs, listing, file, Wanted([logs.time or ""])))


def _times(logs: Logs, part: Part) -> Iterator[Micros]:
    for rows in part.read([logs.time or ""]):
        values = rows[0].combine_chunks()
        times = as_micros(parsed(values, logs.time_format) if logs.time_format in PATTERNS else values, logs)
        yield times[(times != NO_TIME) & ~look_like_dates(times)]
