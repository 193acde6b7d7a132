"""Computes counters and sequences. An aggregator reduces rows to events, and its timeline gives values at a cutoff."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from freshrank.features.keys import NOBODY, Keys, combined_keys, id_keys
from freshrank.features.kinds import Counter
from freshrank.features.lists import ItemSequence
from freshrank.history.clock import HOUR, MINUTE, NEVER, SLACK, Clock, micros
from freshrank.history.events import IDS, KEY, TIME, TIMESTAMP, Positions, Span
from freshrank.labels import UNKNOWN_LABEL
from freshrank.logs.arrays import integers, starts_of_runs, whole
from freshrank.logs.times import Micros
from freshrank.periods import Period
from freshrank.records.schema import Schema, label_column

FIRST_SEEN, LAST_SEEN = "first_seen", "last_seen"
Counts = NDArray[np.int64]
ITEM, ITEM_KEY = "item", "item_key"


@dataclass(frozen=True)
class Impressions:
    """Logged rows that have a key, as one counter or sequence sees them."""

    keys: Keys
    ids: pa.Table  # the columns that the keys were made of
    times: Micros
    labels: NDArray[np.bool_]  # [N, labels]
    items: pa.Array | None  # for a sequence

    def ids_at(self, rows: Positions) -> pa.Array:
        return pa.StructArray.from_arrays(
            [texts_at(column, rows) for column in self.ids.columns], self.ids.column_names
        )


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


def texts_at(ids: pa.Array | pa.ChunkedArray, rows: Positions) -> pa.Array:
    texts = ids.take(rows).cast(pa.string())
    return texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts


def _places(ranks: Positions, times: Micros | int) -> NDArray[np.int64]:
    return np.asarray((ranks << 32) + np.maximum((times - NEVER) // MINUTE, 0))


@dataclass(frozen=True)
class CounterAggregator:
    """An event holds one key's impressions and each label's count, within one grain of time.

    A count is the snapshot's, plus what has entered its window since, less what has left it.
    """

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
        columns = dict.fromkeys(times, TIMESTAMP) | dict.fromkeys(counts, pa.int64())
        return pa.schema({KEY: pa.int64(), IDS: ids} | columns)


class CounterTimeline:
    """Gives a counter's values at any cutoff from `base` on, as far as the events reach."""

    def __init__(self, aggregator: CounterAggregator, snapshot: pa.Table, base: int, events: pa.Table) -> None:
        self._aggregator, self._longest = aggregator, max(aggregator.windows)
        # Each key of the snapshot becomes an event that counts nothing, and comes after all that the snapshot includes.
        keys = np.concatenate([integers(events, KEY), integers(snapshot, KEY)])
        times = np.concatenate([integers(events, TIME), integers(snapshot, LAST_SEEN)])
        self._order = order = in_order(keys, times, goes_last=np.arange(len(keys)) >= len(events))
        self._index, self._times = EventIndex(keys[order], times[order]), times[order]
        self._ids = pa.chunked_array([*events[IDS].chunks, *snapshot[IDS].chunks], events[IDS].type)

        counts = np.pad(_matrix(events, aggregator.counted), ((0, len(snapshot)), (0, 0)))
        self._sums = np.pad(np.cumsum(counts[order], 0), ((1, 0), (0, 0)))
        # With these added, the sums within the windows at `base` are the snapshot's. The last are for an unknown key.
        self._offsets = np.zeros((len(self._index.keys) + 1, len(aggregator.totals)), np.int64)
        self._offsets[:-1] = -self._within(self._edges(np.arange(len(self._index.keys)), base))
        self._offsets[self._index.ranks(integers(snapshot, KEY))] += _matrix(snapshot, aggregator.totals)

        was_forgotten = np.diff(self._times, prepend=0) > self._longest
        begins = self._index.is_first | was_forgotten | (order >= len(events))
        births = np.concatenate([times[: len(events)], integers(snapshot, FIRST_SEEN)])[order]
        self._first_seen = births[np.maximum.accumulate(np.where(begins, np.arange(len(order)), 0))]

    def at(self, keys: Keys, cutoffs: Micros) -> pa.Array:
        """Return the feature's numbers for each key, as of its cutoff."""
        known, last, counts = self._state(self._index.ranks(keys), cutoffs)
        values = np.full((len(keys), self._aggregator.feature.width), np.nan, np.float32)
        values[known, 0], values[:, 1:] = (cutoffs[known] - self._first_seen[last]) / HOUR, counts
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])

    def snapshot(self, cutoff: int) -> pa.Table:
        known, last, counts = self._state(np.arange(len(self._index.keys)), cutoff)
        seen = self._first_seen[last], self._times[last]
        columns = [self._index.keys[known], self._ids.take(self._order[last]), *seen, *counts[known].T]
        return pa.table(columns, schema=self._aggregator.snapshot_schema)

    def _state(self, ranks: Positions, cutoffs: Micros | int) -> tuple[Positions, Positions, Counts]:
        """Return which keys were shown within the longest window, the last event of each of those, and all counts."""
        edges = self._edges(ranks, cutoffs)
        known = np.flatnonzero(edges[0] > edges[self._longest])
        return known, edges[0][known] - 1, self._offsets.take(ranks, 0) + self._within(edges)

    def _edges(self, ranks: Positions, cutoffs: Micros | int) -> dict[int, Positions]:
        """Return where each key's events end, and where each window starts, by how far back that is."""
        return {back: self._index.before(ranks, cutoffs - back) for back in (0, *self._aggregator.windows)}

    def _within(self, edges: dict[int, Positions]) -> Counts:
        until = self._sums.take(edges[0], 0)
        return np.hstack([until - self._sums.take(edges[back], 0) for back in self._aggregator.windows])


