"""Converts logged columns to the model's inputs, the labels, the time, and the reason to reject a row."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, BooleanType, DataType, MapType, NumericType, StringType, StructType

from freshrank.errors import InputError
from freshrank.features.base import ListFeature, Problem
from freshrank.logs.rejections import Reason, Rejection
from freshrank.records.schema import GROUP, WEIGHT, Schema, label_column, segment_column
from freshrank.spec import Spec
from freshrank.spec.logs import Logs
from freshrank_jobs.extract.expressions import AMBIGUOUS_COMMA, evaluated, is_given, with_point
from freshrank_jobs.extract.frames import (
    BLOCK,
    FAULT,
    MALFORMED,
    PATH,
    POSITION,
    as_text,
    column,
    own_columns,
    require,
    translate_errors,
)

TIME, REJECTED = "__time", "__rejected"
# AS_LOGGED holds the logged row as JSON. SIGNS has two bits for each label: it is written 0, and it is written -1.
AS_LOGGED, SIGNS = "__as_logged", "__signs"
SIGNED_LABELS = 31
MAX_WEIGHT = 1e9


@dataclass(frozen=True)
class _LoggedColumn:
    """Implements `freshrank.features.base.LoggedColumn`."""

    frame: DataFrame
    name: str
    type: DataType
    logs: Logs
    where: str

    @property
    def value(self) -> Column:
        return column(self.name)

    def require_single_values(self) -> None:
        if isinstance(self.type, ArrayType | MapType | StructType):
            raise InputError(
                f"The column {self.name!r} in {self.where} holds {self.type.simpleString():.80}, not single values. "
                "A list goes under features.multi, or features.vectors."
            )

    def as_text(self) -> Column:
        return as_text(self.frame, self.name)

    def as_number(self) -> tuple[Column, list[Problem]]:
        if not isinstance(self.type, StringType):
            return self.value.cast("float"), []
        text = self.value
        truth = sql.when(sql.lower(text).isin("true", "false"), text.cast("boolean").cast("float"))
        number = sql.coalesce(text.cast("float"), truth) if self.logs.decimal is None else truth
        number = sql.coalesce(number, with_point(text, self.logs).cast("float"))
        unreadable = number.isNull() & is_given(text)
        return number, [
            (unreadable & text.rlike(AMBIGUOUS_COMMA), Rejection(Reason.AMBIGUOUS_COMMA, self.name)),
            (unreadable, Rejection(Reason.NOT_A_NUMBER, self.name)),
        ]


def model_inputs(
    frame: DataFrame, schema: Schema, names: Collection[str], logs: Logs, where: str
) -> tuple[dict[str, Column], list[Problem]]:
    """Return the model's input for each named column, and the conditions under which a row's inputs are unusable."""
    require(frame, list(names), where)
    inputs, types, problems = {}, {field.name: field.dataType for field in frame.schema}, list[Problem]()
    for name in names:
        value, own = schema.logged[name].from_logs(_LoggedColumn(frame, name, types[name], logs, where))
        inputs[name] = value.alias(schema.inputs[name])
        problems += own
    return inputs, problems


def first_problem(problems: list[Problem]) -> Column:
    """Give each row the code of the first reason to set it aside, or null. Those of earlier steps come first."""
    malformed = sql.when(sql.col(MALFORMED).isNotNull(), Rejection(Reason.MALFORMED).code)
    return sql.coalesce(malformed, FAULT, *(sql.when(condition, rejection.code) for condition, rejection in problems))


def prepare(frame: DataFrame, spec: Spec, where: str, left_out: Collection[str] = ()) -> DataFrame:
    """Select what records are made of, with each row's place in the logs and, if it is unusable, the reason.

    The columns in `left_out` are read by the tasks themselves.
    """
    require(frame, [name for name in (spec.logs.time, spec.group, *spec.segments) if name], where)
    # Building a column is a call to the JVM, so of those left out only the lists are checked: they may be too long.
    schema = Schema.of(spec)
    names = [name for name, each in schema.logged.items() if name not in left_out or isinstance(each, ListFeature)]
    values, problems = model_inputs(frame, schema, names, spec.logs, where)
    inputs = [value for name, value in values.items() if name not in left_out]
    inputs += [as_text(frame, spec.group).alias(GROUP)] if spec.group else []
    inputs += [as_text(frame, name).alias(segment_column(number)) for number, name in enumerate(spec.segments)]
    time, used = micros(frame, spec.logs), set(spec.mentioned_columns)
    no_time = (time if spec.logs.by_day else day_of(time)).isNull()
    problems.append((no_time, Rejection(Reason.NOT_A_TIME, str(spec.logs.time))))
    as_logged = sql.to_json(sql.struct(*(column(name) for name in own_columns(frame) if name in used)))

    sources = {f"__label_{name}": (f"The label {name}", source) for name, source in spec.labels.items()}
    frame = evaluated(
        frame, sources | ({"__weight": ("The weight", spec.weight)} if spec.weight else {}), spec.logs, where
    )
    signs = []
    for at, (name, source) in enumerate(spec.labels.items()):
        number = label_number(frame, f"__label_{name}", f"The label {name} ({source})")
        inputs.append(sql.when(number.isNotNull(), number == 1).cast("byte").alias(label_column(name)))
        problems.append((number.isNull(), Rejection(Reason.BAD_LABEL, name)))
        signs.append(sql.shiftleft(sql.when(number == 0, 1).when(number == -1, 2).otherwise(0).cast("long"), 2 * at))
    if spec.weight:
        weight = with_point(sql.col("__weight").cast("string"), spec.logs).cast("float")
        inputs.append(weight.alias(WEIGHT))
        problems.append((weight.isNull() | ~weight.between(0, MAX_WEIGHT), Rejection(Reason.BAD_WEIGHT)))
    kept_beside = {
        REJECTED: first_problem(problems),
        TIME: time,
        SIGNS: reduce(lambda bits, more: bits.bitwiseOR(more), signs[:SIGNED_LABELS]),
        AS_LOGGED: sql.coalesce(MALFORMED, as_logged),
    }
    return frame.select(*inputs, *(value.alias(name) for name, value in kept_beside.items()), PATH, BLOCK, POSITION)


def label_number(frame: DataFrame, name: str, role: str) -> Column:
    """Read a label's column as 1, 0 or -1. Any other value becomes null."""
    value, kind = column(name), frame.schema[name].dataType
    if isinstance(kind, BooleanType):
        return value.cast("byte")
    if not isinstance(kind, NumericType | StringType):
        raise InputError(f"{role} gives {kind.simpleString():.80}. Make it true or false.")
    if isinstance(kind, StringType):
        value = sql.coalesce(sql.translate(value, ",", ".").cast("double"), value.cast("boolean").cast("double"))
    return sql.when(value.isin(0, 1, -1), value.cast("byte"))


