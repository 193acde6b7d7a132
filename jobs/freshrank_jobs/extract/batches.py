"""Turns a task's logged rows into batches of converted rows, each of one day. Nothing here starts Spark."""

import json
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.features.keys import salt
from freshrank.logs.faults import mask
from freshrank.logs.files import LINE
from freshrank.logs.parts import POSITION, Part
from freshrank.logs.rejections import DUPLICATE
from freshrank.logs.times import NO_TIME, as_micros, day_numbers, look_like_dates
from freshrank.periods import Period
from freshrank.records.conversion import Converted, convert, logged_column
from freshrank.records.fingerprints import LISTED, STORED, fingerprints
from freshrank.records.row_hashes import Hashes, mixed, row_hashes
from freshrank.records.schema import REQUEST, Schema
from freshrank.spec import Spec
from freshrank.spec.limits import LIST_ITEMS
from freshrank.spec.logs import Logs
from freshrank_jobs.extract.reading import DAY, Reader, in_plain_types, runs, unpacked

# Spark gives the time in this column, if it is written in a pattern.
TIMESTAMP = "__timestamp"
QUERY = "the query's result"
# Spark numbers each pack of rows in this column.
PACK = "pack"
# A file and the number of one of its splits. A query's rows have a pack's number and a digest in their place.
Address = tuple[str, int]


@dataclass
class Dropped:
    """Says where the duplicates are. Their places are compressed, since every task gets all of them."""

    _places: dict[tuple[Period | None, Address], list[bytes]] = field(default_factory=dict)

    def put(self, day: Period, address: Address, places: NDArray[np.int64]) -> None:
        self._places.setdefault((day, address), []).append(zlib.compress(np.diff(places, prepend=0).tobytes(), 1))

    def add(self, other: "Dropped") -> None:
        for where, pieces in other._places.items():
            self._places.setdefault(where, []).extend(pieces)

    def at(self, day: Period | None, address: Address) -> NDArray[np.int64]:
        pieces = (np.frombuffer(zlib.decompress(each), np.int64) for each in self._places.get((day, address), ()))
        return np.concatenate([np.empty(0, np.int64), *map(np.cumsum, pieces)])


