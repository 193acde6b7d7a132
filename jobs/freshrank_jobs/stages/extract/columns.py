"""From a log's columns to the model's inputs, the labels, the time, and the reason to reject a row."""

from collections.abc import Collection, Mapping
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, BooleanType, MapType, NumericType, StringType, StructType

from freshrank.errors import InputError
from freshrank.records.schema import GROUP, WEIGHT, Schema, label_column, segment_column
from freshrank.spec import Features, Spec
from freshrank.spec.logs import Logs
from freshrank_jobs.stages.extract.expressions import AMBIGUOUS_COMMA, evaluated, is_given, with_point
from freshrank_jobs.stages.extract.frames import (
    BLOCK,
    FAULT,
    MALFORMED,
    PATH,
    POSITION,
    as_text,
    blaming,
    column,
    own_columns,
    require,
)

TIME, REJECTED = "__time", "__rejected"
# The row as it was logged, in JSON. And two bits for each label: whether it is written 0, and whether -1.
AS_LOGGED, SIGNS = "__as_logged", "__signs"
SIGNED_LABELS = 31
MAX_WEIGHT = 1e9

Problem = tuple[Column, str | Column]


def model_inputs(
    frame: DataFrame, features: Features, names: Mapping[str, str], logs: Logs, where: str
) -> tuple[list[Column], list[Problem]]:
    """The inputs under the model's names for them, and the conditions under which a row's are unreadable."""
    require(frame, list(names), where)
    inputs, kinds = [], {field.name: field.dataType for field in frame.schema}
    problems: list[Problem] = [(sql.col(MALFORMED).isNotNull(), "the line is malformed")]
    problems.append((sql.col(FAULT).isNotNull(), sql.col(FAULT)))
    for name, alias in names.items():
        kind, value = kinds[name], column(name)
        if length := features.vectors.get(name):
            value, unreadable = _vector(frame, name, length)
            problems.append((unreadable, f"{name} is not a list of {length} numbers"))
        elif name in features.multi and isinstance(kind, ArrayType):
            value = sql.array_join(value.cast("array<string>"), features.multi[name].separator)
        elif isinstance(kind, ArrayType | MapType | StructType):
            raise InputError(
                f"The column {name!r} in {where} holds {kind.simpleString():.80}, not single values. "
                "A list goes under features.multi, or features.vectors."
            )
        elif name in features.numeric and isinstance(kind, StringType):
            text, truth = value, sql.when(sql.lower(value).isin("true", "false"), value.cast("boolean").cast("float"))
            value = sql.coalesce(text.cast("float"), truth) if logs.decimal is None else truth
            value = sql.coalesce(value, with_point(text, logs).cast("float"))
            why = sql.when(text.rlike(AMBIGUOUS_COMMA), f"{name} has a comma that may or may not be a decimal mark")
            problems.append((value.isNull() & is_given(text), why.otherwise(f"{name} is not a number")))
        else:
            value = value.cast("float") if name in features.numeric else as_text(frame, name)
        inputs.append(value.alias(alias))
    return inputs, problems


def _vector(frame: DataFrame, name: str, length: int) -> tuple[Column, Column]:
    """From a list column, or from text such as `[0.5, -1]` or `0.5 -1`. An empty one is missing."""
    entries = column(name)
    if not isinstance(frame.schema[name].dataType, ArrayType):
        entries = sql.regexp_extract_all(entries.cast("string"), sql.lit(r"[^\s,;|\[\]]+"), 0)
    value = sql.when(sql.array_size(entries) > 0, entries.cast("array<float>"))
    lost = sql.array_size(sql.array_compact(value)) < sql.array_size(sql.array_compact(entries))
    return value, (sql.array_size(value) != length) | lost


def first_problem(problems: list[Problem]) -> Column:
    return sql.coalesce(*(sql.when(condition, sql.lit(reason)) for condition, reason in problems))


def prepare(frame: DataFrame, spec: Spec, where: str, left_out: Collection[str] = ()) -> DataFrame:
    """What records are made of, beside each row's place in the logs and, if it is unusable, the reason."""
    require(frame, [name for name in (spec.logs.time, spec.group, *spec.segments) if name], where)
    names = {column: name for column, name in Schema.of(spec).inputs.items() if column not in left_out}
    inputs, problems = model_inputs(frame, spec.features, names, spec.logs, where)
    inputs += [as_text(frame, spec.group).alias(GROUP)] if spec.group else []
    inputs += [as_text(frame, name).alias(segment_column(number)) for number, name in enumerate(spec.segments)]
    time, used = micros(frame, spec.logs), set(spec.mentioned_columns)
    problems.append(((time if spec.logs.by_day else day_of(time)).isNull(), f"{spec.logs.time} is not a time"))
    as_logged = sql.to_json(sql.struct(*(column(name) for name in own_columns(frame) if name in used)))

    sources = {f"__label_{name}": (f"The label {name}", source) for name, source in spec.labels.items()}
    frame = evaluated(
        frame, sources | ({"__weight": ("The weight", spec.weight)} if spec.weight else {}), spec.logs, where
    )
    signs = []
    for at, (name, source) in enumerate(spec.labels.items()):
        number = label_number(frame, f"__label_{name}", f"The label {name} ({source})")
        inputs.append(sql.when(number.isNotNull(), number == 1).cast("byte").alias(label_column(name)))
        problems.append((number.isNull(), f"the label {name} is not true or false"))
        signs.append(sql.shiftleft(sql.when(number == 0, 1).when(number == -1, 2).otherwise(0).cast("long"), 2 * at))
    if spec.weight:
        weight = with_point(sql.col("__weight").cast("string"), spec.logs).cast("float")
        inputs.append(weight.alias(WEIGHT))
        problems.append((weight.isNull() | ~weight.between(0, MAX_WEIGHT), "the weight is not a number from 0 to 1e9"))
    kept_beside = {
        REJECTED: first_problem(problems),
        TIME: time,
        SIGNS: reduce(lambda bits, more: bits.bitwiseOR(more), signs[:SIGNED_LABELS]),
        AS_LOGGED: sql.coalesce(MALFORMED, as_logged),
    }
    return frame.select(*inputs, *(value.alias(name) for name, value in kept_beside.items()), PATH, BLOCK, POSITION)


def label_number(frame: DataFrame, name: str, role: str) -> Column:
    """1, 0 or -1, or else null."""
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
        with blaming(f"The column {logs.time!r} holds no times", "Correct logs.time."):
            frame.select(time := column(logs.time).cast("timestamp"))
        return sql.unix_micros(time)
    if logs.time_format:
        with blaming(f"{logs.time_format!r} is not a Spark datetime pattern", "Correct logs.time_format."):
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
