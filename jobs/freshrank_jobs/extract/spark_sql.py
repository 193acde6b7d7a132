"""Hands Spark the few columns that SQL computes with, and has it evaluate the expressions that are not plain."""

import pickle
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_schema, from_arrow_type, to_arrow_schema
from pyspark.sql.types import BooleanType, DatetimeType
from sqlglot import exp

from freshrank.errors import InputError, error_summary
from freshrank.logs.arrays import FAULT, LINE, POSITION, faults_of
from freshrank.logs.listing import read_error
from freshrank.logs.rejections import FILTERED, Reason, Rejection
from freshrank.logs.times import NO_TIME, as_micros, needs_spark
from freshrank.logs.values import MISSING_NUMBERS, conformed, plain, require_columns
from freshrank.periods import Period
from freshrank.spec.common import mentioned
from freshrank.spec.logs import Logs
from freshrank.spec.sql import require_parsed
from freshrank_jobs.extract.engine import R, task_errors
from freshrank_jobs.extract.expressions import (
    CONVERTED,
    KEPT,
    TIMESTAMP,
    Expressions,
    Path,
    Step,
    converted,
    held_by,
    id_text,
    in_types,
    tally,
)
from freshrank_jobs.extract.joins import JOIN_TIME
from freshrank_jobs.extract.reader import ADDRESS, PART_SHIFT, Logged, Reader, Tasks, in_plain_types, with_computed

CANNOT_READ = "Cannot read the logs", "Repair or replace that file."
BOOKKEEPING = pa.schema({ADDRESS: pa.int64(), FAULT: pa.string(), LINE: pa.string()})
_UNREAD = "__unread"
# The converted columns that a step reads, its value, and its reasons to reject a row.
Compiled = tuple[dict[str, Column], Column, list[Column]]


def configure(spark: SparkSession, logs: Logs) -> SparkSession:
    for key, value in {
        "spark.sql.session.timeZone": logs.timezone,
        # A value that cannot be converted becomes null, and its row is counted, where ANSI mode would end the job.
        "spark.sql.ansi.enabled": "false",
        "spark.sql.legacy.timeParserPolicy": "CORRECTED",
        "spark.sql.caseSensitive": "true",
        # Otherwise a query's parameters are left unbound when Delta's extension parses it.
        "spark.sql.legacy.parameterSubstitution.constantsOnly": "true",
        # Under any lower limit on a batch's bytes, Spark measures the whole batch after each row. So rows limit it.
        "spark.sql.execution.arrow.maxBytesPerBatch": str(2**31 - 1),
        "spark.sql.execution.arrow.maxRecordsPerBatch": "50000",
    }.items():
        spark.conf.set(key, value)
    return spark


def column(name: str) -> Column:
    """Refer to the column of exactly this name, even if it contains dots or backticks."""
    return sql.col("`" + name.replace("`", "``") + "`")


def schema_of(frame: DataFrame, names: Sequence[str]) -> pa.Schema:
    """Return the types that those of these columns have in Arrow which the frame has."""
    present = frame.select(*(column(name) for name in frame.columns if name in names))
    return pa.schema((field.name, plain(field.type)) for field in to_arrow_schema(present.schema, timezone="UTC"))


