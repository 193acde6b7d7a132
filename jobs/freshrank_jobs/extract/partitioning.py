"""Assigns rows to shards on the executors. Rows cross Spark's shuffle as blocks of columns, not one by one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.features.keys import salt
from freshrank.logs.faults import with_columns
from freshrank.logs.ids import ENCODED
from freshrank.periods import Period
from freshrank.records.row_hashes import mixed, row_hashes
from freshrank.records.schema import GROUP, IDENTITY_BITS, REQUEST, ROW_ID, label_column
from freshrank_jobs.extract.batches import Batch
from freshrank_jobs.extract.reading import packed, runs, unpacked
from freshrank_jobs.extract.survey import SLICES, Place

BLOCKS = "task int, shard int, rows binary"
ORDER = "__order"
VALUES_A_CHUNK = 4_000_000
VALUES_A_BLOCK = 500_000
# A chunk is spread over one shard for each this many rows. With more shards, blocks would hold only a few rows.
ROWS_A_TARGET_SHARD = 320
BLOCKS_JOINED_AT_ONCE = 32


@dataclass(frozen=True)
class DayLayout:
    """Shards are numbered from `first`, slice after slice, and each slice has `parts` of them."""

    first: int
    parts: int
    starts: list[Place]


@dataclass(frozen=True)
class Partitioner:
    days: Mapping[Period, DayLayout]
    tasks: list[int]  # which task writes each shard
    width: int  # values a row

    def partition(self, batches: Iterable[Batch]) -> Iterator[pa.RecordBatch]:
        for rows, shards in self.chunks((batch, batch.values) for batch in batches):
            yield from self.blocks(rows, shards)

    def chunks(self, batches: Iterable[tuple[Batch, pa.Table]]) -> Iterator[tuple[pa.Table, NDArray[np.int32]]]:
        """Given each batch with the columns that its shards need, yield many rows at a time with the shard of each."""
        held, shards, size = list[pa.Table](), list[NDArray[np.int32]](), max(VALUES_A_CHUNK // self.width, 1)
        for batch, values in batches:
            if batch.day is None or batch.day not in self.days or not len(batch.time):
                continue
            order, own = _shards(self.days[batch.day], *batch.origin, batch.time, batch.position, size)
            if batch.part is None:
                values = values.append_column(ROW_ID, pa.array(_ids_without_places(batch, order)))
            held.append(with_columns(values, batch.for_shards | {ORDER: pa.array(order)}))
            shards.append(own)
            if sum(map(len, held)) >= size:
                yield concatenated(held), np.concatenate(shards)
                held, shards = [], []
        if held:
            yield concatenated(held), np.concatenate(shards)

    def blocks(self, rows: pa.Table, shards: NDArray[np.int32]) -> Iterator[pa.RecordBatch]:
        by_shard = np.argsort(shards, kind="stable")
        rows = pa.table([_narrowed(values) for values in rows.columns], rows.column_names)
        rows, shards = rows.take(by_shard), shards[by_shard]
        size = max(VALUES_A_BLOCK // self.width, 1)
        for start, stop in runs(shards):
            for some in rows.slice(start, stop - start).to_batches(size):
                yield block(self.tasks[shards[start]], int(shards[start]), some)


def block(task: int, shard: int, content: pa.Table | pa.RecordBatch) -> pa.RecordBatch:
    numbers = (pa.array([number], pa.int32()) for number in (task, shard))
    return pa.record_batch([*numbers, packed(content)], ["task", "shard", "rows"])


def gather(batches: Iterator[pa.RecordBatch], others: dict[int, list[pa.Table]]) -> Iterator[tuple[int, pa.Table]]:
    """Yield each of this task's shards, shuffled in an order that does not depend on how its blocks arrived.

    Blocks that hold anything but rows are put in `others`, before the first shard is yielded.
    """
    blocks: dict[int, list[pa.Table]] = defaultdict(list)
    joined: dict[int, list[pa.Table]] = defaultdict(list)
    for batch in batches:
        for shard, content in zip(batch["shard"].to_pylist(), batch["rows"], strict=True):
            if ORDER not in (table := unpacked(content)).column_names:
                others.setdefault(shard, []).append(table)
                continue
            blocks[shard].append(table)
            # A column of a few rows takes far more memory than its values.
            if len(blocks[shard]) == BLOCKS_JOINED_AT_ONCE:
                joined[shard].append(concatenated(blocks[shard]).combine_chunks())
                blocks[shard] = []
    for shard in sorted(blocks):
        rows = concatenated(joined.pop(shard, []) + blocks.pop(shard))
        order = rows[ORDER].to_numpy()
        if ROW_ID not in rows.column_names:  # The rank depends only on the row's time and its place in its file.
            rows = rows.append_column(ROW_ID, pa.array((order >> (64 - IDENTITY_BITS)).view(np.int64)))
        yield shard, rows.drop_columns(ORDER).take(np.argsort(order))


def concatenated(tables: list[pa.Table]) -> pa.Table:
    """Concatenate the tables. Ids that are integers in some and text in others become text."""
    if len(schemas := {table.schema for table in tables}) > 1:
        texts = {field.name for schema in schemas for field in schema if field.type in (pa.string(), ENCODED)}
        tables = [t.cast(pa.schema((f.name, pa.string()) if f.name in texts else f for f in t.schema)) for t in tables]
    return pa.concat_tables(tables, promote_options="permissive")


def _ids_without_places(batch: Batch, order: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Identify a query's rows by all that a metric sees of them. Those that share an identity are interchangeable."""
    names = [
        name for name in batch.values.column_names if name in (GROUP, REQUEST) or name.startswith(label_column(""))
    ]
    identity = row_hashes(batch.values.select(names), batch.time) >> (64 - IDENTITY_BITS)
    return (order >> IDENTITY_BITS << IDENTITY_BITS | identity).view(np.int64)


def _narrowed(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast integers to the smallest type that holds them, which is much faster than compressing them."""
    if values.type != pa.int64():
        return values
    least, most = (bound or 0 for bound in pc.min_max(values).as_py().values())
    fitting = (
        kind for kind in (np.int8, np.int16, np.int32) if np.iinfo(kind).min <= least and most <= np.iinfo(kind).max
    )
    return values.cast(pa.from_numpy_dtype(next(fitting, np.int64)), safe=False)


def _shards(
    layout: DayLayout, file: str, block: int, time: NDArray[np.int64], position: NDArray[np.int64], stretch: int
) -> tuple[NDArray[np.uint64], NDArray[np.int32]]:
    """Return each row's random rank and its shard. Both are the same whenever the same files are read."""
    slices = np.zeros(len(time), np.int32)
    for start in layout.starts:
        tied = position >= start[3] if (file, block) == start[1:3] else (file, block) > start[1:3]
        slices += (time > start[0]) | ((time == start[0]) & tied)
    seed = salt(file, str(block))
    order = mixed(position ^ seed ^ mixed(time).view(np.int64))
    spread = max(stretch // (ROWS_A_TARGET_SHARD * max(len(layout.starts) + 1, SLICES)), 1)
    first = seed % layout.parts + position // stretch * spread
    parts = (first + (order % min(layout.parts, spread)).astype(np.int64)) % layout.parts
    # The low bits chose the part, and sorting goes by the high ones.
    return order, layout.first + slices * layout.parts + parts.astype(np.int32)
