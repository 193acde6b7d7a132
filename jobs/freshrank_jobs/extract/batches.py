"""Converts a task's logged rows to batches, each of one day, and gives each row its place, its id and its hashes."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from freshrank.features.keys import salt
from freshrank.logs.faults import mask, whole, with_columns
from freshrank.logs.files import LINE, gathered, share_of_a_read
from freshrank.logs.parts import POSITION, Part
from freshrank.logs.times import NO_TIME, as_micros, day_numbers, look_like_dates
from freshrank.periods import Period
from freshrank.records.conversion import Converted, convert, logged_column
from freshrank.records.fingerprints import CONTENT, LISTED, fingerprints
from freshrank.records.row_hashes import Hashes, mixed, row_hashes, with_feature_hashes
from freshrank.records.schema import GROUP, IDENTITY_BITS, REQUEST, ROW_ID, Schema, label_column
from freshrank.spec import Spec
from freshrank.spec.limits import LIST_ITEMS
from freshrank.spec.logs import Logs
from freshrank_jobs.extract.expressions import TIMESTAMP
from freshrank_jobs.extract.reader import Logged, runs
from freshrank_jobs.extract.slices import PLACE, POSITION_BITS, TIME, Splits

QUERY = "the query's result"
_PART = "__batch_part"


@dataclass(frozen=True)
class Batch:
    """Unless its name says otherwise, each array has only the rows that are kept."""

    spec: Spec
    day: Period | None  # None for rows that have no time, in a log that holds many days
    parts: Sequence[Part]  # a query's rows have none
    logged: pa.Table  # all rows
    converted: Converted  # likewise
    all_times: NDArray[np.int64]
    splits: Splits
    from_joins: Collection[str]

    @cached_property
    def is_kept(self) -> NDArray[np.bool_]:
        return mask(self.converted.faults.is_null())

    @cached_property
    def values(self) -> pa.Table:
        return self.converted.values if self.is_kept.all() else self.converted.values.filter(self.is_kept)

    @cached_property
    def time(self) -> NDArray[np.int64]:
        return self.all_times[self.is_kept]

    @cached_property
    def rows(self) -> pa.Table:
        """Return the values with all else that duplicates, slices and shards need."""
        logs = self.spec.logs
        names = dict.fromkeys(filter(None, [logs.id, *(LISTED if logs.expand else ())]))
        ids = {
            name: logged_column(self.logged, name, logs, "the logs").singles().filter(self.is_kept) for name in names
        }
        places = self.by_part([self.splits.number(*split) << POSITION_BITS for split in self.origins]) | self.position
        columns = fingerprints(self.spec, pa.table(ids), self.values, self.time, self._hashes[1])
        columns |= {TIME: self.time, PLACE: places, CONTENT: self.hashes, ROW_ID: self._ids()}
        return with_columns(self._without_nulls, columns | ({} if self.requests is None else {REQUEST: self.requests}))

    @cached_property
    def requests(self) -> pa.Array | None:
        """Where the spec names no request, each row that was expanded is one."""
        if self.spec.request:
            return whole(self.values[REQUEST])
        seeds = [salt(*map(str, (self.day, *split))) for split in self.origins]
        return (
            pa.array(self.position // LIST_ITEMS ^ self.by_part(seeds))
            if self.parts and self.spec.logs.expand
            else None
        )

    @property
    def hashes(self) -> Hashes:
        return self._hashes[0]

    @cached_property
    def position(self) -> NDArray[np.int64]:
        """Return each row's position in its split. A query's rows have none, so a hash of each stands in."""
        if self.parts:
            return np.asarray(self.logged[POSITION])[self.is_kept]
        return (self.hashes >> np.uint64(64 - POSITION_BITS)).astype(np.int64)

    @cached_property
    def seeded(self) -> NDArray[np.int64]:
        """Return a number that tells the rows of all splits apart."""
        return self.position ^ self.by_part([salt(file, str(block)) for file, block in self.origins])

    @property
    def origins(self) -> list[tuple[str, int]]:
        return [(part.name, part.split.block) for part in self.parts] or [Splits.OF_A_QUERY]

    @cached_property
    def part_numbers(self) -> NDArray[np.int32]:
        return np.asarray(self.logged[_PART])[self.is_kept]

    def by_part(self, numbers: Sequence[int]) -> NDArray[np.int64]:
        """Given a number for each of `origins`, return that of each row."""
        return np.array(numbers, np.int64)[self.part_numbers if len(numbers) > 1 else 0]

    def as_logged(self, rows: NDArray[np.intp]) -> Iterator[tuple[str, str]]:
        """Yield each of these rows' file, and its line if that could not be parsed or else its used columns in JSON."""
        for row in self.logged.take(rows).to_pylist():
            used = {name: value for name, value in row.items() if value is not None and not name.startswith("__")}
            text = row.get(LINE) or json.dumps(used, default=str, ensure_ascii=False, separators=(",", ":"))
            yield str(self.parts[row[_PART]].file.location if self.parts else QUERY), text

    @cached_property
    def _without_nulls(self) -> pa.Table:
        """Numbers are far quicker to hash and to shuffle with NaN in place of null."""
        numbers = (field.name for field in self.values.schema if field.type == pa.float32())
        return with_columns(self.values, {name: pa.array(self.values[name].to_numpy()) for name in numbers})

    @cached_property
    def _hashes(self) -> tuple[Hashes, Hashes]:
        return with_feature_hashes(self._without_nulls, self.time, list(map(label_column, self.spec.labels)))

    def _ids(self) -> NDArray[np.int64]:
        """A row's id rests on its time and its place. A query's rests on all that a metric sees of the row."""
        order, rest = mixed(self.seeded ^ mixed(self.time).view(np.int64)), np.uint64(64 - IDENTITY_BITS)
        if self.parts:
            return (order >> rest).view(np.int64)
        seen = [
            name for name in self.values.column_names if name in (GROUP, REQUEST) or name.startswith(label_column(""))
        ]
        return (order >> IDENTITY_BITS << IDENTITY_BITS | row_hashes(self.values.select(seen), self.time) >> rest).view(
            np.int64
        )