def _summed(keys: Keys, times: Micros, counts: Counts) -> tuple[Positions, Counts]:
    """Return one row for each distinct key and time, in order, and the sum of the counts of each."""
    order = in_order(keys, times)
    starts = np.flatnonzero(starts_of_runs(keys[order], times[order]))
    sums = np.pad(np.cumsum(counts.take(order, 0), 0), ((1, 0), (0, 0)))
    return order[starts], np.diff(sums.take(np.append(starts, len(order)), 0), axis=0)


def _matrix(table: pa.Table, names: list[str]) -> Counts:
    return np.column_stack([integers(table, name) for name in names])


@dataclass(frozen=True)
class SequenceAggregator:
    """An event is one item that got the label. Items of the same time are ordered by their keys.

    The snapshot is simply the events that are still among the newest of their key.
    """

    feature: ItemSequence
    grain: int
    label: int  # the index of the feature's `when`

    @property
    def windows(self) -> list[int]:
        return [micros(self.feature.window)]

    @property
    def event_schema(self) -> pa.Schema:
        ids = pa.struct(dict.fromkeys(self.feature.by, pa.string()))
        return pa.schema({KEY: pa.int64(), IDS: ids, TIME: TIMESTAMP, ITEM: pa.string(), ITEM_KEY: pa.int64()})

    @property
    def snapshot_schema(self) -> pa.Schema:
        return self.event_schema

    def events_of(self, rows: Impressions) -> pa.Table:
        at = np.flatnonzero(rows.labels[:, self.label])
        item_keys = id_keys(self.feature.of, items := texts_at(rows.items, at))
        events = pa.table([rows.keys[at], rows.ids_at(at), rows.times[at], items, item_keys], schema=self.event_schema)
        return self.merged(events.filter(item_keys != NOBODY))

    def merged(self, events: pa.Table) -> pa.Table:
        """Sort the events, and drop those that are pushed out within their own grain, since no snapshot has them."""
        events = _sorted(events)
        runs = np.cumsum(starts_of_runs(integers(events, KEY), integers(events, TIME) // self.grain))
        return events.filter(np.searchsorted(runs, runs, "right") - np.arange(len(runs)) <= self.feature.length)

    def spans(self, base: int, until: int) -> list[Span]:
        """Return the times whose events it takes to go on from a snapshot at `base`."""
        return [(base, until)]

    def timeline(self, snapshot: pa.Table, base: int, events: pa.Table) -> "SequenceTimeline":
        return SequenceTimeline(self, snapshot, events)


class SequenceTimeline:
    """Gives a sequence's items at any cutoff from the snapshot's on, as far as the events reach."""

    def __init__(self, aggregator: SequenceAggregator, snapshot: pa.Table, events: pa.Table) -> None:
        self._window, self._length = aggregator.windows[0], aggregator.feature.length
        self._events = pa.concat_tables([snapshot, _sorted(events)])
        keys = integers(self._events, KEY)
        self._order = order = np.argsort(keys, kind="stable")
        self._index = EventIndex(keys[order], integers(self._events, TIME)[order])
        self._items = integers(self._events, ITEM_KEY)[order]

    def at(self, keys: Keys, cutoffs: Micros) -> pa.Array:
        """Return the keys of each key's items as of its cutoff, newest first."""
        offsets, positions = self._newest(self._index.ranks(keys), cutoffs)
        return pa.ListArray.from_arrays(offsets.astype(np.int32), self._items[positions])

    def snapshot(self, cutoff: int) -> pa.Table:
        _, positions = self._newest(np.arange(len(self._index.keys))[::-1], cutoff)
        return self._events.take(self._order[positions[::-1]])

    def _newest(self, ranks: Positions, cutoffs: Micros | int) -> tuple[Positions, Positions]:
        """Return where each key's list starts, and the positions of the events in all the lists."""
        start, stop = (self._index.before(ranks, cutoffs - back) for back in (self._window, 0))
        lengths = np.minimum(stop - start, self._length)
        offsets = np.append(0, np.cumsum(lengths))
        return offsets, np.repeat(stop - 1 + offsets[:-1], lengths) - np.arange(offsets[-1])


def _sorted(events: pa.Table) -> pa.Table:
    return events.sort_by([(name, "ascending") for name in (KEY, TIME, ITEM_KEY)])


Aggregator = CounterAggregator | SequenceAggregator


def aggregators_of(schema: Schema, clock: Clock) -> list[Aggregator]:
    return [
        CounterAggregator(feature, clock.grain)
        if isinstance(feature, Counter)
        else SequenceAggregator(feature, clock.grain, schema.labels.index(feature.when))
        for feature in schema.from_history
    ]


def reach_of(schema: Schema, clock: Clock) -> int:
    """Return how far back from its period's start the events can be that a row's features depend on."""
    return max(max(aggregator.windows) for aggregator in aggregators_of(schema, clock)) + clock.lag + 3 * SLACK


def keys_of(rows: pa.Table, schema: Schema) -> dict[str, Keys]:
    """Return each row's key for each counter and sequence. The columns are named after the model's inputs."""
    columns = {column for feature in schema.from_history for column in feature.by}
    parts = {column: id_keys(column, whole(rows[schema.inputs[column]])) for column in columns}
    return {f.name: combined_keys(f.by, [parts[column] for column in f.by]) for f in schema.from_history}


def events_of(
    aggregator: Aggregator, rows: pa.Table, keys: Keys, times: Micros, period: Period, schema: Schema, clock: Clock
) -> pa.Table:
    """Reduce some rows of a period to events. A row from before its period counts from when that began.

    A null adds nothing to its label's count, and a row whose labels are all null is no impression either.
    """
    feature, labels = (
        aggregator.feature,
        np.column_stack([rows[label_column(name)].to_numpy() for name in schema.labels]),
    )
    counted = (keys != NOBODY) & (times < clock.end(period) + SLACK) & (labels != UNKNOWN_LABEL).any(1)
    items = [] if isinstance(feature, Counter) else [schema.inputs[feature.of]]
    by = [schema.inputs[column] for column in feature.by]
    rows = rows.select(list({*by, *items})).filter(counted)
    impressions = Impressions(
        keys=keys[counted],
        ids=rows.select(by).rename_columns(feature.by),
        times=np.maximum(times[counted], clock.start(period)),
        labels=labels[counted] == 1,
        items=whole(rows[items[0]]) if items else None,
    )
    return aggregator.events_of(impressions)
