"""Writes converted rows as shards.

A task sorts the rows that it has read into *pieces*, each of one slice, and writes each piece as a shard at once. A
piece that cannot be a shard yet becomes a *draft*: it is too small, its rows are sorted by their label or repeat each
other, or they need counters. Later tasks finish the drafts, and do not read the logs.
"""

import heapq
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.history.clock import Clock
from freshrank.history.events import integers
from freshrank.periods import Period
from freshrank.records.conversion import concatenated
from freshrank.records.fingerprints import FINGERPRINT, MAIN_LABEL
from freshrank.records.manifest import Shard
from freshrank.records.row_hashes import mixed
from freshrank.records.schema import ROW_ID, Schema
from freshrank.records.shards import write_shard
from freshrank.storage.location import Location
from freshrank.storage.transfers import filling
from freshrank_jobs.extract.batches import Batcher
from freshrank_jobs.extract.duplicates import MARKS
from freshrank_jobs.extract.reader import Logged, runs
from freshrank_jobs.extract.slices import PLACE, TIME, Moment, by_the_clock, slice_numbers, span_of
from freshrank_jobs.extract.spills import read_spill, spill, with_small_dictionaries
from freshrank_jobs.extract.survey import KEPT_REJECTS, DaySurvey, Surveys

# A shard's rows have at most so many values, and take at most so much memory, whatever their features are.
SHARD_VALUES, SHARD_BYTES = 10_000_000, 128 << 20
# A task mixes the rows of so many shards.
SHARDS_MIXED = 3.2
# A piece needs this share of a shard's size to be one. With many tasks it needs more, or there would be too many files.
LEAST_SHARE, LEAST_SHARE_OF_MANY, MANY_TASKS = 1 / 8, 1 / 2, 64
# Rows count as sorted by their label if it changes from one to the next less than this share as often as by chance.
SORTED_SHARE = 0.25


