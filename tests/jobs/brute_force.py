"""Counters and sequences by their definitions, with a loop over all rows for each row, and none of our code."""

import math
from datetime import UTC, datetime, time, timedelta
from functools import cache
from itertools import pairwise
from operator import itemgetter
from zoneinfo import ZoneInfo

from tests.stock_reader import key_of

DAY, QUARTER = timedelta(days=1), timedelta(minutes=15)


@cache
def midnight(day, zone):
    return datetime.combine(day, time(), ZoneInfo(zone)).astimezone(UTC)


def cutoff_for(row, zone, step, lag):
    """The newest snapshot that was live when the row was shown. A row's `day` is its folder's."""
    if row["at"] < midnight(row["day"], zone) - DAY:
        return None
    known = min(row["at"], midnight(row["day"] + DAY, zone) - timedelta(microseconds=1)) - lag
    start = midnight(known.astimezone(ZoneInfo(zone)).date(), zone)
    return start + (known - start) // step * step if step else start


def earlier(rows, row, by, cutoff, zone):
    """The times and rows with this row's key that are in the snapshot, oldest first."""
    if cutoff is None or not all(row[column] for column in by):
        return []
    key = (key_in := itemgetter(*by))(row)
    same = (other for other in rows if key_in(other) == key)
    timed = ((max(other["at"], midnight(other["day"], zone)), other) for other in same)
    found = [(at, other) for at, other in timed if at < min(cutoff, midnight(other["day"] + DAY, zone) + DAY)]
    return sorted(found, key=lambda pair: (pair[0], key_of("item", pair[1]["item"])))


def counter(before, cutoff, windows, labels):
    numbers = []
    for window in windows:
        inside = [other for at, other in before if at >= cutoff - window]
        numbers += [len(inside), *(sum(other[label] for other in inside) for label in labels)]
    quarters = [at - (at - datetime(2000, 1, 1, tzinfo=UTC)) % QUARTER for at, _ in before]
    if not quarters or quarters[-1] < cutoff - max(windows):
        return [math.nan, *numbers]
    first = quarters[0]
    for last, following in pairwise(quarters):
        first = following if following - last > max(windows) else first
    return [(cutoff - first) / timedelta(hours=1), *numbers]


def sequence(before, cutoff, window, label, length):
    items = [other["item"] for at, other in before if other[label] and other["item"] and at >= cutoff - window]
    return items[::-1][:length]
