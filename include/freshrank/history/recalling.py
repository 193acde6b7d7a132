"""Computes a sequence. Its snapshot is simply the events that are still among the newest of their key."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from freshrank.features.keys import Keys
from freshrank.features.remembered import NOBODY, id_keys
from freshrank.features.sequences import ItemSequence
from freshrank.history.clock import micros
from freshrank.history.events import (
    IDS,
    KEY,
    TIME,
    TIMESTAMP,
    EventIndex,
    Impressions,
    Positions,
    Span,
    as_text,
    integers,
    starts_of_runs,
)
from freshrank.logs.times import Micros

ITEM, ITEM_KEY = "item", "item_key"


@dataclass(frozen=True)
class Recalling:
    """An event is one item that got the label. Items of the same time are ordered by their keys."""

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
        item_keys = id_keys(self.feature.of, items := as_text(rows.items, at))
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

    def __init__(self, recalling: Recalling, snapshot: pa.Table, events: pa.Table) -> None:
        self._window, self._length = recalling.windows[0], recalling.feature.length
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