def shard_rows(schema: Schema) -> int:
    return max(SHARD_VALUES // max(schema.fields + schema.numbers + schema.sequence_items // 4, 20), 1)


@dataclass(frozen=True)
class Piece:
    day: Period
    task: int
    rows: int
    size: float  # in shards
    first: Moment
    last: Moment
    is_sorted: bool
    file: Location  # in Arrow's format. It has a draft's rows, or only a shard's MARKS.
    shard: Shard | None

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        return read_spill(self.file, columns)


# A piece that is no shard, with the numbers of its rows that are copies.
Draft = tuple[Piece, NDArray[np.int32]]


@dataclass(frozen=True)
class Writer:
    """What a task does with the rows that it reads. It makes the same pieces whether or not they may be shards."""

    batcher: Batcher
    last_day: Period
    cuts: Mapping[Period, Sequence[Moment]]  # of the days that have been cut before
    folders: Mapping[Period, Location]  # of the days whose pieces may be shards
    scratch: Location
    shard_rows: int
    tasks: int

    def __call__(self, task: int, tables: Iterable[Logged]) -> tuple[Surveys, list[Piece]]:
        surveys, held = defaultdict[Period | None, DaySurvey](DaySurvey), defaultdict[Period, list[pa.Table]](list)
        pieces, size = list[Piece](), 0.0
        most_rejects = KEPT_REJECTS // max(self.tasks, (task + 1) ** 2)  # A query's tasks are not known beforehand.

        def write_held() -> None:
            for day in list(held):
                pieces.extend(self._pieces(day, concatenated(held.pop(day)), task, len(pieces)))

        for batch in self.batcher.batches(tables):
            survey = surveys[batch.day]
            survey.add(DaySurvey.of(batch, max(most_rejects - len(survey.rejects), 0)))
            if batch.day and batch.day <= self.last_day and len(batch.time):
                held[batch.day].append(batch.rows)
                size += self._size(batch.rows)
            del batch  # Its logged columns are no longer needed.
            if size >= SHARDS_MIXED:
                write_held()
                size = 0
        write_held()
        return dict(surveys), pieces

    def _size(self, rows: pa.Table) -> float:
        return float(max(len(rows) / self.shard_rows, rows.nbytes / SHARD_BYTES))

    def _pieces(self, day: Period, rows: pa.Table, task: int, first_number: int) -> Iterator[Piece]:
        spec, least = self.batcher.spec, LEAST_SHARE_OF_MANY if self.tasks > MANY_TASKS else LEAST_SHARE
        rows, is_sorted = rows.combine_chunks(), _is_sorted(rows[MAIN_LABEL].to_numpy())
        may_be_shards = day in self.folders and not is_sorted and np.diff(np.sort(integers(rows, FINGERPRINT))).all()
        cuts, size = self.cuts[day] if day in self.cuts else by_the_clock(Clock.of(spec), day), self._size(rows)
        slices = slice_numbers(cuts if size >= LEAST_SHARE else [], integers(rows, TIME), integers(rows, PLACE))
        order = np.argsort(slices << 48 | (mixed(integers(rows, ROW_ID)) >> 16).view(np.int64))
        groups = (order[start:stop] for start, stop in runs(slices[order]))
        shares = (own for group in groups for own in np.array_split(group, math.ceil(size * len(group) / len(rows))))
        for number, taken in enumerate(filter(len, shares), first_number):
            piece, share, shard = pc.take(rows, taken, boundscheck=False), size * len(taken) / len(rows), None
            first, last = span_of(piece)
            if may_be_shards and share >= least and first[0] < last[0]:  # Rows of one time may be cut by place.
                with filling(self.folders[day]) as folder:
                    shard = write_shard(piece, Schema.of(spec), day, folder / f"task-{task:05}-{number:03}")
            kept = piece.select(MARKS) if shard else with_small_dictionaries(piece)
            file = spill(kept, self.scratch, "piece", None if isinstance(self.scratch, Path) else "lz4")
            yield Piece(day, task, len(piece), share, first, last, is_sorted, file, shard)


@dataclass
class Unfinished:
    """A shard that is to be made of drafts, of which it takes the rows that are in its slice and are no copies."""

    day: Period
    cuts: Sequence[Moment]
    slice: int
    stem: str
    ranges: list[tuple[Piece, range, NDArray[np.int32]]] = field(default_factory=list)  # with the piece's copies
    size: float = 0

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        tables = []
        for piece, span, copies in self.ranges:
            rows = piece.read(columns and [*columns, TIME, PLACE]).slice(span.start, len(span))
            is_kept = slice_numbers(self.cuts, integers(rows, TIME), integers(rows, PLACE)) == self.slice
            is_kept[copies[(span.start <= copies) & (copies < span.stop)] - span.start] = False
            rows = rows if is_kept.all() else rows.filter(is_kept)
            tables.append(rows if len(rows) == piece.rows or len(self.ranges) == 1 else with_small_dictionaries(rows))
        return concatenated(tables).combine_chunks()

    def write(self, schema: Schema, folder: Location, complete: Callable[[pa.Table], pa.Table]) -> Shard | None:
        if not len(rows := self.read()):
            return None
        rows = complete(rows)
        if len(self.ranges) > 1:
            rows = rows.take(np.argsort(mixed(integers(rows, ROW_ID))))
        with filling(folder) as local:
            return write_shard(rows, schema, self.day, local / self.stem)


def unfinished(drafts: Iterable[Draft], cuts: Sequence[Moment], first_index: int) -> Iterator[Unfinished]:
    """Deal out one day's drafts. A sorted one is spread over several of its slice's shards."""
    by_slice = defaultdict[int, list[tuple[Draft, float]]](list)
    for piece, copies in drafts:
        for number in (numbers := range(bisect_right(cuts, piece.first), bisect_right(cuts, piece.last) + 1)):
            by_slice[number].append(((piece, copies), piece.size / len(numbers)))
    for number, sized in sorted(by_slice.items()):
        count, day = math.ceil(sum(size for _, size in sized)), sized[0][0][0].day
        shards = [Unfinished(day, cuts, number, f"{first_index + number:02}-{at:05}") for at in range(count)]
        emptiest = [(0.0, at) for at in range(count)]
        for (piece, copies), size in sized:
            shares = min(count, math.ceil(size / LEAST_SHARE)) if piece.is_sorted else 1
            for start, stop in pairwise(piece.rows * share // shares for share in range(shares + 1)):
                shard = shards[at := emptiest[0][1]]
                shard.ranges.append((piece, range(start, stop), copies))
                shard.size += size / shares
                heapq.heapreplace(emptiest, (shard.size, at))
        yield from (shard for shard in shards if shard.ranges)


def finish_shards(
    schema: Schema,
    folders: Mapping[Period, Location],
    task: Sequence[Unfinished],
    complete: Callable[[pa.Table], pa.Table] = lambda rows: rows,
) -> list[tuple[Period, int, Shard]]:
    shards = ((each, each.write(schema, folders[each.day], complete)) for each in task if each.day in folders)
    return [(each.day, each.slice, shard) for each, shard in shards if shard]


def _is_sorted(labels: NDArray[np.int8]) -> bool:
    rate = (is_true := labels == 1).mean()
    return bool(np.count_nonzero(is_true[1:] != is_true[:-1]) <= SORTED_SHARE * 2 * rate * (1 - rate) * len(labels))
