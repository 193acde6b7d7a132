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
from freshrank.history.aggregators import Aggregator, aggregators_of, events_of, keys_of
from freshrank.history.clock import NEVER, Clock
from freshrank.history.events import KEY, TIME, Stored, write_range
from freshrank.logs.arrays import integers, starts_of_runs, whole, with_columns
from freshrank.periods import Period
from freshrank.records.row_hashes import mixed
from freshrank.records.schema import Schema, history_column, label_column
from freshrank.spec import Spec
from freshrank.storage.location import Location, filling
from freshrank_jobs.extract import slices
from freshrank_jobs.extract.drafts import Unfinished
from freshrank_jobs.extract.engine import DRIVER, Engine, Message, by_range, packed, read_spill, spill, unpacked

_CUTOFF, _NUMBER, _ANSWER = "cutoff", "number", "answer"
R = TypeVar("R")
# For each blob that a range's task has written to, and each feature: its rows, distinct keys and latest time.
Written = dict[str, dict[str, tuple[int, int, int]]]
Task = Sequence[Unfinished]
# Writes a task's drafts, given a function that completes their rows.
Write = Callable[[Task, Callable[[pa.Table], pa.Table]], list[R]]


@dataclass(frozen=True)
class Counters:
    """The executors' work for one attempt's counters and sequences. `History` plans it and publishes the result."""

    spec: Spec
    ranges: int
    base: Stored | None  # the snapshot to go on from
    until: int
    earlier: Sequence[Stored]  # the stored events that count
    fresh: Mapping[Period, str]  # the blobs for the events of the periods that have none yet
    counted: Collection[Period]  # those of them that count
    snapshots: Mapping[int, str]  # the blobs for the snapshots, by cutoff
    folders: Mapping[str, Location]  # where each blob is written

    def run(
        self, engine: Engine, tasks: Sequence[Task], days: Collection[Period], size: float, write: Write[R]
    ) -> tuple[list[R], list[Written]]:
        """Store the events and the snapshots, and write the drafts of these `days`."""
        assert engine.scratch
        size += 16 * sum(sum(stored.contents.rows.values()) for stored in (*self.earlier, *filter(None, [self.base])))
        steps = (self.ranges, self._answer), (max(len(tasks), 1), partial(self._finish, write))
        results = engine.shuffle(partial(self._ask, set(days), engine.scratch), list(enumerate(tasks)), size, *steps)
        shards = [result for result in results if not isinstance(result, dict)]
        return shards, [result for result in results if isinstance(result, dict)]

    @cached_property
    def _schema(self) -> Schema:
        return Schema.of(self.spec)

    @cached_property
    def _aggregators(self) -> list[Aggregator]:
        return aggregators_of(self._schema, Clock.of(self.spec))

    def _ask(self, days: Collection[Period], scratch: Location, numbered: tuple[int, Task]) -> Iterator[Message]:
        """Events are labelled with their feature's number and their period, and questions with that and their task."""
        (task, drafts), schema, clock = numbered, self._schema, Clock.of(self.spec)
        sources = (source for feature in schema.from_history for source in feature.sources)
        columns = [*{schema.inputs[source] for source in sources}, *map(label_column, schema.labels)]
        tables = defaultdict[tuple[int, Period | int], list[pa.Table]](list)
        for day, rows in ((draft.day, rows) for draft in drafts if len(rows := draft.read(columns))):
            times, keys = integers(rows, slices.TIME), list(keys_of(rows, schema).values())
            cutoffs = clock.cutoffs_for(day, times)
            for at, aggregator in enumerate(self._aggregators):
                if day in self.fresh:
                    tables[at, day].append(events_of(aggregator, rows, keys[at], times, day, schema, clock))
                if day in days:
                    tables[at, task].append(pa.table({KEY: keys[at], _CUTOFF: cutoffs}))
        numbers = {}
        for label, parts in tables.items():
            rows = pa.concat_tables(parts)
            if label[1] == task:
                rows, numbers[self._aggregators[label[0]].feature.name] = _distinct(rows)
            yield from by_range(rows, KEY, self.ranges, label)
        yield 0, (task, (drafts, spill(pa.table(numbers), scratch, "questions") if numbers else None))

    def _answer(self, number: int, inbox: list[tuple[Any, Any]]) -> Iterator[Message]:
        """Do the work of one range of keys."""
        received = defaultdict[tuple[int, Period | int], list[pa.Table]](list)
        written: Written = {blob: {} for blob in self.folders}
        for label, content in inbox:
            if isinstance(label, int):  # A task's drafts go on to the task that writes them.
                yield label, (None, content)
            else:
                received[label].append(unpacked(content))
        for at, aggregator in enumerate(self._aggregators):
            name, events = aggregator.feature.name, list[pa.Table]()
            for day, blob in self.fresh.items():
                tables = [aggregator.event_schema.empty_table(), *received.pop((at, day), [])]
                merged = aggregator.merged(pa.concat_tables(tables))
                written[blob][name] = _write(merged, self.folders[blob], name, number)
                events += [merged] if day in self.counted else []
            timeline = aggregator.timeline(*self._inputs(aggregator, number, events))
            for cutoff, blob in self.snapshots.items():
                written[blob][name] = _write(timeline.snapshot(cutoff), self.folders[blob], name, number)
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

    def _inputs(self, aggregator: Aggregator, number: int, fresh: list[pa.Table]) -> tuple[pa.Table, int, pa.Table]:
        """Return this range's part of the base snapshot, that snapshot's cutoff, and the events that are needed."""
        name, base = aggregator.feature.name, self.base.contents.until if self.base else NEVER
        spans, events = aggregator.spans(base, self.until), [aggregator.event_schema.empty_table()]
        earlier = (stored for stored in self.earlier if name in stored.contents.rows and stored.overlaps(spans))
        for table in (*fresh, *(stored.read(name, number, self.ranges) for stored in earlier)):
            times = integers(table, TIME)
            events.append(table.filter(np.any([(start <= times) & (times < stop) for start, stop in spans], 0)))
        if self.base and name in self.base.contents.rows:
            return self.base.read(name, number, self.ranges), base, pa.concat_tables(events)
        return aggregator.snapshot_schema.empty_table(), base, pa.concat_tables(events)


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
