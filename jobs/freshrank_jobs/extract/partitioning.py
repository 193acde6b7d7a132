"""Assigns rows to shards on the executors. Rows cross Spark's shuffle as blocks of columns, not one by one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.features.keys import CROSS_MULTIPLIER, salt
from freshrank.periods import Period
from freshrank_jobs.extract.columns import TIME
from freshrank_jobs.extract.direct import Direct, DirectReader
from freshrank_jobs.extract.frames import BLOCK, PATH, POSITION, from_url
from freshrank_jobs.extract.survey import DAY, SLICES, Place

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
    direct: Direct


@dataclass(frozen=True)
class Partitioner:
    days: Mapping[Period, DayLayout]
    inputs: Mapping[str, str]  # the model's name for each column
    tasks: list[int]  # which task writes each shard
    width: int  # values a row

    def partition(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        reader, reading, size = None, None, max(VALUES_A_CHUNK // self.width, 1)
        for chunk in _chunks(batches, size):
            for (day, url, block), rows in _by_source(chunk):
                layout, position = self.days[day], rows[POSITION].to_numpy()
                order, shards = _shards(layout, url.rpartition("/")[2], block, rows[TIME].to_numpy(), position, size)
                columns = {name: rows[name] for name in rows.column_names if name not in (TIME, POSITION)}
                if layout.direct:
                    if reader is None or reading != (day, url):
                        reader, reading = DirectReader(from_url(url), layout.direct), (day, url)
                    found = reader.take(position)
                    columns |= {self.inputs[name]: _narrowed(found[name]) for name in layout.direct}
                yield from self._blocks(pa.table(columns | {ORDER: order}), shards)

    def _blocks(self, rows: pa.Table, shards: NDArray[np.int32]) -> Iterator[pa.RecordBatch]:
        by_shard = np.argsort(shards, kind="stable")
        rows, shards = rows.take(by_shard), shards[by_shard]
        size = max(VALUES_A_BLOCK // self.width, 1)
        for start, stop in _runs(shards):
            for block in rows.slice(start, stop - start).to_batches(size):
                with pa.ipc.new_stream(sink := pa.BufferOutputStream(), block.schema) as stream:
                    stream.write(block)
                shard = int(shards[start])
                numbers = (pa.array([number], pa.int32()) for number in (self.tasks[shard], shard))
                yield pa.record_batch([*numbers, pa.array([sink.getvalue().to_pybytes()])], ["task", "shard", "rows"])


def gather(batches: Iterator[pa.RecordBatch]) -> Iterator[tuple[int, pa.Table]]:
    """Yield each of this task's shards, shuffled in an order that does not depend on how its blocks arrived."""
    blocks: dict[int, list[pa.Table]] = defaultdict(list)
    joined: dict[int, list[pa.Table]] = defaultdict(list)
    for batch in batches:
        for shard, content in zip(batch["shard"].to_pylist(), batch["rows"], strict=True):
            blocks[shard].append(pa.ipc.open_stream(content.as_buffer()).read_all())
            # A column of a few rows takes far more memory than its values.
            if len(blocks[shard]) == BLOCKS_JOINED_AT_ONCE:
                joined[shard].append(_concatenated(blocks[shard]).combine_chunks())
                blocks[shard] = []
    for shard in sorted(blocks):
        rows = _concatenated(joined.pop(shard, []) + blocks.pop(shard))
        yield shard, rows.drop_columns(ORDER).take(np.argsort(rows[ORDER].to_numpy()))


def _concatenated(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")


def _narrowed(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast integers to the smallest type that holds them, which is much faster than compressing them."""
    if values.type != pa.int64():
        return values
    least, most = (bound or 0 for bound in pc.min_max(values).as_py().values())
    fitting = (
        kind for kind in (np.int8, np.int16, np.int32) if np.iinfo(kind).min <= least and most <= np.iinfo(kind).max
    )
    return values.cast(pa.from_numpy_dtype(next(fitting, np.int64)), safe=False)


def _chunks(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.Table]:
    held: list[pa.RecordBatch] = []
    for batch in batches:
        for start in range(0, len(batch), size):
            held.append(batch.slice(start, size))
            if sum(map(len, held)) >= size:
                yield pa.Table.from_batches(held)
                held = []
    if held:
        yield pa.Table.from_batches(held)


def _by_source(rows: pa.Table) -> Iterator[tuple[tuple[Period, str, int], pa.Table]]:
    """Yield the rows of each day and file split, in file order."""
    source = np.zeros(len(rows), np.int64)
    for name in (DAY, PATH, BLOCK):
        encoded = pc.dictionary_encode(rows[name]).combine_chunks()
        source = source * len(encoded.dictionary) + encoded.indices.to_numpy()
    order, values = np.lexsort([rows[POSITION].to_numpy(), source]), rows.drop_columns([DAY, PATH, BLOCK])
    for start, stop in _runs(source[order]):
        day, url, block = (rows[name][order[start]].as_py() for name in (DAY, PATH, BLOCK))
        yield (day, url, block), values.take(order[start:stop])


def _shards(
    layout: DayLayout, file: str, block: int, time: NDArray[np.int64], position: NDArray[np.int64], stretch: int
) -> tuple[NDArray[np.uint64], NDArray[np.int32]]:
    """Return each row's random rank and its shard. Both are the same whenever the same files are read."""
    slices = np.zeros(len(time), np.int32)
    for start in layout.starts:
        tied = position >= start[3] if (file, block) == start[1:3] else (file, block) > start[1:3]
        slices += (time > start[0]) | ((time == start[0]) & tied)
    seed = salt(file, str(block))
    order = _mixed(position ^ seed ^ _mixed(time).view(np.int64))
    spread = max(stretch // (ROWS_A_TARGET_SHARD * max(len(layout.starts) + 1, SLICES)), 1)
    first = seed % layout.parts + position // stretch * spread
    parts = (first + (order % min(layout.parts, spread)).astype(np.int64)) % layout.parts
    # The low bits chose the part, and sorting goes by the high ones.
    return order, layout.first + slices * layout.parts + parts.astype(np.int32)


def _mixed(values: NDArray[np.int64]) -> NDArray[np.uint64]:
    mixed = values.view(np.uint64)
    for _ in range(2):
        mixed = mixed * np.uint64(CROSS_MULTIPLIER)
        mixed ^= mixed >> np.uint64(32)
    return mixed


def _runs(values: NDArray[np.integer]) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each run of equal values."""
    return pairwise([0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)])
