"""Finds the rows that `logs.sql` cannot read. To Spark they are null, so a click would silently match no impression.

Each becomes a rejected row. If they are more than a few, it has the labels that it would have given, which lets the
data checks stop a day that has lost its clicks.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial, reduce
from operator import or_
from typing import NamedTuple

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import DatetimeType, NumericType, StringType
from sqlglot import exp

from freshrank.errors import InputError
from freshrank.logs.arrays import FAULT, LINE, faults_of
from freshrank.logs.rejections import Reason, Rejection
from freshrank.logs.times import NO_TIME, as_micros, needs_spark
from freshrank.spec.logs import MAIN_TABLE
from freshrank.spec.sql import COMPARISONS, FALLBACKS, function_name, require_parsed, start_of, uses
from freshrank_jobs.extract.expressions import in_types
from freshrank_jobs.extract.queries import Query, stand_ins
from freshrank_jobs.extract.reader import Reader
from freshrank_jobs.extract.spark_sql import CANNOT_READ, column, is_given, timestamp_of, translate_errors

# Up to this share of a table's rows cannot bias a label.
HARMLESS_SHARE = 0.005
# A text column that the query does not convert itself holds times if this share of it does.
TIME_SHARE = 0.1
_CONVERSIONS = r"(try_)?(cast|to_\w+|\w*timestamp\w*)|date|int|bigint|float|double"


def with_unreadable_rows(query: Query) -> DataFrame:
    """Return the query's rows, and after them the rows and lines that it cannot read, so that those are counted."""
    with translate_errors(*CANNOT_READ):
        audits = [_Audit(query, name) for name in query.tables]
        rejected = [rows for audit in audits for rows in audit.rejected()]
        result = query.run({audit.name: audit.readable for audit in audits})
    return reduce(partial(DataFrame.unionByName, allowMissingColumns=True), rejected, result)


class _Reading(NamedTuple):
    """A time or a number that the query makes of some columns."""

    names: list[str]
    value: Column
    is_guess: bool = False

    @property
    def is_given(self) -> Column:
        return reduce(or_, (is_given(column(name)) for name in self.names))


