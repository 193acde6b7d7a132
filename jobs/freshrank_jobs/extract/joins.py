"""Joins a table, or a daily snapshot of one, to the logs. Keys match as ids, so the integer 42 finds the text "42"."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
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
from freshrank_jobs.extract.carried import JoinUse
from freshrank_jobs.extract.frames import by_arrow, column, frame_of, settled_schema, translate_errors, with_fault
from freshrank_jobs.extract.reading import HINDSIGHT, MATCHED, NEWEST, PART, UNCHANGED, Reader
from freshrank_jobs.extract.table_copies import ServedCopies

BROADCAST_BYTES = 10 << 20
_SNAPSHOT, _FOUND, _SPELL = "__snapshot", "__found", "__spell"


@dataclass(frozen=True)
class Lookup:
    join: Join
    reader: Reader  # its `days` are the paths of the snapshots
    snapshots: Mapping[Period, str]  # the path for each day
    served: ServedCopies | None = None
    use: JoinUse = field(default_factory=JoinUse)
    number: int | None = None  # among the spec's joins, if what it gives is to be checked

    @property
    def is_small(self) -> bool:
        """Say whether it is broadcast, in which case joining it keeps the logged rows' order."""
        parts = [*self.reader.parts, *(self.served.reader.parts if self.served else ())]
        return sum(part.size for part in parts) <= BROADCAST_BYTES

    @property
    def needs_time(self) -> bool:
        return self.is_dated or bool(self.served and len(self.served.times) > 1)

    @property
    def is_dated(self) -> bool:
        return len(set(self.snapshots.values())) > 1

    def frames(self, spark: SparkSession, logs: Logs, added: Collection[str]) -> tuple[DataFrame, DataFrame | None]:
        """Read the `added` columns from the copies of the rows' own days, and from the served ones if those differ."""
        own = self._frame(spark, logs, added)
        if not (self.served and self.served.reader.parts):
            return own, None
        served = replace(self, reader=self.served.reader)._frame(spark, logs, sorted(self.use.served), by_path=True)
        return own, served

    def joined(
        self, frame: DataFrame, tables: tuple[DataFrame, DataFrame | None], day: Column, time: Column, where: str
    ) -> DataFrame:
        require_columns(frame.columns, list(self.join.keys), where)
        frame, keys = _with_keys(frame, list(self.join.keys))
        paths = sql.map_from_arrays(sql.lit(list(self.snapshots)), sql.lit(list(self.snapshots.values())))
        frame = frame.withColumn(_SNAPSHOT, paths[day] if self.is_dated else sql.lit(""))
        frame = frame.join(tables[0], [*keys, *[_SNAPSHOT] * self.is_dated], "left")
        if self.number is not None:
            frame = self._as_served(frame, tables[1], keys, time)
        return frame.drop(*keys, _SNAPSHOT, _FOUND)

    def _as_served(self, frame: DataFrame, served: DataFrame | None, keys: list[str], time: Column) -> DataFrame:
        """Put the served copy's values in place of the newest one's, and add the columns that the checks need."""
        has_key = reduce(and_, (sql.col(key).isNotNull() for key in keys))
        hashed = sql.when(has_key, sql.xxhash64(*keys, _SNAPSHOT))
        checked = {f"{MATCHED}{self.number}": sql.when(has_key, sql.col(_FOUND).isNotNull())}
        checked |= _for_all(HINDSIGHT, set(self.use.suspects) - set(self.use.served), hashed)
        newest = {NEWEST + name: column(name) for name in self.use.served}
        frame = frame.withColumns(checked | (newest if served else _for_all(UNCHANGED, self.use.served, sql.lit(True))))
        if not self.served:
            return frame
        cases = [f"WHEN {_SPELL} < {since}L THEN {at}" for at, since in enumerate(self.served.times[1:])]
        spell = f"CASE WHEN {_SPELL} IS NULL THEN 0 {' '.join(cases)} ELSE {len(cases)} END"
        frame = frame.withColumn(_SPELL, time).withColumn(_SPELL, sql.expr(spell))
        path, has_hindsight = (sql.lit(own)[sql.col(_SPELL)] for own in (self.served.paths, self.served.hindsight))
        frame = frame.withColumn(_SNAPSHOT, path)
        if served:
            frame = frame.drop(*self.use.served).join(served, [*keys, _SNAPSHOT], "left")
            is_own = sql.col(_SNAPSHOT) == ""
            own = {name: sql.when(is_own, column(NEWEST + name)).otherwise(column(name)) for name in self.use.served}
            frame = frame.withColumns(own)
        suspects = set(self.use.suspects) & set(self.use.served)
        return frame.withColumns(_for_all(HINDSIGHT, suspects, sql.when(has_hindsight, hashed))).drop(_SPELL)

    def _frame(self, spark: SparkSession, logs: Logs, added: Collection[str], by_path: bool = False) -> DataFrame:
        """Read the keys and the `added` columns, and check that the join will neither repeat rows nor lose values."""
        reader, names = self.reader, list(self.join.keys.values())
        columns = settled_schema(reader, list(dict.fromkeys([*names, *added])))
        frame = frame_of(spark, reader, reader.tasks(spark.sparkContext.defaultParallelism), columns, logs.timezone)
        frame, keys = _with_keys(frame, names)
        if self.is_dated or by_path:
            frame, keys = frame.withColumn(_SNAPSHOT, sql.lit(list(reader.days))[sql.col(PART)]), [*keys, _SNAPSHOT]
        with translate_errors(f"Cannot read {self.join.path}", "Check that the files are whole."):
            self._check(frame, keys)
        frame = frame.select(*keys, *map(column, added), *[sql.lit(True).alias(_FOUND)] * (not by_path))
        # A merge spills to disk, where a hash join would run out of memory.
        return frame.hint("broadcast" if self.is_small else "merge")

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
            f"{wrong[_SNAPSHOT] if _SNAPSHOT in keys else self.reader.days[0]} has {wrong.rows} rows whose {values}, "
            "and a join would repeat logged rows. Keep one row for each key."
        )


def _for_all(prefix: str, names: Collection[str], value: Column) -> dict[str, Column]:
    return {prefix + json.dumps(sorted(names)): value} if names else {}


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
