"""Has Spark compute what the spec's query, joins and expressions give. Other columns never enter the JVM."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from itertools import groupby

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import BooleanType

from freshrank.errors import InputError
from freshrank.logs.files import FAULT, LINE
from freshrank.logs.parts import POSITION
from freshrank.logs.rejections import FILTERED
from freshrank.logs.times import needs_spark
from freshrank.spec.logs import Logs
from freshrank.spec.names import mentioned
from freshrank_jobs.extract.batches import TIMESTAMP
from freshrank_jobs.extract.expressions import Evaluator, timestamp_of
from freshrank_jobs.extract.frames import column, frame_of, settled_schema, with_fault
from freshrank_jobs.extract.joins import Lookup
from freshrank_jobs.extract.reading import CHECKED, DAY, PART, Reader, packed

# The reason for which the reader set a row aside, before any expression saw it.
_UNREAD = "__unread"


@dataclass(frozen=True)
class Shaper:
    spark: SparkSession
    logs: Logs
    lookups: Sequence[Lookup]
    outputs: Mapping[str, tuple[str, str]]  # more columns to compute, each with its role and its expression
    used: Collection[str]  # the columns that are converted afterwards
    where: str  # describes the logs in errors
    periods: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # their bounds, if each is read by itself

    def of_parts(self, reader: Reader, has_windows: bool) -> DataFrame:
        """Return each row's part and position, and what was computed for it, in the order of the parts."""
        logs, tasks = self.logs, reader.tasks(1 if reader.most_rows else self.spark.sparkContext.defaultParallelism)
        read = [name for name in dict.fromkeys(reader.columns) if name in self._mentioned]
        columns, day = settled_schema(reader, read), sql.lit(list(reader.days))[sql.col(PART)]
        # A window sees the rows of one period, whichever others happen to be read with it.
        periods = [list(own) for _, own in groupby(range(len(reader.days)), reader.days.__getitem__)]
        groups = [[range(at, at + 1) for at in own] for own in periods] if has_windows else [tasks]
        frames = [frame_of(self.spark, reader, own, columns, logs.timezone).drop(LINE) for own in groups]
        frame = united([self._shaped(each, reader.columns, day) for each in frames])
        computed = [name for name in frame.columns if name in self.used and (name in logs.derive or name not in read)]
        frame = self._selected(frame, [*computed, PART, POSITION])
        if has_windows or not all(lookup.is_small for lookup in self.lookups):
            task = sql.lit([number for number, parts in enumerate(tasks) for _ in parts])[sql.col(PART)]
            frame = frame.repartitionById(len(tasks), task).sortWithinPartitions(PART, POSITION)
        return frame

    def of_query(self, result: DataFrame, day: str) -> DataFrame:
        frame = self._shaped(result, result.columns, sql.lit(day)).withColumn(DAY, sql.lit(day))
        return self._selected(frame, [*(name for name in frame.columns if name in self.used), DAY, LINE])

    def _shaped(self, frame: DataFrame, logged: Collection[str], day: Column) -> DataFrame:
        logs, evaluator, present = self.logs, self._evaluator, set(logged)
        frame = frame.withColumn(_UNREAD, sql.col(FAULT))
        for lookup in self.lookups:
            added = tuple(n for n in lookup.reader.columns if n not in present and n in {*self._mentioned, *self.used})
            if (key := (id(lookup), added)) not in self._lookup_frames:
                self._lookup_frames[key] = lookup.frames(self.spark, logs, added)
            if lookup.is_dated and not logs.by_day:
                day = sql.to_date(timestamp_of(frame, logs)).cast("string")
            time = self._time(frame, day) if lookup.served and lookup.needs_time else sql.lit(0)
            frame, present = lookup.joined(frame, self._lookup_frames[key], day, time, self.where), present | set(added)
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

    def _time(self, frame: DataFrame, day: Column) -> Column:
        """Return each row's time within its period, or the period's last moment if it has none."""
        time = sql.unix_micros(timestamp_of(frame, self.logs)) if self.logs.time in frame.columns else sql.lit(None)
        if not self.periods:
            return time
        bounds = sql.map_from_arrays(sql.lit(list(self.periods)), sql.lit(list(map(list, self.periods.values()))))[day]
        return sql.greatest(bounds[0], sql.least(time, bounds[1] - 1))

    def _selected(self, frame: DataFrame, names: list[str]) -> DataFrame:
        names = names + [name for name in frame.columns if name.startswith(CHECKED)]
        return frame.select(*map(column, [*names, *self.outputs, FAULT, *[TIMESTAMP] * (TIMESTAMP in frame.columns)]))

    def _has_pattern(self, frame: DataFrame) -> bool:
        return needs_spark(self.logs) and self.logs.time in self.used and self.logs.time in frame.columns

    @cached_property
    def _mentioned(self) -> set[str]:
        logs = self.logs
        expressions = [*logs.derive.values(), logs.where or "", *(source for _, source in self.outputs.values())]
        timed = needs_spark(logs) or any(lookup.needs_time for lookup in self.lookups)
        keys = [key for lookup in self.lookups for key in lookup.join.keys]
        return {*mentioned(expressions), *keys, *[logs.time or ""] * timed}

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator(self.logs, self.where)

    @cached_property
    def _lookup_frames(self) -> dict[object, tuple[DataFrame, DataFrame | None]]:
        return {}


def united(frames: Sequence[DataFrame]) -> DataFrame:
    return reduce(partial(DataFrame.unionByName, allowMissingColumns=True), frames)


def in_packs(frame: DataFrame) -> DataFrame:
    """Return the rows as a few large values, which Spark stores and hands over again at almost no cost."""

    def pack(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return (pa.record_batch({"rows": packed(batch, "lz4")}) for batch in batches if len(batch))

    return frame.mapInArrow(pack, "rows binary")
