"""What the timelines of counters and of sequences share: events in the order of their keys and times."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from freshrank.features.keys import Keys
from freshrank.history.clock import MINUTE, NEVER
from freshrank.logs.times import Micros

# Every table of events, and every snapshot, has the key and the ids that it was made of.
KEY, IDS, TIME = "key", "ids", "time"
TIMESTAMP = pa.timestamp("us", "UTC")
Positions = NDArray[np.intp]
Span = tuple[int, int]


@dataclass(frozen=True)
class Impressions:
    """Logged rows that have a key, as one counter or sequence sees them."""

    keys: Keys
    ids: pa.Table  # the columns that the keys were made of
    times: Micros
    labels: NDArray[np.bool_]  # [N, labels]
    items: pa.Array | None  # for a sequence

    def ids_at(self, rows: Positions) -> pa.Array:
        return pa.StructArray.from_arrays([as_text(own, rows) for own in self.ids.columns], self.ids.column_names)


class EventIndex:
    """Finds positions among events that are sorted by key and time. The times that are asked for are whole minutes."""

    def __init__(self, keys: Keys, times: Micros) -> None:
        self.is_first = starts_of_runs(keys)
        self.keys = keys[self.is_first]
        self._places = _places(np.cumsum(self.is_first) - 1, times)

    def ranks(self, keys: Keys) -> Positions:
        """Return each key's index in `self.keys`, or -1."""
        at = np.searchsorted(self.keys, keys)
        return np.where((at < len(self.keys)) & (np.append(self.keys, 0)[at] == keys), at, -1)

    def before(self, ranks: Positions, times: Micros | int) -> Positions:
        """Return the position after each key's last event before its time. For an unknown key, that is always 0."""
        return np.searchsorted(self._places, _places(ranks, times))


def in_order(keys: Keys, times: Micros, goes_last: NDArray[np.bool_] | bool = False) -> Positions:
    """Return the order by key and minute. These two sorts take a third of the time that `np.lexsort` does."""
    order = np.argsort(keys)
    places = _places(np.cumsum(starts_of_runs(keys[order])), times[order])
    return order[np.argsort(2 * places + np.broadcast_to(goes_last, len(keys))[order])]


def starts_of_runs(*columns: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Mark the first row, and each that differs from the one before it."""
    starts = np.ones(len(columns[0]), np.bool_)
    starts[1:] = np.any([column[1:] != column[:-1] for column in columns], 0)
    return starts


def integers(table: pa.Table, name: str) -> NDArray[np.int64]:
    return np.asarray(table[name].cast(pa.int64()))


def as_text(ids: pa.Array | pa.ChunkedArray, rows: Positions) -> pa.Array:
    texts = ids.take(rows).cast(pa.string())
    return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts


def _places(ranks: Positions, times: Micros | int) -> NDArray[np.int64]:
    return np.asarray((ranks << 32) + np.maximum((times - NEVER) // MINUTE, 0))
