"""The second pass: shuffles rows into shards, and writes each shard on an executor."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from freshrank.periods import Period
from freshrank.records.keys import salt
from freshrank.records.manifest import Shard
from freshrank.records.schema import Schema
from freshrank.records.shards import write_shard
from freshrank_jobs.stages.extract.columns import REJECTED, TIME
from freshrank_jobs.stages.extract.reading import BLOCK, FILE, POSITION
from freshrank_jobs.stages.extract.survey import DAY, Boundaries, place, shuffle_key

# Counted in values, so that a task's memory does not depend on how many features there are.
SHARD_VALUES = 10_000_000
_SHARD = "__shard"


@dataclass(frozen=True)
class ShardName:
    day: Period
    slice: int
    part: int

    @property
    def stem(self) -> str:
        return f"{self.slice:02}-{self.part:05}"


def write_shards(
    rows: DataFrame, schema: Schema, days: Mapping[Period, tuple[int, Boundaries]], folder: Path
) -> dict[ShardName, Shard]:
    """Write `folder/DAY/SLICE-PART.*`, given each day's row count and boundaries."""
    width = schema.fields + schema.numbers
    names: list[ShardName] = []
    layout = []
    for day, (count, boundaries) in days.items():
        slices = len(boundaries.starts) + 1
        parts = max(math.ceil(count * width / slices / SHARD_VALUES), 1)
        layout.append((day, len(names), parts, [list(start) for start in boundaries.starts]))
        names += [
            ShardName(day, boundaries.first_index + index, part) for index in range(slices) for part in range(parts)
        ]

    spark = rows.sparkSession
    starts = pa.list_(pa.struct({TIME: pa.int64(), FILE: pa.string(), BLOCK: pa.int64(), POSITION: pa.int64()}))
    types = pa.schema({DAY: pa.string(), "__first": pa.int32(), "__parts": pa.int32(), "__starts": starts})
    entries = [dict(zip(types.names, (*entry[:3], list(map(tuple, entry[3]))), strict=True)) for entry in layout]
    layouts = sql.broadcast(spark.createDataFrame(pa.Table.from_pylist(entries, types)))
    most = max(len(boundaries.starts) for _, boundaries in days.values())
    # Spelt out, because Spark compiles this and only interprets `filter` over an array.
    passed = [sql.when(place() >= sql.get("__starts", at), 1).otherwise(0) for at in range(most)]
    shard = sql.col("__first") + sum(passed, sql.lit(0)) * sql.col("__parts") + sql.pmod("__order", "__parts")

    values = [name for name in rows.columns if name not in (DAY, REJECTED, TIME, FILE, BLOCK, POSITION)]
    total = sum(count for count, _ in days.values())
    tasks = max(math.ceil(total * width / SHARD_VALUES), spark.sparkContext.defaultParallelism)
    written = (
        rows.where(sql.col(REJECTED).isNull())
        .join(layouts, DAY)
        .withColumn("__order", shuffle_key())
        .select(shard.cast("int").alias(_SHARD), "__order", *values)
        .repartition(tasks, _SHARD)
        .sortWithinPartitions(_SHARD, "__order")
        .drop("__order")
        .mapInArrow(partial(_write_partition, schema.model_dump_json(), names, folder), "number int, shard string")
    )
    return {names[number]: Shard.model_validate_json(shard) for number, shard in written.collect()}


def _write_partition(
    schema_json: str, names: list[ShardName], folder: Path, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    schema = Schema.model_validate_json(schema_json)
    for number, pieces in groupby(_by_shard(batches), key=itemgetter(0)):
        name = names[number]
        # 32 bits that name the shard, then 32 that count its rows.
        first_row_id = salt(name.day, name.stem) >> 32 << 32
        shard = write_shard(
            (table for _, table in pieces), schema, name.day, folder / name.day / name.stem, first_row_id
        )
        yield pa.record_batch({"number": pa.array([number], pa.int32()), "shard": [shard.model_dump_json()]})


def _by_shard(batches: Iterator[pa.RecordBatch]) -> Iterator[tuple[int, pa.Table]]:
    for batch in batches:
        numbers = batch[_SHARD].to_numpy()
        for start, stop in pairwise([*np.flatnonzero(np.diff(numbers, prepend=-1)), len(numbers)]):
            yield int(numbers[start]), pa.Table.from_batches([batch.slice(start, stop - start)])