def micros(frame: DataFrame, logs: Logs) -> Column:
    if logs.time is None:
        return sql.lit(0).cast("long")
    text, kind = sql.trim(as_text(frame, logs.time)), frame.schema[logs.time].dataType
    if not isinstance(kind, NumericType | StringType):
        with translate_errors(f"The column {logs.time!r} holds no times", "Correct logs.time."):
            frame.select(time := column(logs.time).cast("timestamp"))
        return sql.unix_micros(time)
    if logs.time_format:
        with translate_errors(f"{logs.time_format!r} is not a Spark datetime pattern", "Correct logs.time_format."):
            frame.sparkSession.range(1).select(sql.date_format(sql.now(), logs.time_format)).collect()
        return sql.unix_micros(sql.try_to_timestamp(text, sql.lit(logs.time_format)))
    # Seconds, milliseconds, microseconds and nanoseconds cannot be confused for any time after 1973.
    epoch = text.cast("double")
    scale = sql.when(epoch < 1e11, 1e6).when(epoch < 1e14, 1e3).when(epoch < 1e17, 1.0).otherwise(1e-3)
    exact = text.cast("decimal(28,6)") * scale.cast("decimal(10,3)")
    from_epoch = sql.when(epoch.between(0, 1e19), exact.cast("long"))
    return sql.when(epoch.isNotNull(), from_epoch).otherwise(sql.unix_micros(text.cast("timestamp")))


def day_of(time: Column) -> Column:
    date = sql.to_date(sql.timestamp_micros(time))
    return sql.when(date.between("1900-01-01", "2999-12-31"), date.cast("string"))
