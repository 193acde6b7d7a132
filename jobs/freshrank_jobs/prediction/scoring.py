"""Scores rows that have been read: in this process for a file, and in Spark's tasks for a folder."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.parquet as pq

from freshrank.history.bundle import Bundle
from freshrank.history.samples import from_the_snapshot
from freshrank.startup import hide_gpus
from freshrank.storage.scratch import scratch
from freshrank_jobs.extract.engine import Engine
from freshrank_jobs.extract.reader import Logged
from freshrank_jobs.mlflow_model.freshrank_pyfunc import Export, calls
from freshrank_jobs.prediction.reading import Rows

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# It is given a list of values for each input, and returns a list of scores for each label.
Model = Callable[[Mapping[str, Sequence[Any]]], Mapping[str, list[float]]]


@dataclass(frozen=True)
class Scoring:
    rows: Rows
    sent: Bundle | None  # has the counters and sequences that callers of this model send

    @property
    def result(self) -> pa.Schema:
        return pa.schema([*self.rows.kept, *((label, pa.float64()) for label in self.rows.schema.labels)])

    def in_this_process(self, model: Model, start_spark: Callable[[], "SparkSession"]) -> Iterator[pa.Table]:
        """Every row is read before any is scored, so that a bad one leaves no half result."""
        return self._scored(list(self.rows.converted(self.rows.shaping(Engine()).logged(start_spark))), model)

    def in_spark(self, spark: "SparkSession", export: Path, folder: Path) -> int:
        """Write a Parquet file for each task, whose names are in the order of the rows. Return how many rows."""

        def work(task: int, logged: Iterator[Logged]) -> int:
            tables = self._scored(self.rows.converted(logged), loaded(export).scores)
            return write_parquet(tables, self.result, folder / f"part-{task:05}.parquet")

        with scratch() as indexes:
            engine = Engine(lambda: spark, indexes, has_executors=True)
            return sum(self.rows.shaping(engine).map(engine, work))

    def _scored(self, converted: Iterable[tuple[pa.Table, pa.Table]], model: Model) -> Iterator[pa.Table]:
        schema = self.rows.schema
        for inputs, kept in converted:
            remembered = from_the_snapshot(self.sent, inputs) if self.sent and len(inputs) else {}
            scores: dict[str, list[float]] = {label: [] for label in schema.labels}
            columns = {name: schema.as_sent(at, inputs[name].to_pylist()) for at, name in schema.served_inputs.items()}
            for call in calls(columns | remembered):
                found = model(call)
                for label, own in scores.items():
                    own += found[label]
            yield pa.table([*kept.columns, *scores.values()], schema=self.result)


@cache
def loaded(export: Path) -> Export:
    hide_gpus()
    return Export(export)


def write_parquet(tables: Iterable[pa.Table], schema: pa.Schema, path: Path) -> int:
    count = 0
    with pq.ParquetWriter(path, schema) as writer:
        for table in tables:
            writer.write_table(table)
            count += len(table)
    return count