def mapped(
    frame: DataFrame, work: Callable[[Iterator[pa.Table]], Iterator[pa.Table]], result: pa.Schema, zone: str = "UTC"
) -> DataFrame:
    """Pass each partition's rows through Python, and give Spark these columns of what comes out."""
    schema = from_arrow_schema(result, prefer_timestamp_ntz=True)
    carried = to_arrow_schema(schema, timezone="UTC")

    def run(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for rows in work(in_plain_types(pa.table(batch)) for batch in batches if len(batch)):
            yield pa.record_batch(in_types(rows, result, zone)).cast(carried)

    return frame.mapInArrow(run, schema)


def frame_of(spark: SparkSession, reader: Reader, columns: pa.Schema, tasks: Tasks, zone: str) -> DataFrame:
    """Read these columns and those of BOOKKEEPING, with a task for each range of parts."""

    def read(numbers: Iterator[pa.Table]) -> Iterator[pa.Table]:
        parts = (part for table in numbers for task in table["id"].to_pylist() for part in tasks[task])
        for part, rows in reader.read(parts, columns.names):
            yield rows.append_column(ADDRESS, pa.array(rows[POSITION].to_numpy() | part << PART_SHIFT))

    return mapped(spark.range(0, len(tasks), 1, max(len(tasks), 1)), read, pa.schema([*columns, *BOOKKEEPING]), zone)


def frame_of_rows(spark: SparkSession, rows: pa.Table) -> DataFrame:
    return spark.createDataFrame(rows, from_arrow_schema(rows.schema, prefer_timestamp_ntz=True)).coalesce(1)


def collected(frame: DataFrame) -> pa.Table:
    with translate_errors(*CANNOT_READ):
        return in_plain_types(frame.toArrow()).sort_by(ADDRESS)


class Computed(NamedTuple):
    """What Spark computes for some rows, and how a task makes whole rows of it."""

    frame: DataFrame
    complete: Callable[[Iterator[pa.Table]], Iterator[Logged]]
    tasks: Tasks = ()  # the parts of each task, if Spark has to put the rows back in their order

    @classmethod
    def of(cls, spark: SparkSession, reader: Reader) -> "Computed":
        """Have Spark evaluate a reader's expressions."""
        assert reader.expressions
        logs, joins, tasks = reader.expressions.logs, reader.joins, reader.shares()
        columns, late = reader.expressions.columns, replace(reader.only([]), expand=None, joins=None)
        if joins and joins.needs_spark:  # They have to wait for the time.
            reader, late = replace(reader, joins=None), replace(late, joins=joins)
            types = {field.name: field.type for field in (*reader.shaped_schema(reader.schema), *columns)}
            names = {*columns.names, *joins.inputs} - set(joins.columns.names)
            columns = pa.schema({name: kind for name, kind in types.items() if name in names})
        frame = frame_of(configure(spark, logs), reader, columns, tasks, logs.timezone).drop(LINE)
        frame, reader = shaped(frame, late, reader.days[0], ()), replace(reader, expressions=None)

        def complete(tables: Iterator[pa.Table]) -> Iterator[Logged]:
            for part, logged, computed in reader.beside(tables):
                yield reader.days[part], reader.parts[part], with_computed(logged, computed)

        return cls(frame, complete, tasks if late.expressions and late.expressions.see_other_rows else ())

    def logged(self, count: int | None = None) -> Iterator[Logged]:
        rows = collected(self.frame.limit(count) if count else self.frame)
        return self.complete(iter([rows] if len(rows) else []))


def map_computed(all_computed: Sequence[Computed], work: Callable[[int, Iterator[Logged]], R]) -> list[R]:
    """Call `work` in each task of one Spark job, with a number of its own and its rows."""
    frames, count = [], len(all_computed)

    def run(number: int, complete: Callable[..., Iterator[Logged]], tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        task = TaskContext.get()
        assert task
        yield pa.table({"result": [pickle.dumps(work(task.partitionId() * count + number, complete(tables)))]})

    for number, (frame, complete, tasks) in enumerate(all_computed):
        if tasks:  # The last task also gets the rows that are from no part.
            owners = {part: task for task, parts in enumerate(tasks) for part in parts}
            by_part = sql.lit([owners.get(part, 0) for part in range(max(owners) + 1)])
            task = sql.nvl(sql.get(by_part, sql.shiftright(ADDRESS, PART_SHIFT).cast("int")), sql.lit(len(tasks) - 1))
            frame = frame.repartitionById(len(tasks), task).sortWithinPartitions(ADDRESS)
        frames.append(mapped(frame, partial(run, number, complete), pa.schema({"result": pa.binary()})))
    with translate_errors(*CANNOT_READ):
        return [pickle.loads(row.result) for row in reduce(DataFrame.union, frames).collect()]


def evaluated_by_spark(spark: SparkSession, expressions: Expressions, tables: Sequence[pa.Table]) -> list[pa.Table]:
    frames, configured = [], configure(spark, expressions.logs)
    for number, rows in enumerate(tables):
        bookkeeping = {ADDRESS: np.arange(len(rows)) | number << PART_SHIFT, FAULT: faults_of(rows)}
        frame = frame_of_rows(configured, pa.table(expressions.inputs(rows) | bookkeeping))
        frames.append(with_expressions(frame, expressions).select(*map(column, [*expressions.results, *bookkeeping])))
    computed = collected(reduce(DataFrame.union, frames))
    numbers, positions = np.divmod(computed[ADDRESS].to_numpy(), 1 << PART_SHIFT)
    return [
        with_computed(rows.take(positions[numbers == at]), computed.filter(numbers == at))
        for at, rows in enumerate(tables)
    ]


def shaped(frame: DataFrame, reader: Reader, day: Period, kept: Collection[str]) -> DataFrame:
    """Do in Spark what `Reader.shaped` does. Return the `kept` columns, those that are added, and the bookkeeping."""
    assert reader.expressions
    expressions, logs, joins = reader.expressions, reader.expressions.logs, reader.joins
    joined = joins.schema if joins else pa.schema([])  # with the columns for their checks

    def through_arrow(frame: DataFrame) -> DataFrame:
        schema = reader.shaped_schema(pa.schema([*schema_of(frame, frame.columns), *joined]))
        return mapped(frame, partial(replace(reader, expressions=None).shaped, day=day), schema, logs.timezone)

    if joins and joins.needs_spark:
        sources = set(mentioned(logs.definition(logs.time or "")))
        timing = replace(expressions, steps=[step for step in expressions.steps if step.target in sources])
        # The time may rest on a joined column. Such a column is the same in every served copy.
        frame = frame if sources.isdisjoint(joins.columns.names) else through_arrow(frame)
        frame = with_expressions(frame.withColumn("__row", sql.struct("*")), timing)
        frame = frame.select("__row.*", timestamp_of(frame, logs).alias(JOIN_TIME))
    frame = with_expressions(through_arrow(frame) if reader.expand or joins else frame, expressions)
    names = {*kept, *reader.shaped_schema(BOOKKEEPING).names, *joined.names, *expressions.results}
    return frame.select(*(column(name) for name in frame.columns if name in names))


def with_expressions(frame: DataFrame, expressions: Expressions) -> DataFrame:
    """Add each step's column. Those that do not build on each other share a projection, or the plan would be deep."""
    groups, frame = list[list[Step]](), frame.withColumn(_UNREAD, sql.col(FAULT))
    for step in expressions.steps:
        targets = {earlier.target for earlier in groups[-1]} if groups else {KEPT}
        groups += [] if targets.isdisjoint([KEPT, *mentioned([step.source])]) else [[]]
        groups[-1].append(step)
    for group in groups:
        schema = schema_of(frame, mentioned(step.source for step in group))
        unclear = {one.path for step in group for one in expressions.operands(step, schema) if one.kind == "unclear"}
        holds = {path: _held_by(frame, path, expressions.logs) for path in unclear}
        expressions = replace(expressions, holds={**expressions.holds, **holds})
        typed, values, faults = dict[str, Column](), dict[str, Column](), [sql.col(FAULT)]
        for step in group:
            conversions, values[step.target], problems = _compiled(frame, schema, expressions, step)
            typed, faults = typed | conversions, faults + problems
        frame = frame.withColumns(typed).withColumns(values | {FAULT: sql.coalesce(*faults)}).drop(*typed)
        frame = _filtered(frame, expressions.logs) if KEPT in values else frame
    return frame


def _compiled(frame: DataFrame, schema: pa.Schema, expressions: Expressions, step: Step) -> Compiled:
    logs, (target, role, source) = expressions.logs, step
    if source in frame.columns:
        return {}, timestamp_of(frame, logs) if target == TIMESTAMP else column(source), []
    require_columns(frame.columns, [source] * source.isidentifier(), expressions.where)

    def attempt(is_timed: bool) -> Compiled:
        typed, faults, text = dict[str, Column](), list[Column](), source
        for span, path, kind, rejection in expressions.operands(step, schema, is_timed):
            if kind != "text" or "." in path[0]:  # Messages quote the text, so it is changed only where it must be.
                alias = "_".join(["_", kind, str(frame.columns.index(path[0])), *(f.encode().hex() for f in path[1:])])
                typed[alias], text = _converted(frame, path, kind, logs), text[: span.start] + alias + text[span.stop :]
                faults += [sql.when(sql.isnull(alias) & is_given(_field(path)), rejection.code)] if rejection else []
        inputs = frame.withColumns(typed) if typed else frame
        inputs.withColumn("__value", value := sql.expr(text))
        for cast in require_parsed(text, role).find_all(exp.Cast):
            operand, result = (sql.expr(node.sql("spark")) for node in (cast.this, cast))
            with suppress(AnalysisException):  # The cast may be inside a lambda.
                if type(cast) is exp.Cast and cast.find(exp.Column):
                    inputs.select(failed := value.isNull() & result.isNull() & is_given(operand))
                    faults.append(sql.when(failed, Rejection(Reason.FAILED_CAST, role).code))
        return typed, value, faults

    cause = f"{role[0].upper()}{role[1:]} ({source}) does not work on {expressions.where}"
    with translate_errors(cause, "Correct it in the spec."):
        with suppress(AnalysisException):  # An expression that was written for the logged time, as an epoch, gets that.
            return attempt(is_timed=True)
        return attempt(is_timed=False)


def _converted(frame: DataFrame, path: Path, kind: str, logs: Logs) -> Column:
    if kind in CONVERTED:
        return _by_arrow(partial(converted, kind, logs.decimal), _field(path), CONVERTED[kind])
    if kind == "time":
        return timestamp_of(frame, logs)
    return _field(path).cast("array<double>") if kind == "numbers" else _field(path)


def _filtered(frame: DataFrame, logs: Logs) -> DataFrame:
    kind = frame.schema[KEPT].dataType
    if not (isinstance(kind, BooleanType) or logs.where in frame.columns):
        raise InputError(f"logs.where ({logs.where}) gives {kind.simpleString():.80}. Make it true or false.")
    kept, fault = sql.col(KEPT).cast("boolean"), sql.col(FAULT)
    dropped = sql.coalesce(sql.when(kept.isNull(), fault), _UNREAD, sql.lit(FILTERED))
    return frame.withColumn(FAULT, sql.when(kept, fault).otherwise(dropped))


def _held_by(frame: DataFrame, path: Path, logs: Logs) -> str:
    def count(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        yield pa.table({"counts": [tally((rows[0].combine_chunks() for rows in tables), logs.decimal)]})

    with translate_errors(*CANNOT_READ):
        tallies = mapped(frame.select(_field(path)), count, pa.schema({"counts": pa.list_(pa.int64())})).collect()
    return held_by(np.sum([[0] * 4, *(row.counts for row in tallies)], axis=0))


def timestamp_of(frame: DataFrame, logs: Logs) -> Column:
    def micros(values: pa.Array) -> pa.Array:
        return pa.array(times := as_micros(values, logs), mask=times == NO_TIME)

    value = column(logs.time or "")
    if isinstance(frame.schema[logs.time or ""].dataType, DatetimeType):
        return value.cast("timestamp")
    if not needs_spark(logs):
        return sql.timestamp_micros(_by_arrow(micros, value, pa.int64()))
    with translate_errors(f"{logs.time_format!r} is not a Spark datetime pattern", "Correct logs.time_format."):
        frame.sparkSession.range(1).select(sql.date_format(sql.now(), logs.time_format or "")).collect()
    return sql.try_to_timestamp(sql.trim(_by_arrow(id_text, value, pa.string())), sql.lit(logs.time_format))


def is_given(value: Column) -> Column:
    return sql.coalesce(~sql.lower(sql.trim(value.cast("string"))).isin(MISSING_NUMBERS), sql.lit(False))


def _field(path: Path) -> Column:
    return reduce(Column.getField, path[1:], column(path[0]))


def _by_arrow(work: Callable[[pa.Array], pa.Array], value: Column, result: pa.DataType) -> Column:
    """Apply one of the conversions that rows get outside Spark, so that a value means the same in both."""

    def apply(values: pa.Array) -> pa.Array:
        return work(conformed(values, plain(values.type)))

    return sql.arrow_udf(apply, from_arrow_type(result))(value)  # type: ignore[attr-defined,no-any-return]


@contextmanager
def translate_errors(cause: str, remedy: str) -> Iterator[None]:
    """Turn a Spark error about the user's spec or files into an error that states the cause and the remedy."""
    try:
        with task_errors():
            yield
    except Exception as error:
        complaint = re.search(r"\[(FAILED_READ_FILE|CANNOT_READ_FILE)[\w.]*\] ([^\n{][^\n]*)", str(error))
        if not (complaint or isinstance(error, PySparkException)):
            raise
        text = complaint[2] if complaint else re.sub(r"^\[[\w.]+\] ", "", error_summary(error))
        text = text.partition(" SQLSTATE")[0].strip().rstrip(".")
        is_remote = bool(complaint and re.search(r"\b(hdfs|s3a?|gs|abfss)://", text))
        raise read_error(f"{cause}: {text}. {remedy}", on_a_server=is_remote) from None
