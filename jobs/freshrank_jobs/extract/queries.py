"""Runs `logs.sql` for a period, on the spec's files and Spark's catalog.

A column that the query only hands on never enters Spark. Its row's address stands in for it there, and a task then
takes its values from the files.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, reduce

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from freshrank.errors import InputError
from freshrank.logs.arrays import ENCODED, FAULT, LINE, whole
from freshrank.logs.input_files import InputFiles
from freshrank.logs.source import Source
from freshrank.logs.values import conformed
from freshrank.periods import Period, end_of, start_of
from freshrank.spec.common import respelt
from freshrank.spec.logs import MAIN_TABLE, Logs
from freshrank.spec.sql import enclosed, keeps_order, only_handed_on, require_parsed, sees_unnamed_columns, uses
from freshrank_jobs.extract.reader import ADDRESS, NOWHERE, Inventory, Logged, Reader, Tasks, with_computed
from freshrank_jobs.extract.spark_sql import (
    Computed,
    collected,
    column,
    configure,
    frame_of,
    frame_of_rows,
    schema_of,
    shaped,
    timestamp_of,
    translate_errors,
)

# A structure with one field, named by this and a column of the logs, stands in for that column.
_STAND_IN = "__logged_"
# A table whose files are no larger is sent to every task, so that the logs need no shuffle to be joined to it.
BROADCAST_BYTES = 10 << 20
# A sample reads one task in so many.
THINNING = 8


@dataclass(frozen=True)
class Query:
    spark: SparkSession
    logs: Logs
    day: Period
    inventory: Inventory
    readers: Mapping[str, Reader]
    tables: Mapping[str, DataFrame]  # each with FAULT and LINE
    tasks: Tasks = ()  # that fill in the stand-ins, if Spark has to put the rows back in their order

    @classmethod
    def open(cls, spark: SparkSession, logs: Logs, inventory: Inventory, files: InputFiles, day: Period) -> "Query":
        wanted = replace(inventory.wanted, rows=None, every=sees_unnamed_columns(logs.sql or ""))
        inventory, spark = replace(inventory, wanted=wanted), configure(spark, logs)
        readers = {name: inventory.reader(table, {day: files.tables[day][name]}) for name, table in logs.tables.items()}
        tables = {name: _table(spark, logs, reader) for name, reader in readers.items()}
        tables |= {name: tables[name].hint("broadcast") for name in tables if readers[name].size <= BROADCAST_BYTES}
        readers[MAIN_TABLE] = inventory.reader(logs, {day: files.logs[day]})
        return cls(spark, logs, day, inventory, readers, tables).carrying([])

    def carrying(self, needed: Collection[str], is_sample: bool = False) -> "Query":
        """Give Spark the values of the result's `needed` columns, and of those that the time and labels rest on."""
        spark, logs, text, main = self.spark, self.logs, self.logs.sql or "", self.readers[MAIN_TABLE]
        lists = [logs.expand.shown, logs.expand.clicked] if logs.expand else []
        needed = [*needed, *self.inventory.wanted.outcomes, *lists, logs.time or "", logs.id or ""]
        with translate_errors("logs.sql does not work", "Correct it in the spec."):
            if handed_on := only_handed_on(text, main.schema.names, needed):
                tasks = main.shares()[:: THINNING if is_sample and logs.in_day_files else 1]
                logged = _table(spark, logs, main, tasks if is_sample or keeps_order(text) else (), handed_on)
                with suppress(AnalysisException):
                    return replace(self, tasks=() if keeps_order(text) else tasks).on(logged)
            return replace(self, tasks=()).on(_table(spark, logs, main, main.shares()) if logs.path else None)

    def on(self, logged: DataFrame | None) -> "Query":
        """Make these rows the table `logs`, with a timestamp for its time unless the query was written for another."""
        logs, query = self.logs, self
        if logged is not None:
            query = replace(self, tables={**self.tables, MAIN_TABLE: logged})
            kinds = {use.kind for use in uses(logs.sql or "") if use.path[-1] == logs.time}
            if "time" in kinds and not kinds & {"text", "number", "cast"} and logs.time in logged.columns:
                timed = logged.withColumn(logs.time or "", timestamp_of(logged, logs))
                with suppress(AnalysisException):
                    return replace(self, tables={**self.tables, MAIN_TABLE: timed})._checked()
        return query._checked()

    def _checked(self) -> "Query":
        if len(set(columns := self.result.columns[:-2])) < len(columns):
            raise InputError(f"logs.sql gives two columns of one name, among {', '.join(columns):.300}. Drop one.")
        if self.tables:
            require_parsed(self.logs.sql or "", "logs.sql")
        return self

    @cached_property
    def views(self) -> dict[str, DataFrame]:
        return {name: table.where(sql.isnull(FAULT)).drop(FAULT, LINE) for name, table in self.tables.items()}

    @property
    def bounds(self) -> tuple[datetime, datetime]:
        return start_of(self.day, self.logs.timezone), end_of(self.day, self.logs.timezone)

    @cached_property
    def result(self) -> DataFrame:
        return self.run({})

    def run(self, replaced: Mapping[str, DataFrame]) -> DataFrame:
        for name, view in {**self.views, **replaced}.items():
            view.createOrReplaceTempView(name)
        (start, end), until = self.bounds, Source(self.logs).labels_until(self.day)
        parameters = {"day": self.day[:10], "start": start, "end": end, "labels_until": until}
        # As a subquery, it can be no statement that changes anything.
        frame = self.spark.sql(f"SELECT * FROM {enclosed(self.logs.sql or '')}", parameters)
        return _without_faults(frame.toDF(*respelt(frame.columns, self.inventory.wanted.names)))

    def tried(self, samples: Sequence[pa.Table], used: Collection[str]) -> list[pa.Table]:
        """Return the `used` columns of the result that each sample gives in place of the table `logs`."""
        frames = []
        for number, rows in enumerate(samples):
            result = self.on(_without_faults(frame_of_rows(self.spark, rows))).result
            columns = (column(name) for name in result.columns if name in used)
            frames.append(result.select(*columns, sql.lit(number).alias(ADDRESS)))
        rows = collected(reduce(DataFrame.union, frames))
        return [rows.filter(rows[ADDRESS].to_numpy() == number).drop_columns(ADDRESS) for number in range(len(samples))]

    def typed(self, reader: Reader) -> Reader:
        """Give a reader's expressions the types of the result's columns."""
        assert reader.expressions
        origins, logged = stand_ins(self.result), self.readers[MAIN_TABLE].schema
        computed = schema_of(self.result.drop(*origins), reader.expressions.names)
        schema = pa.schema([*computed, *(logged.field(origin).with_name(name) for name, origin in origins.items())])
        return replace(reader, expressions=reader.expressions.on(reader.shaped_schema(schema)))

    def computed(self, result: DataFrame, used: Collection[str], reader: Reader) -> Computed:
        """Take the `used` columns of a result through a `typed` reader's expansion, joins and expressions."""
        day, zone, source = self.day, self.logs.timezone, self.readers[MAIN_TABLE]
        origins = {name: origin for name, origin in stand_ins(result).items() if name in used}
        types = {name: source.schema.field(origin).type for name, origin in origins.items()}
        addresses = [column(name)[_STAND_IN + origin] for name, origin in origins.items()]
        names = [name for name in result.columns if name in {*used, FAULT, LINE} - origins.keys()]
        frame = result.select(*map(column, names), sql.coalesce(*addresses[:1], sql.lit(NOWHERE)).alias(ADDRESS))
        if reader.needs_spark:
            frame, reader = shaped(frame, reader, day, names), Reader([], [])

        def whole_rows(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
            for _, logged, computed in source.beside(tables, list(dict.fromkeys(origins.values()))):
                columns = {name: whole(logged[origin]) for name, origin in origins.items()}
                for name, values in columns.items():
                    is_ready = values.type == ENCODED and types[name] == pa.string() and name == origins[name]
                    columns[name] = values if is_ready else conformed(values, types[name], zone)
                yield with_computed(pa.table(columns), computed)

        def complete(tables: Iterator[pa.Table]) -> Iterator[Logged]:
            return ((day, None, rows) for rows in reader.shaped(whole_rows(tables), day))

        return Computed(frame, complete, self.tasks if origins else ())


def _table(
    spark: SparkSession, logs: Logs, reader: Reader, tasks: Tasks = (), handed_on: Collection[str] = ()
) -> DataFrame:
    tasks = tasks or reader.shares(2 * spark.sparkContext.defaultParallelism)
    read = pa.schema(field for field in reader.schema if field.name not in handed_on)
    addresses = {name: sql.struct(sql.col(ADDRESS).alias(_STAND_IN + name)).alias(name) for name in handed_on}
    columns = (addresses.get(name, column(name)) for name in reader.schema.names)
    return frame_of(spark, reader, read, tasks, logs.timezone).select(*columns, FAULT, LINE)


def _without_faults(frame: DataFrame) -> DataFrame:
    return frame.select("*", *(sql.lit(None).cast("string").alias(name) for name in (FAULT, LINE)))


def stand_ins(frame: DataFrame) -> dict[str, str]:
    """Map each column that only stands in for one of the logs to that one's name."""
    names = {field.name: "".join(getattr(field.dataType, "names", ())) for field in frame.schema}
    return {name: inner.removeprefix(_STAND_IN) for name, inner in names.items() if inner.startswith(_STAND_IN)}
