"""Evaluates the spec's SQL expressions, giving each column the type that its use calls for."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial, reduce

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import (
    ArrayType,
    DataType,
    DateType,
    IntegralType,
    StringType,
    StructType,
    TimestampNTZType,
    TimestampType,
)

from freshrank.logs.ids import as_ids, as_text
from freshrank.logs.logged_column import require_columns
from freshrank.logs.numbers import MISSING_NUMBERS, plain_numbers
from freshrank.logs.rejections import Reason, Rejection
from freshrank.logs.times import NO_TIME, as_micros, needs_spark
from freshrank.spec.logs import Logs
from freshrank_jobs.extract.frames import by_arrow, column, translate_errors, with_fault
from freshrank_jobs.extract.sql_uses import Use, casts, uses

_TIMES = TimestampType | TimestampNTZType | DateType


def id_of(frame: DataFrame, name: str) -> Column:
    """Return the text that the model hashes for this column."""
    if isinstance(frame.schema[name].dataType, IntegralType):
        return column(name).cast("string")
    return by_arrow(_id_text, column(name), "string")


def timestamp_of(frame: DataFrame, logs: Logs) -> Column:
    value, kind = column(logs.time or ""), frame.schema[logs.time or ""].dataType
    if isinstance(kind, _TIMES):
        return value.cast("timestamp")
    if not needs_spark(logs):
        return sql.timestamp_micros(by_arrow(partial(_micros, logs), value, "long"))
    with translate_errors(f"{logs.time_format!r} is not a Spark datetime pattern", "Correct logs.time_format."):
        frame.sparkSession.range(1).select(sql.date_format(sql.now(), logs.time_format or "")).collect()
    return sql.try_to_timestamp(sql.trim(id_of(frame, logs.time or "")), sql.lit(logs.time_format))


class Evaluator:
    """Evaluates expressions for one run. What a text column holds is decided once, from all of its rows."""

    def __init__(self, logs: Logs, where: str) -> None:
        self._logs, self._where, self._holds = logs, where, dict[str, str]()

    def evaluated(self, frame: DataFrame, target: str, role: str, source: str) -> DataFrame:
        """Add a column from a column or an expression. `role` describes it in messages."""
        if source in frame.columns:
            return frame.withColumn(target, column(source))
        require_columns(frame.columns, [source] * source.isidentifier(), self._where)
        with translate_errors(
            f"{role[0].upper()}{role[1:]} ({source}) does not work on {self._where}", "Correct it in the spec."
        ):
            if target != self._logs.time and any(use.name == self._logs.time for use in uses(source)):
                # An expression that was written for the logged value, such as an epoch, gets that.
                with suppress(AnalysisException):
                    return self._with(frame, target, role, source, timed=True)
            return self._with(frame, target, role, source, timed=False)

    def _with(self, frame: DataFrame, target: str, role: str, source: str, timed: bool) -> DataFrame:
        nested = {use.name: use.path for use in uses(source) if len(use.path) > 1 and _is_field(frame.schema, use.path)}
        frame = frame.withColumns({name: reduce(Column.getField, at[1:], column(at[0])) for name, at in nested.items()})
        found = [use for use in uses(source) if use.name in frame.columns]
        typed, problems, text = dict[str, Column](), list[tuple[Column, Rejection]](), source
        for use in reversed(found):
            kind = self._kind(frame, use, timed)
            typed[alias := f"__{kind}_{frame.columns.index(use.name)}"], misfit = self._typed(frame, use.name, kind)
            # Messages quote the expression, so it is changed no more than it must be.
            text = text if kind == "text" and len(use.path) == 1 else f"{text[: use.start]}{alias}{text[use.stop :]}"
            # An expression that also looks at the column as text has its own way with what is not a number.
            if misfit is not None and not any(o.name == use.name and o.kind in ("text", "id") for o in found):
                problems.append((misfit, Rejection(Reason.NOT_A_NUMBER, use.name)))
        frame = frame.withColumns(typed).withColumn("__value", sql.expr(text))
        for cast, operand in casts(text):
            failed = sql.col("__value").isNull() & sql.expr(cast).isNull() & _is_given(sql.expr(operand).cast("string"))
            with suppress(AnalysisException):  # The cast may be inside a lambda.
                frame.select(failed)
                problems.append((failed, Rejection(Reason.FAILED_CAST, role)))
        for condition, rejection in problems:
            frame = with_fault(frame, condition, rejection.code)
        return frame.withColumn(target, sql.col("__value")).drop("__value", *typed)

    def _kind(self, frame: DataFrame, use: Use, timed: bool) -> str:
        """Return how to convert the column for this use. With "text", it stays as it is."""
        is_time, kind = timed and use.name == self._logs.time, frame.schema[use.name].dataType
        if is_time and not isinstance(kind, _TIMES) and use.kind in ("time", "unclear", "any"):
            return "time"
        if isinstance(kind, ArrayType) and kind.elementType == StringType() and use.kind in ("number", "unclear"):
            return "numbers" if use.kind == "number" or self._held_by(frame, use.name) == "number" else "text"
        if not isinstance(kind, StringType) or use.kind in ("text", "time", "any"):
            return "text"
        if is_time and use.kind in ("number", "cast"):
            return use.kind if self._held_by(frame, use.name) == "number" else "time"
        return self._held_by(frame, use.name) if use.kind == "unclear" else use.kind

    def _typed(self, frame: DataFrame, name: str, kind: str) -> tuple[Column, Column | None]:
        """Return the converted column and, for numbers and truth values, the condition under which it is neither."""
        if kind in ("text", "numbers"):
            return column(name) if kind == "text" else column(name).cast("array<double>"), None
        if kind in ("time", "id"):
            return timestamp_of(frame, self._logs) if kind == "time" else id_of(frame, name), None
        plain = by_arrow(partial(plain_numbers, decimal=self._logs.decimal), column(name), "string")
        # A decimal that is cast to too small a type would wrap around, where text becomes null.
        by_kind = {
            "number": plain.cast("decimal(38,18)"),
            "cast": sql.when(plain.contains("e"), plain.cast("decimal(38,18)").cast("string")).when(plain != "", plain),
        }
        value = by_kind.get(kind, column(name).cast("boolean"))
        return value, value.isNull() & _is_given(column(name))

    def _held_by(self, frame: DataFrame, name: str) -> str:
        """Say what most of a text column's values are. As text, "10" would be less than "9"."""
        if name not in self._holds:
            text = column(name)
            frame = (
                frame.select(sql.explode(text).alias(name))
                if isinstance(frame.schema[name].dataType, ArrayType)
                else frame
            )
            signs = sql.lower(text).isin("true", "false"), self._typed(frame, name, "number")[0].isNotNull()
            shares = (sql.avg(sign.cast("int")) for sign in (*signs, text.rlike(r"^0\d")))
            truths, numbers, padded = (
                share or 0 for share in frame.where(_is_given(text)).select(*shares).collect()[0]
            )
            self._holds[name] = "truth" if truths > 0.5 else "number" if numbers > 0.5 and not padded else "text"
        return self._holds[name]

    def with_all(self, frame: DataFrame, sources: Mapping[str, tuple[str, str]]) -> DataFrame:
        for target, (role, source) in sources.items():
            frame = self.evaluated(frame, target, role, source)
        return frame


def _is_field(kind: DataType, path: tuple[str, ...]) -> bool:
    return not path or (
        isinstance(kind, StructType) and path[0] in kind.names and _is_field(kind[path[0]].dataType, path[1:])
    )


def _is_given(text: Column) -> Column:
    return ~sql.lower(sql.trim(text)).isin(MISSING_NUMBERS)


def _id_text(values: pa.Array) -> pa.Array:
    return pc.coalesce(as_ids(values)[0].cast(pa.string()), as_text(values))


def _micros(logs: Logs, values: pa.Array) -> pa.Array:
    micros = as_micros(values, logs)
    return pa.array(micros, mask=micros == NO_TIME)