class _Audit:
    """Examines one table of a query."""

    def __init__(self, query: Query, name: str) -> None:
        self.name, self._query, self._is_main = name, query, name == MAIN_TABLE
        self.readable = self._view = query.views[name]
        self._tree = require_parsed(text := query.logs.sql or "", "logs.sql")
        tables = [table for table in self._tree.find_all(exp.Table) if table.name in query.views]
        others = {table.alias_or_name for table in tables} - {t.alias_or_name for t in tables if t.name == name}
        columns = set(self._view.columns) - stand_ins(self._view).keys()
        named = (use for use in uses(text) if len(use.path) <= 2 and use.path[-1] in columns)
        self._uses = {use.start: use for use in named if others.isdisjoint(use.path[:-1])}

    def rejected(self) -> Iterator[DataFrame]:
        query, readings = self._query, list(self._readings())
        if self._is_all_readable({name for reading in readings for name in reading.names}):
            return
        table, is_sound = query.tables[self.name], sql.isnull(FAULT)
        conditions = [is_sound & test for one in readings for test in (one.value.isNotNull(), one.is_given)]
        total, malformed, *counts = table.select(*map(sql.count_if, [is_sound, ~is_sound, *conditions])).collect()[0]
        for reading, read, filled in zip(readings, counts[::2], counts[1::2], strict=True):
            if read < total and (read > TIME_SHARE * filled or not reading.is_guess):
                yield from self._unreadable(reading, total, read, filled)
        if malformed:
            are_many = not self._is_main and malformed > HARMLESS_SHARE * total
            cause = f"{malformed:,} lines of {self.name} are malformed"
            labels = self._lost_labels(self._view.limit(0), cause) if are_many else {}
            yield table.where(~is_sound).select(FAULT, LINE).withColumns(labels)

    def _is_all_readable(self, names: set[str]) -> bool:
        """Where only times are read, Arrow can tell that none is missing, which spares Spark a scan of the table."""
        reader, logs = self._query.readers[self.name], self._query.logs
        if needs_spark(logs) or not all(isinstance(self._view.schema[name].dataType, DatetimeType) for name in names):
            return False
        types = pa.schema(map(reader.schema.field, names))

        def is_sound(_: int, task: Reader) -> bool:
            return not any(
                faults_of(rows).null_count < len(rows)
                or any((as_micros(times, logs) == NO_TIME).any() for times in in_types(rows, types, "UTC").values())
                for _, rows in task.read(columns=types.names)
            )

        is_text = any(part.format in ("csv", "jsonl") for part in reader.parts)
        return not (names or is_text) or all(reader.in_tasks(self._query.inventory.engine, is_sound))

    def _unreadable(self, reading: _Reading, total: int, read: int, filled: int) -> Iterator[DataFrame]:
        """Yield nothing if there are no such rows in this period, or if no label depends on them."""
        view, logs, names = self._view, self._query.logs, reading.names
        is_time = isinstance(view.select(reading.value).schema[0].dataType, DatetimeType)
        is_own_time = self._is_main and logs.time in names
        # Where most rows have a time, and the query does not ask whether they do, the others have lost theirs.
        is_asked = any(use.path[-1] in names and isinstance(use.node.parent, exp.Is) for use in self._uses.values())
        is_needed = is_own_time or (is_time and not self._is_main and 2 * filled > total and not is_asked)
        if read >= filled and not is_needed:
            return
        unreadable, rows = reading.value.isNull() & (sql.lit(is_needed) | reading.is_given), self._of_this_period
        spelt = " or ".join(name if self._is_main else f"{self.name}.{name}" for name in names)
        rejection = Rejection(Reason.NOT_A_TIME if is_time else Reason.NOT_A_NUMBER, spelt)
        total, lost = rows.select(sql.count("*"), sql.count_if(unreadable)).collect()[0]
        labels, are_many = {}, lost > HARMLESS_SHARE * total
        if are_many or (lost and not is_own_time and not logs.expand):
            blank = {name: sql.lit(None).cast(view.schema[name].dataType) for name in names}
            # A row without its own time is dropped, which changes labels only if clicks are rows of the same log.
            damaged = view.sample(0.5, 0) if is_own_time else view.withColumns(blank)
            labels = self._lost_labels(damaged, f"{rejection} in {lost:,} rows")
            lost *= bool(labels or is_own_time)
        if self._is_main and not logs.in_day_files and lost:  # Each period bears its share of a flat log's.
            start, end = self._query.bounds
            time = timestamp_of(rows, logs) if logs.time in rows.columns else sql.lit(start)
            lost = math.ceil(lost * rows.where((time >= start) & (time < end)).count() / total)
        if lost:
            self.readable = self.readable.where(~unreadable) if self._is_main else self.readable
            line = sql.to_json(sql.struct(*map(column, rows.drop(*stand_ins(rows)).columns))).alias(LINE)
            rejected = rows.where(unreadable).limit(lost).select(sql.lit(rejection.code).alias(FAULT), line)
            yield rejected.withColumns(labels if are_many else {})

    def _lost_labels(self, damaged: DataFrame, cause: str) -> dict[str, Column]:
        """Return the commonest labels among the rows whose labels change when the table is damaged so."""
        query, logs, result = self._query, self._query.logs, self._query.result
        outcomes = [*query.inventory.wanted.outcomes, *([logs.expand.clicked] if logs.expand else [])]
        names = [name for name in result.columns if name in outcomes]
        labels = list(map(column, names))
        when = (column(logs.time or "") if logs.time in result.columns else sql.lit(0)).alias("__when")
        before, after = (frame.select(when, *labels) for frame in (result, query.run({self.name: damaged})))
        changed = before.exceptAll(after).join(after.exceptAll(before), "__when", "semi")
        if not (row := changed.groupBy(*labels).count().orderBy(sql.desc("count"), *labels).first()):
            return {}
        if logs.expand:  # A rejected request has no labels for the data checks to judge.
            raise InputError(f"logs.sql would lose clicks, because {cause}. Correct the logs, or the query.")
        return {name: sql.lit(row[at]).cast(result.schema[name].dataType) for at, name in enumerate(names)}

    def _readings(self) -> Iterator[_Reading]:
        left, texts = dict(self._uses), set[str]()
        for call in self._tree.find_all(exp.Func, bfs=False):
            name, inside = function_name(call), {start_of(node) for node in call.find_all(exp.Column)} & left.keys()
            if not inside or not (name in FALLBACKS or re.fullmatch(_CONVERSIONS, name)):
                continue
            bare = call.transform(lambda node: exp.column(node.name, quoted=True) if self._is_own(node) else node)
            kind, text = None, bare.sql("spark")
            with suppress(AnalysisException):  # It may name another table's columns, or be an aggregate.
                kind = self._view.select("*", sql.expr(text)).schema[-1].dataType
            # With try_cast, the query accepts a missing number. Those of the logs themselves are features.
            is_number = isinstance(kind, NumericType) and not self._is_main and name not in {"try_cast", *FALLBACKS}
            is_reading = isinstance(kind, DatetimeType) or is_number
            # With a fallback, the query says what to use instead.
            if is_reading or (name in FALLBACKS and not call.find(*COMPARISONS, exp.Select)):
                names = sorted({left.pop(start).path[-1] for start in inside})
                yield from [_Reading(names, sql.expr(text))] if is_reading and text not in texts else ()
                texts.add(text)
        ignored = ("text", "id", "any") if self._is_main else ("text", "id")
        for name in dict.fromkeys(use.path[-1] for use in left.values() if use.kind not in ignored):
            if isinstance(kind := self._view.schema[name].dataType, DatetimeType):
                yield _Reading([name], column(name))
            elif isinstance(kind, StringType):
                time = sql.when(column(name).rlike(r"^\s*\d{4}-"), column(name).cast("timestamp"))
                yield _Reading([name], time, is_guess=True)

    @cached_property
    def _of_this_period(self) -> DataFrame:
        """Leave out the rows that the query's key ties to another period's impressions, as the next day's clicks."""
        result = self._query.result
        for equality in self._tree.find_all(exp.EQ, bfs=False) if not self._is_main else ():
            for key, other in ((equality.left, equality.right), (equality.right, equality.left)):
                is_foreign = isinstance(other, exp.Column) and not (self._is_own(other) and key.text("table"))
                if self._is_own(key) and is_foreign and other.name in result.columns:
                    keys = result.select(column(other.name).alias("__key"))
                    return self._view.join(keys, column(key.name) == sql.col("__key"), "semi")
        return self._view

    def _is_own(self, node: exp.Expr) -> bool:
        return isinstance(node, exp.Column) and start_of(node) in self._uses
