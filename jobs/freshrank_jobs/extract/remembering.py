"""Gives rows their counters and sequences, on the executors. The rows themselves are never shuffled by key.

A task that reads logs reduces them to events, and to *questions*: the distinct keys and cutoffs that each shard needs.
Both go to the task that owns the key's range, so a key that is in most rows costs no more than any other. That task
stores the events and the snapshots, and sends each shard its answers, which meet the rows where the shard is written.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.features.keys import Keys
from freshrank.history.clock import MINUTE, NEVER, Clock
from freshrank.history.events import KEY, TIME, integers, starts_of_runs
from freshrank.history.files import Stored, range_of, write_range
from freshrank.history.memories import Memory, events_of, keys_of, memories_of
from freshrank.periods import Period
from freshrank.records.row_hashes import mixed
from freshrank.records.schema import Schema, history_column
from freshrank.spec import Spec
from freshrank.storage.location import Location
from freshrank.storage.transfers import filling
from freshrank_jobs.extract.batches import Batch
from freshrank_jobs.extract.partitioning import Partitioner, block
from freshrank_jobs.extract.reading import runs, unpacked

# Blocks have these in place of a shard's number: those for a range of keys, and what its task tells the driver.
FOR_A_RANGE, FOR_THE_DRIVER = -1, -2
_CUTOFF, _SHARD, _ASKED, _ABOUT = "__cutoff", "__shard", "__asked", b"about"
# Where a range's task has written, and for each feature its rows, its distinct keys and its latest time.
Written = dict[str, dict[str, tuple[int, int, int]]]


@dataclass(frozen=True)
class Remembering:
    spec: Spec
    ranges: int
    base: Stored | None  # the snapshot to go on from
    until: int
    earlier: Sequence[Stored]  # the stored events that count
    fresh: Mapping[Period, Location]  # where to store the events of the periods that have none yet
    counted: Collection[Period]  # those of them that count
    snapshots: Mapping[int, Location]  # by cutoff

    def dealt(self, partitioner: Partitioner, batches: Iterable[Batch]) -> Iterator[pa.RecordBatch]:
        """Yield the blocks of rows for the shards, and the blocks of events and questions for the ranges."""
        schema, clock = Schema.of(self.spec), Clock.of(self.spec)
        memories, events = memories_of(schema, clock), defaultdict[tuple[int, Period], list[pa.Table]](list)

        def with_keys(batch: Batch, day: Period) -> tuple[Batch, pa.Table]:
            rows, keys = batch.values, keys_of(batch.values, schema)
            for at, memory in enumerate(memories):
                own = keys[memory.feature.name]
                if day in self.fresh:
                    events[at, day].append(events_of(memory, batch.values, own, batch.time, day, schema, clock))
                rows = rows.append_column(history_column(memory.feature.name), pa.array(own))
            return batch, rows.append_column(_CUTOFF, pa.array(clock.cutoffs_for(day, batch.time) // MINUTE))

        def held_events() -> Iterator[pa.RecordBatch]:
            while events:
                (at, day), tables = events.popitem()
                yield from self._by_range(pa.concat_tables(tables), at, day)

        keyed = (with_keys(batch, batch.day) for batch in batches if batch.day and len(batch.time))
        for rows, shards in partitioner.chunks(keyed):
            yield from partitioner.blocks(rows, shards)
            for at, memory in enumerate(memories):
                yield from self._by_range(_questions(rows, shards, memory.feature.name), at, None)
            yield from held_events()
        yield from held_events()

    def answered(self, tasks: Sequence[int], batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Do the work of one range of keys. `tasks` has the task that writes each shard."""
        received, number = defaultdict[tuple[int, Period | None], list[pa.Table]](list), None
        for batch in batches:
            number = batch["task"][0].as_py()
            for table in (unpacked(content) for content in batch["rows"] if content.is_valid):
                at, day = json.loads(table.schema.metadata[_ABOUT])
                received[at, day].append(table.replace_schema_metadata())
        if number is None:
            return
        written: Written = defaultdict(dict)
        for at, memory in enumerate(memories_of(Schema.of(self.spec), Clock.of(self.spec))):
            name, events = memory.feature.name, list[pa.Table]()
            for day, folder in self.fresh.items():
                own = memory.merged(pa.concat_tables([memory.event_schema.empty_table(), *received.pop((at, day), [])]))
                written[str(folder)][name] = _write(own, folder, name, number)
                events += [own] if day in self.counted else []
            timeline = memory.timeline(*self._inputs(memory, number, events))
            for cutoff, folder in self.snapshots.items():
                written[str(folder)][name] = _write(timeline.snapshot(cutoff), folder, name, number)
            for shard, keys, cutoffs in _by_shard(received.pop((at, None), [])):
                answers = {_ASKED: _asked(keys, cutoffs), history_column(name): timeline.at(keys, cutoffs * MINUTE)}
                yield block(tasks[shard], shard, pa.table(answers))
        yield block(0, FOR_THE_DRIVER, pa.table({"written": [json.dumps(written)]}))

    def _inputs(self, memory: Memory, number: int, fresh: list[pa.Table]) -> tuple[pa.Table, int, pa.Table]:
        """Return this range's part of the base snapshot, that snapshot's cutoff, and the events that are needed."""
        name, base = memory.feature.name, self.base.contents.until if self.base else NEVER
        spans, events = memory.spans(base, self.until), [memory.event_schema.empty_table()]
        earlier = (each for each in self.earlier if name in each.contents.rows and each.overlaps(spans))
        stored = (each.read(name, number, self.ranges) for each in earlier)
        for table in (*fresh, *stored):
            times = integers(table, TIME)
            events.append(table.filter(np.any([(start <= times) & (times < stop) for start, stop in spans], 0)))
        snapshot = memory.snapshot_schema.empty_table()
        if self.base and name in self.base.contents.rows:
            snapshot = self.base.read(name, number, self.ranges)
        return snapshot, base, pa.concat_tables(events)

    def _by_range(self, rows: pa.Table, feature: int, day: Period | None) -> Iterator[pa.RecordBatch]:
        numbers = range_of(integers(rows, KEY), self.ranges)
        order = np.argsort(numbers, kind="stable")
        rows = rows.take(order).replace_schema_metadata({_ABOUT: json.dumps([feature, day])})
        for start, stop in runs(numbers[order]):
            yield block(int(numbers[order[start]]), FOR_A_RANGE, rows.slice(start, stop - start))


