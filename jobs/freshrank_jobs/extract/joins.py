"""Joins a table, or a daily snapshot of one, to the logs. Keys match as ids, so the integer 42 finds the text "42"."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import and_

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import IntegralType

from freshrank.errors import InputError
from freshrank.logs.files import FAULT, LINE
from freshrank.logs.ids import as_ids
from freshrank.logs.logged_column import require_columns
from freshrank.logs.rejections import Reason, Rejection
from freshrank.periods import Period
from freshrank.spec.logs import Join, Logs
from freshrank_jobs.extract.frames import by_arrow, column, frame_of, settled_schema, translate_errors, with_fault
from freshrank_jobs.extract.reading import PART, Reader

BROADCAST_BYTES = 10 << 20
_SNAPSHOT = "__snapshot"


@dataclass(frozen=True)
class Lookup:
    join: Join
    reader: Reader  # its `days` are the paths of the snapshots
    snapshots: Mapping[Period, str]  # the path for each day

    @property
    def is_small(self) -> bool:
        """Say whether it is broadcast, in which case joining it keeps the logged rows' order."""
        return sum(part.size for part in self.reader.parts) <= BROADCAST_BYTES

    @property
    def is_dated(self) -> bool:
        return len(set(self.snapshots.values())) > 1

    def frame(self, spark: SparkSession, logs: Logs, added: Collection[str]) -> DataFrame:
        """Read the keys and the `added` columns, and check that the join will neither repeat rows nor lose values."""
        reader, names = self.reader, list(self.join.keys.values())
        columns = settled_schema(reader, list(dict.fromkeys([*names, *added])))
        frame = frame_of(spark, reader, reader.tasks(spark.sparkContext.defaultParallelism), columns, logs.timezone)
        frame, keys = _with_keys(frame, names)
        if self.is_dated:
            frame, keys = frame.withColumn(_SNAPSHOT, sql.lit(list(reader.days))[sql.col(PART)]), [*keys, _SNAPSHOT]
        with translate_errors(f"Cannot read {self.join.path}", "Check that the files are whole."):
            self._check(frame, keys)
        frame = frame.select(*keys, *map(column, added))
        # A merge spills to disk, where a hash join would run out of memory.
        return frame.hint("broadcast" if self.is_small else "merge")

    def joined(self, frame: DataFrame, lookup: DataFrame, day: Column, where: str) -> DataFrame:
        require_columns(frame.columns, list(self.join.keys), where)
        frame, keys = _with_keys(frame, list(self.join.keys))
        if self.is_dated:
            paths = sql.map_from_arrays(sql.lit(list(self.snapshots)), sql.lit(list(self.snapshots.values())))
            frame, keys = frame.withColumn(_SNAPSHOT, paths[day]), [*keys, _SNAPSHOT]
        return frame.join(lookup, keys, "left").drop(*keys)

    def _check(self, frame: DataFrame, keys: list[str]) -> None:
        whole = reduce(and_, (sql.col(key).isNotNull() for key in keys))
        tally = frame.groupBy(*keys).agg(sql.count("*").alias("rows"), sql.count(FAULT).alias("faults"))
        if not (wrong := tally.where(whole & (sql.col("rows") > 1) | (sql.col("faults") > 0)).first()):
            return
        if wrong.faults and (row := frame.where(sql.col(FAULT).isNotNull()).first()):
            rejection, file = Rejection.from_code(row[FAULT]), self.reader.parts[row[PART]].file.location
            if rejection.reason is Reason.MALFORMED:
                raise InputError(f"{file} has a malformed line: {row[LINE]!r:.200}. Repair it, or check `delimiter`.")
            raise InputError(f"{file} has a row in which {rejection}. {rejection.remedy}.")
        values = " and ".join(f"{name} is {wrong[at]!r}" for at, name in enumerate(self.join.keys.values()))
        raise InputError(
            f"{wrong[_SNAPSHOT] if self.is_dated else self.reader.days[0]} has {wrong.rows} rows whose {values}, "
            "and a join would repeat logged rows. Keep one row for each key."
        )


def _with_keys(frame: DataFrame, names: list[str]) -> tuple[DataFrame, list[str]]:
    keys = [f"__key_{at}" for at in range(len(names))]
    for key, name in zip(keys, names, strict=True):
        if isinstance(frame.schema[name].dataType, IntegralType):
            frame = frame.withColumn(key, column(name).cast("string"))
        else:
            frame = frame.withColumn(key, by_arrow(lambda values: as_ids(values)[0], column(name), "string"))
            lost = sql.col(key).isNull() & (column(name).cast("string") != "NaN")
            frame = with_fault(frame, lost, Rejection(Reason.LOST_DIGITS, name).code)
    return frame, keys
