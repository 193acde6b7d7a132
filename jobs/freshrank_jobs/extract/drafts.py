"""Makes shards of drafts: the pieces that a task could not write at once. The logs are not read again."""

import heapq
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from freshrank.logs.arrays import concatenated, integers
from freshrank.periods import Period
from freshrank.records.manifest import Shard
from freshrank.records.row_hashes import mixed
from freshrank.records.schema import ROW_ID, Schema
from freshrank.records.shards import write_shard
from freshrank.storage.location import Location, filling
from freshrank_jobs.extract.engine import read_spill, with_small_dictionaries
from freshrank_jobs.extract.slices import PLACE, TIME, Moment, slice_numbers

# A piece needs this share of a shard's size to be one. With many tasks it needs more, or there would be too many files.
LEAST_SHARE, LEAST_SHARE_OF_MANY, MANY_TASKS = 1 / 8, 1 / 2, 64


@dataclass(frozen=True)
class Piece:
    """Shuffled rows of one day from one task, which are a shard already or else a draft."""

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

    def slices(self, cuts: Sequence[Moment]) -> range:
        return range(bisect_right(cuts, self.first), bisect_right(cuts, self.last) + 1)


# A piece that is no shard, with the numbers of its rows that are copies.
Draft = tuple[Piece, NDArray[np.int32]]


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
        for number in (numbers := piece.slices(cuts)):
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
    shards = ((todo, todo.write(schema, folders[todo.day], complete)) for todo in task if todo.day in folders)
    return [(todo.day, todo.slice, shard) for todo, shard in shards if shard]
