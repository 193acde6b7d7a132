"""The second pass over the logs lays out the shards, shuffles rows into them, and writes them on executors."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame

from freshrank.features.keys import salt
from freshrank.periods import Period
from freshrank.records.manifest import Shard
from freshrank.records.schema import Schema
from freshrank.records.shards import write_shard
from freshrank.storage.location import Location
from freshrank.storage.transfers import filling
from freshrank_jobs.extract.batches import Batcher
from freshrank_jobs.extract.partitioning import BLOCKS, DayLayout, Partitioner, gather
from freshrank_jobs.extract.survey import Boundaries

# Sizes are counted in values, so that a task's memory does not depend on how many features there are.
SHARD_VALUES = 10_000_000


@dataclass(frozen=True)
class ShardName:
    day: Period
    slice: int
    part: int

    @property
    def stem(self) -> str:
        return f"{self.slice:02}-{self.part:05}"


@dataclass(frozen=True)
class DayToWrite:
    rows: int
    boundaries: Boundaries
    folder: Location


def write_shards(given: DataFrame, batcher: Batcher, days: Mapping[Period, DayToWrite]) -> dict[ShardName, Shard]:
    """Write `SLICE-PART.*` in each day's folder. A task that runs twice writes the same files, and is counted once."""
    schema = Schema.of(batcher.spec)
    width = schema.fields + schema.numbers
    names, sizes, layouts = list[ShardName](), list[float](), {}
    for day, content in days.items():
        starts, first = content.boundaries.starts, content.boundaries.first_index
        slice_values = content.rows * width / (len(starts) + 1)
        parts = math.ceil(slice_values / SHARD_VALUES)
        layouts[day] = DayLayout(len(names), parts, starts)
        names += [ShardName(day, first + index, part) for index in range(len(starts) + 1) for part in range(parts)]
        sizes += [slice_values / parts] * (len(names) - len(sizes))
    tasks = _tasks(sizes, min(sum(sizes) / given.sparkSession.sparkContext.defaultParallelism, SHARD_VALUES))
    folders, partitioner = {day: content.folder for day, content in days.items()}, Partitioner(layouts, tasks, width)
    written = (
        given.mapInArrow(lambda batches: partitioner.partition(batcher.batches(batches)), BLOCKS)
        .repartitionById(tasks[-1] + 1, "task")
        .mapInArrow(partial(_write, schema.model_dump_json(), names, folders), "number int, shard string")
    )
    return {names[number]: Shard.model_validate_json(shard) for number, shard in written.collect()}


def _tasks(sizes: list[float], values_a_task: float) -> list[int]:
    """Return the task that writes each shard. Small shards share a task."""
    tasks, task, load = [], 0, 0.0
    for size in sizes:
        if load and load + size / 2 > values_a_task:
            task, load = task + 1, 0
        tasks.append(task)
        load += size
    return tasks


def _write(
    schema_json: str, names: list[ShardName], folders: Mapping[Period, Location], batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    schema = Schema.model_validate_json(schema_json)
    for number, rows in gather(batches):
        name = names[number]
        # A row id has 32 bits that name the shard, and then 32 that count its rows.
        first_row_id = salt(name.day, name.stem) >> 32 << 32
        with filling(folders[name.day]) as folder:
            shard = write_shard(rows, schema, name.day, folder / name.stem, first_row_id)
        yield pa.record_batch({"number": pa.array([number], pa.int32()), "shard": [shard.model_dump_json()]})
