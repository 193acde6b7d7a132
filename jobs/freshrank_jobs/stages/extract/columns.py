"""From a log's columns to the model's inputs, the labels, the time, and the reason to reject a row."""

import re

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, BooleanType, MapType, NumericType, StringType, StructType

from freshrank.errors import InputError
from freshrank.records.schema import GROUP, Schema, label_column
from freshrank.spec import Logs, Spec
from freshrank_jobs.stages.extract.reading import (
    BLOCK,
    FILE,
    MALFORMED,
    POSITION,
    as_text,
    blaming,
    column,
    own_columns,
    require,
)

TIME, REJECTED = "__time", "__rejected"
TYPING_SAMPLE_ROWS = 1000
_MISSING_NUMBERS = ["", "na", "n/a", "nan", "null", "none", r"\n"]

Problem = tuple[Column, str]


def model_inputs(frame: DataFrame, schema: Schema, where: str) -> tuple[list[Column], list[Problem]]:
    """The inputs under the model's names for them, and the conditions under which a row's are unreadable."""
    features = schema.features
    require(frame, features.columns, where)
    inputs, problems = [], [(sql.col(MALFORMED).isNotNull(), "the line is malformed")]
    for name, alias in schema.inputs.items():
        kind = frame.schema[name].dataType
        if name in features.multi and isinstance(kind, ArrayType):
            value = sql.array_join(column(name).cast("array<string>"), features.multi[name].separator)
        elif isinstance(kind, ArrayType | MapType | StructType):
            raise InputError(
                f"The column {name!r} in {where} holds {kind.simpleString():.80}, not single values. "
                "A list goes under features.multi."
            )
        elif name in features.numeric:
            value = column(name).cast("float")
            given = ~sql.lower(sql.trim(column(name))).isin(_MISSING_NUMBERS)
            problems.append((value.isNull() & given, f"{name} is not a number"))
        else:
            value = as_text(frame, name)
        inputs.append(value.alias(alias))
    return inputs, problems


def first_problem(problems: list[Problem]) -> Column:
    return sql.coalesce(*(sql.when(condition, sql.lit(reason)) for condition, reason in problems))


def prepare(frame: DataFrame, spec: Spec, where: str) -> DataFrame:
    """What records are made of, beside each row's place in the logs and, if it is unusable, the reason."""
    require(frame, [name for name in (spec.logs.time, spec.group) if name], where)
    inputs, problems = model_inputs(frame, Schema.of(spec), where)
    time = _micros(frame, spec.logs)
    problems.append((time.isNull(), f"{spec.logs.time} is not a time"))
    group = [as_text(frame, spec.group).alias(GROUP)] if spec.group else []
    # Labels come second, because their expressions see some columns retyped that must stay text as features.
    hidden = [(label, f"__input{at}") for at, label in enumerate([*Schema.of(spec).inputs.values(), GROUP])]
    kept = [value.alias(alias) for value, (_, alias) in zip([*inputs, *group], hidden, strict=False)]
    frame = frame.select("*", *kept, time.alias(TIME), first_problem(problems).alias(REJECTED))
    frame = _with_numbers(frame, [source for source in spec.labels.values() if source not in frame.columns])
    labels = {name: _label(frame, name, source, where) for name, source in spec.labels.items()}
    unlabelled = [(value.isNull(), f"the label {name} is not true or false") for name, value in labels.items()]
    return frame.select(
        *(sql.col(alias).alias(name) for name, alias in hidden[: len(kept)]),
        *(value.alias(label_column(name)) for name, value in labels.items()),
        sql.coalesce(REJECTED, first_problem(unlabelled)).alias(REJECTED),
        TIME,
        FILE,
        BLOCK,
        POSITION,
    )


def _with_numbers(frame: DataFrame, expressions: list[str]) -> DataFrame:
    """Retype the text columns that the expressions use and that hold numbers. As text, "0.5" > 0 is false."""
    texts = [
        name
        for name in own_columns(frame)
        if isinstance(frame.schema[name].dataType, StringType)
        and any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", expression) for expression in expressions)
    ]
    if not texts:
        return frame
    exact = {name: column(name).cast("decimal(38,18)") for name in texts}
    given = {name: ~sql.lower(sql.trim(column(name))).isin(_MISSING_NUMBERS) for name in texts}
    shares = [sql.avg(sql.when(given[name], exact[name].isNotNull().cast("int"))) for name in texts]
    found = frame.limit(TYPING_SAMPLE_ROWS).select(*shares).collect()[0]
    return frame.withColumns(
        {name: exact[name] for name, share in zip(texts, found, strict=True) if (share or 0) > 0.5}
    )


def _label(frame: DataFrame, name: str, source: str, where: str) -> Column:
    if source.isidentifier():
        require(frame, [source], where)
    with blaming(f"The label {name} ({source}) does not work on {where}", "Correct it under `labels`."):
        value = column(source) if source in frame.columns else sql.expr(source)
        kind = frame.select(value).schema[0].dataType
    if isinstance(kind, BooleanType):
        return value.cast("byte")
    if not isinstance(kind, NumericType | StringType):
        raise InputError(f"The label {name} ({source}) gives {kind.simpleString():.80}. Make it true or false.")
    number = value.cast("double")
    from_words = value.cast("boolean").cast("double") if isinstance(kind, StringType) else sql.lit(None)
    return sql.when(number.isin(0, 1), number).otherwise(from_words).cast("byte")


def _micros(frame: DataFrame, logs: Logs) -> Column:
    if logs.time is None:
        return sql.lit(0).cast("long")
    text, kind = as_text(frame, logs.time), frame.schema[logs.time].dataType
    if not isinstance(kind, NumericType | StringType):
        return sql.unix_micros(column(logs.time).cast("timestamp"))
    if logs.time_format:
        with blaming(f"{logs.time_format!r} is not a Spark datetime pattern", "Correct logs.time_format."):
            frame.sparkSession.range(1).select(sql.date_format(sql.now(), logs.time_format)).collect()
        return sql.unix_micros(sql.try_to_timestamp(text, sql.lit(logs.time_format)))
    # Seconds, milliseconds, microseconds and nanoseconds cannot be confused for any time after 1973.
    epoch = text.cast("double")
    scale = sql.when(epoch < 1e11, 1e6).when(epoch < 1e14, 1e3).when(epoch < 1e17, 1.0).otherwise(1e-3)
    from_epoch = sql.when(epoch.between(0, 1e19), (epoch * scale).cast("long"))
    return sql.when(epoch.isNotNull(), from_epoch).otherwise(sql.unix_micros(text.cast("timestamp")))
