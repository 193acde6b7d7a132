"""From a log's columns to the model's inputs, the labels, the time, and the reason to reject a row."""

import re
from collections.abc import Collection, Mapping

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, BooleanType, DataType, MapType, NumericType, StringType, StructType

from freshrank.errors import InputError
from freshrank.records.schema import GROUP, WEIGHT, Schema, label_column, segment_column
from freshrank.spec import Features, Logs, Spec
from freshrank_jobs.stages.extract.reading import (
    BLOCK,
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
TYPING_SAMPLE_ROWS = 1000
MAX_WEIGHT = 1e9
_MISSING_NUMBERS = ["", "na", "n/a", "nan", "null", "none", r"\n"]

Problem = tuple[Column, str]


def model_inputs(
    frame: DataFrame, features: Features, names: Mapping[str, str], where: str
) -> tuple[list[Column], list[Problem]]:
    """The inputs under the model's names for them, and the conditions under which a row's are unreadable."""
    require(frame, list(names), where)
    inputs, problems = [], [(sql.col(MALFORMED).isNotNull(), "the line is malformed")]
    for name, alias in names.items():
        kind = frame.schema[name].dataType
        if length := features.vectors.get(name):
            value, unreadable = _vector(frame, name, length)
            problems.append((unreadable, f"{name} is not a list of {length} numbers"))
        elif name in features.multi and isinstance(kind, ArrayType):
            value = sql.array_join(column(name).cast("array<string>"), features.multi[name].separator)
        elif isinstance(kind, ArrayType | MapType | StructType):
            raise InputError(
                f"The column {name!r} in {where} holds {kind.simpleString():.80}, not single values. "
                "A list goes under features.multi, or features.vectors."
            )
        elif name in features.numeric:
            value = column(name).cast("float")
            given = ~sql.lower(sql.trim(column(name))).isin(_MISSING_NUMBERS)
            problems.append((value.isNull() & given, f"{name} is not a number"))
        else:
            value = as_text(frame, name)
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


def prepare(frame: DataFrame, spec: Spec, where: str, left_out: Collection[str]) -> DataFrame:
    """What records are made of, beside each row's place in the logs and, if it is unusable, the reason."""
    require(frame, [name for name in (spec.logs.time, spec.group, *spec.segments) if name], where)
    names = {column: name for column, name in Schema.of(spec).inputs.items() if column not in left_out}
    inputs, problems = model_inputs(frame, spec.features, names, where)
    values = dict(zip(names.values(), inputs, strict=True)) | (
        {GROUP: as_text(frame, spec.group)} if spec.group else {}
    )
    values |= {segment_column(number): as_text(frame, name) for number, name in enumerate(spec.segments)}
    time = _micros(frame, spec.logs)
    problems.append((time.isNull(), f"{spec.logs.time} is not a time"))
    # Expressions come second, because they see some columns retyped that must stay text as features.
    frame = frame.select("*", *(value.alias(f"__input_{name}") for name, value in values.items()))
    frame = frame.withColumns({TIME: time, REJECTED: first_problem(problems)})
    sources = [*spec.labels.values(), *([spec.weight] if spec.weight else [])]
    frame = _with_numbers(frame, [source for source in sources if source not in frame.columns])
    targets = {label_column(name): _label(frame, name, source, where) for name, source in spec.labels.items()}
    problems = [(targets[label_column(n)].isNull(), f"the label {n} is not true or false") for n in spec.labels]
    if spec.weight:
        weight = _evaluated(frame, "The weight", spec.weight, where)[0].cast("string").cast("float")
        targets[WEIGHT] = weight
        problems.append((weight.isNull() | ~weight.between(0, MAX_WEIGHT), "the weight is not a number from 0 to 1e9"))
    return frame.select(
        *(sql.col(f"__input_{name}").alias(name) for name in values),
        *(value.alias(name) for name, value in targets.items()),
        sql.coalesce(REJECTED, first_problem(problems)).alias(REJECTED),
        TIME,
        PATH,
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


def _evaluated(frame: DataFrame, role: str, source: str, where: str) -> tuple[Column, DataType]:
    """A column of that name, or else a Spark SQL expression."""
    if source.isidentifier():
        require(frame, [source], where)
    with blaming(f"{role} ({source}) does not work on {where}", "Correct it in the spec."):
        value = column(source) if source in frame.columns else sql.expr(source)
        return value, frame.select(value).schema[0].dataType


def _label(frame: DataFrame, name: str, source: str, where: str) -> Column:
    value, kind = _evaluated(frame, f"The label {name}", source, where)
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
