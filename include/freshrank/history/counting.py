"""Computes a counter. A count is the snapshot's, plus what has entered its window since, less what has left it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from freshrank.features.counters import Counter
from freshrank.features.keys import Keys
from freshrank.history.clock import HOUR, micros
from freshrank.history.events import (
    IDS,
    KEY,
    TIME,
    TIMESTAMP,
    EventIndex,
    Impressions,
    Positions,
    Span,
    in_order,
    integers,
    starts_of_runs,
)
from freshrank.logs.times import Micros

FIRST_SEEN, LAST_SEEN = "first_seen", "last_seen"
Counts = NDArray[np.int64]


@dataclass(frozen=True)
class Counting:
    """An event holds one key's impressions and each label's count, within one grain of time."""

    feature: Counter
    grain: int

    @property
    def windows(self) -> list[int]:
        return [micros(window) for window in self.feature.windows]

    @property
    def counted(self) -> list[str]:
        return ["impressions", *(f"{label}_count" for label in self.feature.labels)]

    @property
    def totals(self) -> list[str]:
        return [f"{name}_{window}" for window in self.feature.windows for name in self.counted]

    @property
    def event_schema(self) -> pa.Schema:
        return self._schema([TIME], self.counted)

    @property
    def snapshot_schema(self) -> pa.Schema:
        return self._schema([FIRST_SEEN, LAST_SEEN], self.totals)

    def events_of(self, rows: Impressions) -> pa.Table:
        times = rows.times // self.grain * self.grain
        first, sums = _summed(rows.keys, times, np.column_stack([np.ones_like(times), rows.labels]))
        return pa.table([rows.keys[first], rows.ids_at(first), times[first], *sums.T], schema=self.event_schema)

    def merged(self, events: pa.Table) -> pa.Table:
        first, sums = _summed(integers(events, KEY), integers(events, TIME), _matrix(events, self.counted))
        return pa.table([*events.select([KEY, IDS, TIME]).take(first).columns, *sums.T], schema=self.event_schema)

    def spans(self, base: int, until: int) -> list[Span]:
        """Return the times whose events it takes to go on from a snapshot at `base`."""
        return [(base - back, until - back) for back in (0, *self.windows)]

    def timeline(self, snapshot: pa.Table, base: int, events: pa.Table) -> "CounterTimeline":
        return CounterTimeline(self, snapshot, base, events)

    def _schema(self, times: list[str], counts: list[str]) -> pa.Schema:
        ids = pa.struct(dict.fromkeys(self.feature.by, pa.string()))
        own = dict.fromkeys(times, TIMESTAMP) | dict.fromkeys(counts, pa.int64())
        return pa.schema({KEY: pa.int64(), IDS: ids} | own)


class CounterTimeline:
    """Gives a counter's values at any cutoff from `base` on, as far as the events reach."""

    def __init__(self, counting: Counting, snapshot: pa.Table, base: int, events: pa.Table) -> None:
        self._counting, self._longest = counting, max(counting.windows)
        # Each key of the snapshot becomes an event that counts nothing, and comes after all that the snapshot includes.
        keys = np.concatenate([integers(events, KEY), integers(snapshot, KEY)])
        times = np.concatenate([integers(events, TIME), integers(snapshot, LAST_SEEN)])
        self._order = order = in_order(keys, times, goes_last=np.arange(len(keys)) >= len(events))
        self._index, self._times = EventIndex(keys[order], times[order]), times[order]
        self._ids = pa.chunked_array([*events[IDS].chunks, *snapshot[IDS].chunks], events[IDS].type)

        counts = np.pad(_matrix(events, counting.counted), ((0, len(snapshot)), (0, 0)))
        self._sums = np.pad(np.cumsum(counts[order], 0), ((1, 0), (0, 0)))
        # With these added, the sums within the windows at `base` are the snapshot's. The last are for an unknown key.
        self._offsets = np.zeros((len(self._index.keys) + 1, len(counting.totals)), np.int64)
        self._offsets[:-1] = -self._within(self._edges(np.arange(len(self._index.keys)), base))
        self._offsets[self._index.ranks(integers(snapshot, KEY))] += _matrix(snapshot, counting.totals)

        was_forgotten = np.diff(self._times, prepend=0) > self._longest
        begins = self._index.is_first | was_forgotten | (order >= len(events))
        births = np.concatenate([times[: len(events)], integers(snapshot, FIRST_SEEN)])[order]
        self._first_seen = births[np.maximum.accumulate(np.where(begins, np.arange(len(order)), 0))]

    def at(self, keys: Keys, cutoffs: Micros) -> pa.Array:
        """Return the feature's numbers for each key, as of its cutoff."""
        known, last, counts = self._state(self._index.ranks(keys), cutoffs)
        values = np.full((len(keys), self._counting.feature.width), np.nan, np.float32)
        values[known, 0], values[:, 1:] = (cutoffs[known] - self._first_seen[last]) / HOUR, counts
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])

    def snapshot(self, cutoff: int) -> pa.Table:
        known, last, counts = self._state(np.arange(len(self._index.keys)), cutoff)
        seen = self._first_seen[last], self._times[last]
        columns = [self._index.keys[known], self._ids.take(self._order[last]), *seen, *counts[known].T]
        return pa.table(columns, schema=self._counting.snapshot_schema)

    def _state(self, ranks: Positions, cutoffs: Micros | int) -> tuple[Positions, Positions, Counts]:
        """Return which keys were shown within the longest window, the last event of each of those, and all counts."""
        edges = self._edges(ranks, cutoffs)
        known = np.flatnonzero(edges[0] > edges[self._longest])
        return known, edges[0][known] - 1, self._offsets.take(ranks, 0) + self._within(edges)

    def _edges(self, ranks: Positions, cutoffs: Micros | int) -> dict[int, Positions]:
        """Return where each key's events end, and where each window starts, by how far back that is."""
        return {back: self._index.before(ranks, cutoffs - back) for back in (0, *self._counting.windows)}

    def _within(self, edges: dict[int, Positions]) -> Counts:
        until = self._sums.take(edges[0], 0)
        return np.hstack([until - self._sums.take(edges[back], 0) for back in self._counting.windows])


def _summed(keys: Keys, times: Micros, counts: Counts) -> tuple[Positions, Counts]:
    """Return one row for each distinct key and time, in order, and the sum of the counts of each."""
    order = in_order(keys, times)
    starts = np.flatnonzero(starts_of_runs(keys[order], times[order]))
    sums = np.pad(np.cumsum(counts.take(order, 0), 0), ((1, 0), (0, 0)))
    return order[starts], np.diff(sums.take(np.append(starts, len(order)), 0), axis=0)


def _matrix(table: pa.Table, names: list[str]) -> Counts:
    return np.column_stack([integers(table, name) for name in names])
