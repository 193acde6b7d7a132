"""Makes DataFrames of parts, sets Spark up to work on them, and translates its errors into freshrank's."""

import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from freshrank import errors
from freshrank.errors import error_summary
from freshrank.logs.column_types import conformed, plain, settled
from freshrank.logs.faults import faults_of
from freshrank.logs.files import FAULT, LINE
from freshrank.logs.listing import read_error
from freshrank.logs.parts import POSITION, stored_types
from freshrank.spec.logs import Logs
from freshrank_jobs.extract.inventory import R, T, in_threads
from freshrank_jobs.extract.reading import PART, Reader

# Up to this much is read by the driver itself, which takes less time than to start tasks.
DRIVER_BYTES = 16 << 20
CANNOT_READ = "Cannot read the logs", "Repair or replace that file."


def configure(spark: SparkSession, logs: Logs) -> None:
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


def column(name: str) -> Column:
    """Refer to the column of exactly this name, even if it contains dots or backticks."""
    return sql.col("`" + name.replace("`", "``") + "`")


def numbered_tasks(spark: SparkSession, count: int) -> DataFrame:
    return spark.range(0, count, 1, max(count, 1))


def mapped(spark: SparkSession, work: Callable[[T], R], items: Sequence[T], size: int) -> list[R]:
    """Implements `inventory.Mapper`."""
    if size <= DRIVER_BYTES or len(items) == 1:
        return in_threads(work, items, size)
    shares = np.array_split(np.arange(len(items)), min(len(items), 4 * spark.sparkContext.defaultParallelism))

    def run(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for task in (task for batch in batches for task in batch["id"].to_pylist()):
            yield pa.record_batch({"found": [pickle.dumps([work(items[at]) for at in shares[task]])]})

    rows = numbered_tasks(spark, len(shares)).mapInArrow(run, "found binary").collect()
    return [result for row in rows for result in pickle.loads(row.found)]


def settled_schema(reader: Reader, names: Sequence[str]) -> pa.Schema:
    made = {field.name: plain(field.type) for field in reader.made}
    return pa.schema((name, made.get(name) or settled(stored_types(reader.parts, name))) for name in names)


def frame_of(spark: SparkSession, reader: Reader, numbers: Sequence[range], columns: pa.Schema, zone: str) -> DataFrame:
    """Read these columns, and the bookkeeping ones, with a task for each range of parts."""
    own = [(PART, pa.int32()), (POSITION, pa.int64()), (FAULT, pa.string()), (LINE, pa.string())]
    schema = from_arrow_schema(pa.schema([*columns, *own]), prefer_timestamp_ntz=True)
    carried = to_arrow_schema(schema, timezone="UTC")

    def read(tasks: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        parts = (number for batch in tasks for at in batch["id"].to_pylist() for number in numbers[at])
        for number, rows in reader.read(parts, columns.names):
            values = [conformed(rows[field.name].combine_chunks(), field.type, zone) for field in columns]
            lines = rows[LINE].combine_chunks() if LINE in rows.column_names else pa.nulls(len(rows), pa.string())
            places = np.full(len(rows), number, np.int32), rows[POSITION].combine_chunks()
            yield pa.record_batch([*values, *places, faults_of(rows), lines], carried.names).cast(carried)

    return numbered_tasks(spark, len(numbers)).mapInArrow(read, schema)


def frame_of_rows(spark: SparkSession, rows: pa.Table, names: Sequence[str], logs: Logs) -> DataFrame:
    """Hand Spark these columns of a few rows, which keep their order."""
    configure(spark, logs)
    columns = {n: conformed(rows[n].combine_chunks(), settled([rows[n].type])) for n in rows.column_names if n in names}
    return spark.createDataFrame(pa.table(columns | {FAULT: faults_of(rows)})).coalesce(1)


def by_arrow(work: Callable[[pa.Array], pa.Array], value: Column, kind: str) -> Column:
    """Apply one of the conversions that rows get outside Spark, so that a value means the same in both."""

    def apply(values: pa.Array) -> pa.Array:
        return work(conformed(values, plain(values.type)))

    return sql.arrow_udf(apply, kind)(value)  # type: ignore[attr-defined,no-any-return]


def with_fault(frame: DataFrame, condition: Column, code: str) -> DataFrame:
    return frame.withColumn(FAULT, sql.coalesce(FAULT, sql.when(condition, code)))


@contextmanager
def translate_errors(cause: str, remedy: str, only_files: bool = False) -> Iterator[None]:
    """Turn a Spark error about the user's spec or files into an error that states the cause and the remedy."""
    try:
        yield
    except Exception as error:
        # Of an error in a task, only the text reaches the driver.
        if ours := re.search(
            r"^\s*freshrank\.errors\.(Freshrank|Permanent|Input|Damaged)Error: (.*)", str(error), re.MULTILINE
        ):
            raise getattr(errors, f"{ours[1]}Error")(ours[2]) from None
        complaint = re.search(r"\[(FAILED_READ_FILE|CANNOT_READ_FILE)[\w.]*\] ([^\n{][^\n]*)", str(error))
        if not complaint and (only_files or not isinstance(error, PySparkException)):
            raise
        text = complaint[2] if complaint else re.sub(r"^\[[\w.]+\] ", "", error_summary(error))
        text = text.partition(" SQLSTATE")[0].strip().rstrip(".")
        raise read_error(
            f"{cause}: {text}. {remedy}",
            on_a_server=bool(complaint) and bool(re.search(r"\b(hdfs|s3a?|gs|abfss)://", text)),
        ) from None