@dataclass(frozen=True)
class Batcher:
    spec: Spec
    where: str  # describes the logs in errors
    splits: Splits
    only: Collection[Period] | None = None  # the days to keep of a log that holds many
    from_joins: Collection[str] = ()  # the columns that may come from another table

    def batches(self, tables: Iterable[Logged]) -> Iterator[Batch]:
        spec, schema = self.spec, Schema.of(self.spec)
        for period, parts, logged in _gathered(tables):
            times = times_of(logged, spec.logs)
            for day, rows, time in [(period, logged, times)] if spec.logs.by_day else self._by_day(logged, times):
                converted = convert(rows, spec, schema, self.where, time)
                yield Batch(spec, day, parts, rows, converted, time, self.splits, self.from_joins)

    def _by_day(
        self, rows: pa.Table, time: NDArray[np.int64]
    ) -> Iterator[tuple[Period | None, pa.Table, NDArray[np.int64]]]:
        numbers = day_numbers(time, self.spec.logs.timezone)
        order = np.argsort(numbers, kind="stable")
        for start, stop in runs(numbers[order]):
            day, taken = day_name(numbers[order[start]]), order[start:stop]
            if day is None or self.only is None or day in self.only:
                is_unbroken = taken[-1] - taken[0] + 1 == len(taken)
                piece = rows.slice(taken[0], len(taken)) if is_unbroken else rows.take(taken)
                yield day, piece, time[taken] if day else np.full(len(taken), NO_TIME)


def times_of(rows: pa.Table, logs: Logs) -> NDArray[np.int64]:
    """Return each row's time. Numbers that are nearly all dates in disguise are no times, unless the spec says how."""
    if logs.time is None:
        return np.zeros(len(rows), np.int64)
    name = TIMESTAMP if TIMESTAMP in rows.column_names else logs.time
    values = rows[name].combine_chunks() if name in rows.column_names else pa.nulls(len(rows))
    time = as_micros(values, logs)
    if logs.time_format is not None or pa.types.is_temporal(values.type):
        return time
    doubtful = look_like_dates(time)
    return np.where(doubtful, NO_TIME, time) if doubtful.any() and doubtful[time != NO_TIME].mean() > 0.99 else time


def rows_by_day(rows: pa.Table, logs: Logs) -> Counter[Period | None]:
    """Count the rows of each day, and under None those that have no time."""
    numbers, counts = np.unique(day_numbers(times_of(rows, logs), logs.timezone), return_counts=True)
    return Counter(dict(zip(map(day_name, numbers), counts.tolist(), strict=True)))


def day_name(number: np.integer) -> Period | None:
    return None if number == NO_TIME else str(np.datetime64(int(number), "D"))


def _gathered(tables: Iterable[Logged]) -> Iterator[tuple[Period, list[Part], pa.Table]]:
    """Join the tables of small files, since each later step has a cost for every table. Malformed lines stay apart."""

    def layout(numbered: tuple[int, Logged]) -> object:
        number, (period, part, rows) = numbered
        return period, rows.schema, part and LINE in rows.column_names and number

    for _, alike in groupby(enumerate(tables), layout):
        for held in gathered((logged for _, logged in alike), lambda logged: share_of_a_read(logged[2])):
            periods, parts, pieces = zip(*held, strict=True)
            numbers = np.repeat(np.arange(len(held), dtype=np.int32) * bool(parts[0]), list(map(len, pieces)))
            yield periods[0], list(filter(None, parts)), pa.concat_tables(pieces).append_column(_PART, [numbers])
