"""Gives drafts their counters and sequences. The rows themselves are never shuffled by key.

A task reduces its drafts to events, and to *questions*: the distinct keys and cutoffs that its rows need. Both go to
the task that owns the key's range, so a key that is in most rows costs no more than any other. That task stores the
events and the snapshots, and sends back the answers, with which the drafts are written as shards. Meanwhile, the
number of each row's question waits beside the drafts.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.features.keys import compacted
from freshrank.history.aggregators import Memory, events_of, keys_of, memories_of
from freshrank.history.clock import NEVER, Clock
from freshrank.history.events import KEY, TIME, Stored, write_range
from freshrank.logs.arrays import integers, starts_of_runs, whole, with_columns
from freshrank.periods import Period
from freshrank.records.row_hashes import mixed
from freshrank.records.schema import Schema, history_column, label_column
from freshrank.spec import Spec
from freshrank.storage.location import Location
from freshrank.storage.transfers import filling
from freshrank_jobs.extract import slices
from freshrank_jobs.extract.drafts import Unfinished
from freshrank_jobs.extract.engine import DRIVER, Engine, Message, by_range, packed, read_spill, spill, unpacked

_CUTOFF, _NUMBER, _ANSWER = "cutoff", "number", "answer"
R = TypeVar("R")
# Where a range's task has written, and for each feature its rows, its distinct keys and its latest time.
Written = dict[str, dict[str, tuple[int, int, int]]]
# Writes a task's drafts, given a function that completes their rows.
Write = Callable[[Sequence[Unfinished], Callable[[pa.Table], pa.Table]], list[R]]


@dataclass(frozen=True)
class Counters:
    spec: Spec
    ranges: int
    base: Stored | None  # the snapshot to go on from
    until: int
    earlier: Sequence[Stored]  # the stored events that count
    fresh: Mapping[Period, Location]  # where to store the events of the periods that have none yet
    counted: Collection[Period]  # those of them that count
    snapshots: Mapping[int, Location]  # by cutoff

    def run(
        self,
        engine: Engine,
        tasks: Sequence[Sequence[Unfinished]],
        days: Collection[Period],
        size: float,
        write: Write[R],
    ) -> tuple[list[R], list[Written]]:
        """Store the events and the snapshots, and write the drafts of these `days`."""
        assert engine.scratch
        size += 16 * sum(sum(stored.contents.rows.values()) for stored in (*self.earlier, *filter(None, [self.base])))
        steps = (self.ranges, self._answer), (max(len(tasks), 1), partial(self._finish, write))
        results = engine.shuffle(partial(self._ask, set(days), engine.scratch), list(enumerate(tasks)), size, *steps)
        return [each for each in results if not isinstance(each, dict)], [
            each for each in results if isinstance(each, dict)
        ]

    @cached_property
    def _schema(self) -> Schema:
        return Schema.of(self.spec)

    @cached_property
    def _memories(self) -> list[Memory]:
        return memories_of(self._schema, Clock.of(self.spec))

    def _ask(
        self, days: Collection[Period], scratch: Location, numbered: tuple[int, Sequence[Unfinished]]
    ) -> Iterator[Message]:
        """Events are labelled with their feature's number and their period, and questions with that and their task."""
        (task, drafts), schema, clock = numbered, self._schema, Clock.of(self.spec)
        sources = (source for feature in schema.remembered for source in feature.sources)
        columns = [*{schema.inputs[source] for source in sources}, *map(label_column, schema.labels)]
        tables = defaultdict[tuple[int, Period | int], list[pa.Table]](list)
        for day, rows in ((draft.day, rows) for draft in drafts if len(rows := draft.read(columns))):
            times, keys = integers(rows, slices.TIME), list(keys_of(rows, schema).values())
            cutoffs = clock.cutoffs_for(day, times)
            for at, memory in enumerate(self._memories):
                if day in self.fresh:
                    tables[at, day].append(events_of(memory, rows, keys[at], times, day, schema, clock))
                if day in days:
                    tables[at, task].append(pa.table({KEY: keys[at], _CUTOFF: cutoffs}))
        numbers = {}
        for label, parts in tables.items():
            rows = pa.concat_tables(parts)
            if label[1] == task:
                rows, numbers[self._memories[label[0]].feature.name] = _distinct(rows)
            yield from by_range(rows, KEY, self.ranges, label)
        yield 0, (task, (drafts, spill(pa.table(numbers), scratch, "questions") if numbers else None))

    def _answer(self, number: int, inbox: list[tuple[Any, Any]]) -> Iterator[Message]:
        """Do the work of one range of keys."""
        received, written = defaultdict[tuple[int, Period | int], list[pa.Table]](list), Written()
        for label, content in inbox:
            if isinstance(label, int):  # A task's drafts go on to the task that writes them.
                yield label, (None, content)
            else:
                received[label].append(unpacked(content))
        for at, memory in enumerate(self._memories):
            name, events = memory.feature.name, list[pa.Table]()
            for day, folder in self.fresh.items():
                merged = memory.merged(
                    pa.concat_tables([memory.event_schema.empty_table(), *received.pop((at, day), [])])
                )
                written.setdefault(str(folder), {})[name] = _write(merged, folder, name, number)
                events += [merged] if day in self.counted else []
            timeline = memory.timeline(*self._inputs(memory, number, events))
            for cutoff, folder in self.snapshots.items():
                written.setdefault(str(folder), {})[name] = _write(timeline.snapshot(cutoff), folder, name, number)
            for task in [task for feature, task in received if feature == at]:
                (questions,) = received.pop((at, task))
                questions = questions.take(np.argsort(integers(questions, KEY)))  # Sorted keys are quick to look up.
                answers = timeline.at(integers(questions, KEY), integers(questions, _CUTOFF))
                yield int(task), (name, packed(pa.table({_NUMBER: questions[_NUMBER], _ANSWER: answers})))
        yield DRIVER, written

    def _finish(self, write: Write[R], _: int, inbox: list[tuple[str | None, Any]]) -> Iterator[Message]:
        drafts, file = dict(inbox).get(None, ((), None))
        numbers, columns, done = read_spill(file) if file else pa.table({}), {}, 0
        for feature in numbers.column_names:
            answers = pa.concat_tables(unpacked(content) for name, content in inbox if name == feature)
            places = pc.inverse_permutation(whole(answers[_NUMBER])).take(whole(numbers[feature]))
            columns[history_column(feature)] = pa.DictionaryArray.from_arrays(places, whole(answers[_ANSWER]))

        def complete(rows: pa.Table) -> pa.Table:
            """The drafts come in the order in which they asked."""
            nonlocal done
            start, done = done, done + len(rows)
            return with_columns(rows, {name: compacted(values[start:done]) for name, values in columns.items()})

        return ((DRIVER, result) for result in write(drafts, complete))

    def _inputs(self, memory: Memory, number: int, fresh: list[pa.Table]) -> tuple[pa.Table, int, pa.Table]:
        """Return this range's part of the base snapshot, that snapshot's cutoff, and the events that are needed."""
        name, base = memory.feature.name, self.base.contents.until if self.base else NEVER
        spans, events = memory.spans(base, self.until), [memory.event_schema.empty_table()]
        earlier = (stored for stored in self.earlier if name in stored.contents.rows and stored.overlaps(spans))
        for table in (*fresh, *(stored.read(name, number, self.ranges) for stored in earlier)):
            times = integers(table, TIME)
            events.append(table.filter(np.any([(start <= times) & (times < stop) for start, stop in spans], 0)))
        has_snapshot = self.base and name in self.base.contents.rows
        snapshot = (
            self.base.read(name, number, self.ranges)
            if self.base and has_snapshot
            else memory.snapshot_schema.empty_table()
        )
        return snapshot, base, pa.concat_tables(events)


def _distinct(questions: pa.Table) -> tuple[pa.Table, pa.Array]:
    """Return the distinct questions with their numbers, and each row's number."""
    encoded = pc.dictionary_encode(integers(questions, KEY) ^ mixed(integers(questions, _CUTOFF)).view(np.int64))
    one_each = np.empty(len(encoded.dictionary), np.intp)
    one_each[encoded.indices.to_numpy()] = np.arange(len(questions))
    return questions.append_column(_NUMBER, encoded.indices).take(one_each), encoded.indices


def _write(rows: pa.Table, place: Location, feature: str, number: int) -> tuple[int, int, int]:
    with filling(place) as folder:
        write_range(rows, folder, feature, number)
    latest = integers(rows, TIME).max(initial=NEVER) if TIME in rows.column_names else NEVER
    return len(rows), int(starts_of_runs(integers(rows, KEY)).sum()), int(latest)
