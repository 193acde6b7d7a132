"""Has Spark compute what the spec's query and expressions give. Other columns never enter the JVM."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import groupby

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import BooleanType, StructType

from freshrank.errors import InputError
from freshrank.logs.column_types import plain
from freshrank.logs.files import FAULT, LINE
from freshrank.logs.logged_column import require_columns
from freshrank.logs.parts import POSITION
from freshrank.logs.rejections import FILTERED
from freshrank.logs.times import needs_spark
from freshrank.spec.logs import Logs
from freshrank.spec.names import mentioned
from freshrank_jobs.extract.batches import TIMESTAMP
from freshrank_jobs.extract.expressions import Evaluator, timestamp_of
from freshrank_jobs.extract.frames import column, frame_of, settled_schema, with_fault
from freshrank_jobs.extract.joins import JOIN_TIME, Joins
from freshrank_jobs.extract.reading import DAY, PART, Reader, in_plain_types, packed, runs

# The reason for which the reader set a row aside, before any expression saw it.
_UNREAD = "__unread"


@dataclass(frozen=True)
class Shaper:
    spark: SparkSession
    logs: Logs
    joins: Joins | None  # unless the reader has them
    outputs: Mapping[str, tuple[str, str]]  # more columns to compute, each with its role and its expression
    used: Collection[str]  # the columns that are converted afterwards
    where: str  # describes the logs in errors

    def of_parts(self, reader: Reader, has_windows: bool) -> DataFrame:
        """Return each row's part and position, and what was computed for it, in the order of the parts."""
        logs, tasks = self.logs, reader.tasks(1 if reader.most_rows else self.spark.sparkContext.defaultParallelism)
        read = [name for name in dict.fromkeys(reader.columns) if name in self._mentioned]
        columns, day = settled_schema(reader, read), sql.lit(list(reader.days))[sql.col(PART)]
        # A window sees the rows of one period, whichever others happen to be read with it.
        periods = [list(own) for _, own in groupby(range(len(reader.days)), reader.days.__getitem__)]
        groups = [[range(at, at + 1) for at in own] for own in periods] if has_windows else [tasks]
        frames = [frame_of(self.spark, reader, own, columns, logs.timezone).drop(LINE) for own in groups]
        frame = united([self._shaped(each, day) for each in frames])
        computed = [name for name in frame.columns if name in self._kept and (name in logs.derive or name not in read)]
        frame = self._selected(frame, [*computed, PART, POSITION])
        if has_windows:
            task = sql.lit([number for number, parts in enumerate(tasks) for _ in parts])[sql.col(PART)]
            frame = frame.repartitionById(len(tasks), task).sortWithinPartitions(PART, POSITION)
        return frame

    def of_query(self, result: DataFrame, day: str) -> DataFrame:
        frame = self._shaped(result, sql.lit(day)).withColumn(DAY, sql.lit(day))
        return self._selected(frame, [*(name for name in frame.columns if name in self._kept), DAY, LINE])

    def _shaped(self, frame: DataFrame, day: Column) -> DataFrame:
        logs, evaluator = self.logs, self._evaluator
        frame = self._joined(self.joins, frame.withColumn(DAY, day)) if self.joins else frame
        frame = frame.withColumn(_UNREAD, sql.col(FAULT))
        derived = {name: (f"the derived column {name}", source) for name, source in logs.derive.items()}
        frame = evaluator.with_all(frame, derived)
        if logs.where:
            frame = evaluator.evaluated(frame, "__kept", "logs.where", logs.where)
            kind = frame.schema["__kept"].dataType
            if not (isinstance(kind, BooleanType) or logs.where in frame.columns):
                raise InputError(f"logs.where ({logs.where}) gives {kind.simpleString():.80}. Make it true or false.")
            kept = sql.col("__kept").cast("boolean")
            # A row that is dropped is not held against the logs for what is wrong with its derived columns.
            frame = frame.withColumn(FAULT, sql.when(kept.isNull() | kept, sql.col(FAULT)).otherwise(sql.col(_UNREAD)))
            frame = with_fault(frame, ~kept.eqNullSafe(True), FILTERED)
        frame = evaluator.with_all(frame, self.outputs)
        return frame.withColumn(TIMESTAMP, timestamp_of(frame, logs)) if self._has_pattern(frame) else frame

    def _joined(self, joins: Joins, frame: DataFrame) -> DataFrame:
        logs, wanted = self.logs, {*self._mentioned, *self.used, PART, POSITION, FAULT, LINE, DAY}
        require_columns([*frame.columns, *joins.columns.names], [key for j in logs.joins for key in j.keys], self.where)
        names = [name for name in frame.columns if name in wanted and name not in joins.columns.names]
        if joins.needs_spark:
            sources = set(mentioned(logs.definition(logs.time or "")))
            derived = {
                name: (f"the derived column {name}", own) for name, own in logs.derive.items() if name in sources
            }
            # The time may rest on a joined column. Such a column is the same in every served copy.
            frame = _with_joins(joins, frame, names) if sources & set(joins.columns.names) else frame
            aliases = {f"__logged_{at}": name for at, name in enumerate(names)}
            frame = self._evaluator.with_all(frame.withColumns({a: column(n) for a, n in aliases.items()}), derived)
            time = timestamp_of(frame, logs).alias(JOIN_TIME)
            frame, names = frame.select(*(sql.col(a).alias(n) for a, n in aliases.items()), time), [*names, JOIN_TIME]
        return _with_joins(joins, frame, names)

    def _selected(self, frame: DataFrame, names: list[str]) -> DataFrame:
        return frame.select(*map(column, [*names, *self.outputs, FAULT, *[TIMESTAMP] * (TIMESTAMP in frame.columns)]))

    def _has_pattern(self, frame: DataFrame) -> bool:
        return needs_spark(self.logs) and self.logs.time in self.used and self.logs.time in frame.columns

    @cached_property
    def _mentioned(self) -> set[str]:
        logs = self.logs
        expressions = [*logs.derive.values(), logs.where or "", *(source for _, source in self.outputs.values())]
        inputs = self.joins.inputs if self.joins else ()
        return {*mentioned(expressions), *inputs, *[logs.time or ""] * needs_spark(logs)}

    @cached_property
    def _kept(self) -> set[str]:
        return {*self.used, *(self.joins.schema.names if self.joins else ())}

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.logs, self.where)