def with_answers(rows: pa.Table, answers: Sequence[pa.Table], schema: Schema) -> pa.Table:
    """Replace a shard's keys by what is remembered under them."""
    for name in (history_column(feature.name) for feature in schema.remembered):
        own = pa.concat_tables(table for table in answers if name in table.column_names)
        at = pc.index_in(_asked(integers(rows, name), integers(rows, _CUTOFF)), own[_ASKED].combine_chunks())
        assert not at.null_count
        rows = rows.set_column(rows.column_names.index(name), name, own[name].take(at))
    return rows


def _asked(keys: Keys, cutoffs: NDArray[np.int64]) -> Keys:
    return keys ^ mixed(cutoffs).view(np.int64)


def _questions(rows: pa.Table, shards: NDArray[np.int32], feature: str) -> pa.Table:
    keys, cutoffs = integers(rows, history_column(feature)), integers(rows, _CUTOFF)
    distinct = pc.dictionary_encode(_asked(keys, cutoffs + (shards.astype(np.int64) << 32)))
    one_each = np.empty(len(distinct.dictionary), np.intp)
    one_each[distinct.indices.to_numpy()] = np.arange(len(keys))
    return pa.table({KEY: keys[one_each], _CUTOFF: cutoffs[one_each].astype(np.int32), _SHARD: shards[one_each]})


def _by_shard(questions: list[pa.Table]) -> Iterator[tuple[int, Keys, NDArray[np.int64]]]:
    """Yield each shard's distinct questions, in the order of their keys, which makes them quick to look up."""
    if not questions:
        return
    keys, cutoffs, shards = (integers(pa.concat_tables(questions), name) for name in (KEY, _CUTOFF, _SHARD))
    by_shard = np.argsort(shards, kind="stable")
    for start, stop in runs(shards[by_shard]):
        own = by_shard[start:stop][np.argsort(keys[by_shard[start:stop]])]
        own = own[starts_of_runs(keys[own], cutoffs[own])]
        yield int(shards[own[0]]), keys[own], cutoffs[own]


def _write(rows: pa.Table, place: Location, feature: str, number: int) -> tuple[int, int, int]:
    with filling(place) as folder:
        write_range(rows, folder, feature, number)
    latest = integers(rows, TIME).max(initial=NEVER) if TIME in rows.column_names else NEVER
    return len(rows), int(starts_of_runs(integers(rows, KEY)).sum()), int(latest)
