"""The second pass over the logs lays out the shards, shuffles rows into them, and writes them on executors."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from freshrank.periods import Period
from freshrank.records.manifest import Shard
from freshrank.records.schema import Schema
from freshrank.records.shards import write_shard
from freshrank.storage.location import Location
from freshrank.storage.transfers import filling
from freshrank_jobs.extract.batches import Batcher
from freshrank_jobs.extract.partitioning import BLOCKS, DayLayout, Partitioner, gather
from freshrank_jobs.extract.remembering import FOR_A_RANGE, FOR_THE_DRIVER, Remembering, Written, with_answers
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


def write_shards(
    given: DataFrame, batcher: Batcher, days: Mapping[Period, DayToWrite], remembering: Remembering | None
) -> tuple[dict[ShardName, Shard], list[Written]]:
    """Write `SLICE-PART.*` in each day's folder. A task that runs twice writes the same files, and is counted once."""
    schema = Schema.of(batcher.spec)
    width = schema.fields + schema.numbers + schema.sequence_items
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
    deal = partial(remembering.dealt, partitioner) if remembering else partitioner.partition
    blocks = given.mapInArrow(lambda batches: deal(batcher.batches(batches)), BLOCKS)
    with _with_answers(blocks, remembering, tasks) if remembering else nullcontext(blocks) as all_blocks:
        by_task = all_blocks.repartitionById(max(tasks, default=0) + 1, "task")
        write = partial(_write, schema.model_dump_json(), names, folders)
        results = by_task.mapInArrow(write, "number int, result string").collect()
    shards = {names[number]: Shard.model_validate_json(result) for number, result in results if number >= 0}
    return shards, [json.loads(result) for number, result in results if number == FOR_THE_DRIVER]


@contextmanager
def _with_answers(blocks: DataFrame, remembering: Remembering, tasks: list[int]) -> Iterator[DataFrame]:
    """Yield the blocks of rows, together with the answers that the ranges' tasks give to the other blocks."""
    blocks, for_a_range = blocks.persist(StorageLevel.DISK_ONLY), sql.col("shard") == FOR_A_RANGE
    # A range that gets no block still has its part of each snapshot to write.
    every_range = blocks.sparkSession.range(0, remembering.ranges, 1, 1).select(
        sql.col("id").cast("int"), sql.lit(FOR_A_RANGE), sql.lit(None).cast("binary")
    )
    by_range = blocks.where(for_a_range).union(every_range).repartitionById(remembering.ranges, "task")
    try:
        yield blocks.where(~for_a_range).union(by_range.mapInArrow(partial(remembering.answered, tasks), BLOCKS))
    finally:
        blocks.unpersist()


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
    schema, others = Schema.model_validate_json(schema_json), dict[int, list[pa.Table]]()
    for number, unanswered in gather(batches, others):
        name, rows = names[number], with_answers(unanswered, others.pop(number, []), schema)
        with filling(folders[name.day]) as folder:
            shard = write_shard(rows, schema, name.day, folder / name.stem)
        yield _result(number, shard.model_dump_json())
    for report in others.get(FOR_THE_DRIVER, []):
        yield _result(FOR_THE_DRIVER, report["written"][0].as_py())


def _result(number: int, content: str) -> pa.RecordBatch:
    return pa.record_batch({"number": pa.array([number], pa.int32()), "result": [content]})