@dataclass(frozen=True)
class Batch:
    spec: Spec
    day: Period | None  # None for rows that have no time, in a log that holds many days
    part: Part | None  # None for a query's rows
    logged: pa.Table
    converted: Converted
    all_times: NDArray[np.int64]
    pack: str = ""  # tells a query's batches apart
    from_joins: Collection[str] = ()

    @cached_property
    def is_kept(self) -> NDArray[np.bool_]:
        return mask(self.converted.faults.is_null())

    @cached_property
    def values(self) -> pa.Table:
        return self.converted.values if self.is_kept.all() else self.converted.values.filter(self.is_kept)

    @cached_property
    def time(self) -> NDArray[np.int64]:
        return self.all_times[self.is_kept]

    @property
    def origin(self) -> tuple[str, int]:
        return (self.part.name, self.part.split.block) if self.part else ("query", 0)

    @cached_property
    def hashes(self) -> Hashes:
        return row_hashes(self.values, self.time)

    @cached_property
    def fingerprints(self) -> pa.Table:
        logs = self.spec.logs
        names = dict.fromkeys(filter(None, [logs.id, *(LISTED if logs.expand else ())]))
        logged = {name: logged_column(self.logged, name, logs, "the logs").singles() for name in names}
        kept = {name: own.filter(self.is_kept) for name, own in logged.items()}
        return fingerprints(self.spec, pa.table(kept), self.values, self.time)

    @property
    def for_shards(self) -> dict[str, pa.Array]:
        """Return what shards store beside the values. Where the spec names no request, each expanded row is one."""
        columns = {name: self.fingerprints[name] for name in STORED.names}
        if self.part and self.spec.logs.expand and not self.spec.request:
            columns[REQUEST] = pa.array(self.position // LIST_ITEMS ^ salt(*map(str, (self.day, *self.origin))))
        return columns

    @cached_property
    def address(self) -> Address:
        """If Spark computes a query's rows again in another order, they get another address, and the run stops."""
        if self.part:
            return self.origin
        return self.pack, int((mixed(self.hashes ^ mixed(self.places[self.is_kept])) >> np.uint64(32)).sum())

    @cached_property
    def places(self) -> NDArray[np.int64]:
        """Return where each row is at the batch's address, whether it is kept or not."""
        return np.asarray(self.logged[POSITION]) if self.part else np.arange(len(self.logged))

    def without(self, places: NDArray[np.int64]) -> "Batch":
        if not len(places):
            return self
        faults = pc.if_else(np.isin(self.places, places), DUPLICATE, self.converted.faults)
        return replace(self, converted=replace(self.converted, faults=faults))

    @cached_property
    def position(self) -> NDArray[np.int64]:
        """Return each kept row's position. A query's rows have none, so a hash of each stands in."""
        if self.part is None:
            return (self.hashes >> np.uint64(24)).astype(np.int64)
        return np.asarray(self.places[self.is_kept])

    def as_logged(self, rows: NDArray[np.intp]) -> list[str]:
        """Return the line of each of these rows if it could not be parsed, and otherwise its used columns in JSON."""

        def text(row: dict[str, object]) -> str:
            own = {name: value for name, value in row.items() if value is not None and not name.startswith("__")}
            return str(row.get(LINE) or json.dumps(own, default=str, ensure_ascii=False, separators=(",", ":")))

        return [text(row) for row in self.logged.take(rows).to_pylist()]


@dataclass(frozen=True)
class Batcher:
    spec: Spec
    reader: Reader
    where: str  # describes the logs in errors
    tasks: list[range]
    only: Collection[Period] | None = None  # the days to keep of a log that holds many
    from_joins: Collection[str] = ()  # the columns that may come from another table
    dropped: Dropped | None = None

    def batches(self, given: Iterable[pa.RecordBatch]) -> Iterator[Batch]:
        """Read the tasks whose numbers are `given`, or complete the packed rows that Spark has shaped."""
        logs, schema = self.spec.logs, Schema.of(self.spec)
        dropped = self.dropped and lru_cache(64)(self.dropped.at)
        for period, part, rows, pack in self._tables(given):
            time = times_of(rows, logs)
            for day, own, own_time in [(period, rows, time)] if logs.by_day else self._by_day(rows, time):
                batch = Batch(
                    self.spec,
                    day,
                    part,
                    own,
                    convert(own, self.spec, schema, self.where, own_time),
                    own_time,
                    pack,
                    self.from_joins,
                )
                yield batch.without(dropped(day, batch.address)) if dropped else batch

    def _tables(self, given: Iterable[pa.RecordBatch]) -> Iterator[tuple[Period, Part | None, pa.Table, str]]:
        reader, logs = self.reader, self.spec.logs
        if self.tasks:
            found = reader.read(
                number for batch in given for at in batch["id"].to_pylist() for number in self.tasks[at]
            )
        else:
            packs = (pair for batch in given for pair in zip(batch[PACK], batch["rows"], strict=True))
            shaped = ((number, in_plain_types(unpacked(content))) for number, content in packs)
            if logs.sql:
                for number, rows in shaped:
                    for start, stop in runs(rows[DAY].combine_chunks().dictionary_encode().indices.to_numpy()):
                        yield rows[DAY][start].as_py(), None, rows.slice(start, stop - start), f"{number}/{start}"
                return
            found = reader.completed(rows for _, rows in shaped)
        yield from ((reader.days[number], reader.parts[number], rows, "") for number, rows in found)

    def _by_day(
        self, rows: pa.Table, time: NDArray[np.int64]
    ) -> Iterator[tuple[Period | None, pa.Table, NDArray[np.int64]]]:
        numbers = day_numbers(time, self.spec.logs.timezone)
        order = np.argsort(numbers, kind="stable")
        for start, stop in runs(numbers[order]):
            day, own = day_name(numbers[order[start]]), order[start:stop]
            if day is None or self.only is None or day in self.only:
                piece = rows.slice(own[0], len(own)) if own[-1] - own[0] + 1 == len(own) else rows.take(own)
                yield day, piece, time[own] if day else np.full(len(own), NO_TIME)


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