def _with_joins(joins: Joins, frame: DataFrame, names: list[str]) -> DataFrame:
    """Return these columns, and after them those that the joins add."""
    frame = frame.select(*(column(name).alias(f"c{at}") for at, name in enumerate(names)))
    added = from_arrow_schema(pa.schema(f.with_type(plain(f.type)) for f in joins.schema), prefer_timestamp_ntz=True)
    schema = StructType([*frame.schema.toNullable(), *added])
    carried = to_arrow_schema(schema, timezone="UTC")

    def work(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for rows in (in_plain_types(pa.table(batch).rename_columns(names)) for batch in batches):
            for start, stop in runs(rows[DAY].combine_chunks().dictionary_encode().indices.to_numpy()):
                for piece in joins.apply(rows.slice(start, stop - start), rows[DAY][start].as_py()):
                    yield from in_plain_types(piece).rename_columns(carried.names).cast(carried).to_batches()

    return frame.mapInArrow(work, schema).toDF(*names, *added.names)


def united(frames: Sequence[DataFrame]) -> DataFrame:
    return reduce(partial(DataFrame.unionByName, allowMissingColumns=True), frames)


def in_packs(frame: DataFrame) -> DataFrame:
    """Return the rows as a few large values, which Spark stores and hands over again at almost no cost."""

    def pack(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return (pa.record_batch({"rows": packed(batch, "lz4")}) for batch in batches if len(batch))

    return frame.mapInArrow(pack, "rows binary")
