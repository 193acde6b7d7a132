"""Files to DataFrames, and their joins. Shared by extraction and `predict`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import DoubleType, FloatType, StringType, StructField, StructType

from freshrank.errors import FreshrankError, InputError, gist
from freshrank.remote import Location, Remote
from freshrank.sources import Listing, format_of, list_files
from freshrank.spec import Join, Logs, Table
from freshrank.spec_file import did_you_mean

MALFORMED, PATH, BLOCK, POSITION = "__malformed", "__path", "__block", "__position"
SPLIT_BYTES = 32 << 20
BROADCAST_BYTES = 10 << 20
BOOKKEEPING = (MALFORMED, PATH, BLOCK, POSITION)
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".lz4": "lz4", ".zst": "zstd"}


def configure(spark: SparkSession, logs: Logs) -> None:
    for key, value in {
        "spark.sql.session.timeZone": logs.timezone,
        # A value that cannot be converted becomes null, and its row is counted, where ANSI mode would end the job.
        "spark.sql.ansi.enabled": "false",
        "spark.sql.legacy.timeParserPolicy": "CORRECTED",
        "spark.sql.legacy.parquet.nanosAsLong": "true",
        # With pruning, whether a line counts as malformed would depend on the columns that a query uses.
        "spark.sql.csv.parser.columnPruning.enabled": "false",
        # One split to a task, and splits of one size, so that a row's place depends on its own file alone.
        "spark.sql.files.maxPartitionBytes": str(SPLIT_BYTES),
        "spark.sql.files.openCostInBytes": str(SPLIT_BYTES),
        "spark.sql.caseSensitive": "true",
    }.items():
        spark.conf.set(key, value)


def column(name: str) -> Column:
    """The column of exactly this name: dots and backticks in it mean nothing."""
    return sql.col("`" + name.replace("`", "``") + "`")


def own_columns(frame: DataFrame) -> list[str]:
    return [name for name in frame.columns if name not in BOOKKEEPING]


def require(frame: DataFrame, names: Sequence[str], where: str) -> None:
    present = dict.fromkeys(own_columns(frame))
    for name in names:
        if name not in present:
            hint = did_you_mean(name, list(present)) if len(present) > 1 else "Check `format` and `delimiter`."
            raise InputError(f"There is no column {name!r} in {where}. {hint}")


def as_text(frame: DataFrame, name: str) -> Column:
    """A category as the model takes it: a whole number is its decimal text, whatever type it came in."""
    value = column(name)
    if isinstance(frame.schema[name].dataType, FloatType | DoubleType):
        whole = value.cast("decimal(38,0)").cast("string")
        return sql.when(value % 1 == 0, whole).when(~sql.isnan(value), value.cast("string"))
    return value.cast("string")


def read(spark: SparkSession, table: Table, listing: Listing) -> DataFrame:
    """The table's columns (text, for CSV), where each row came from, and the line itself if it is malformed."""
    kind = format_of(table, listing)
    # Spark would read every file by the first one's header.
    alike: dict[bytes, list[Location]] = defaultdict(list)
    for file in listing.files:
        alike[_first_line(file) if kind == "csv" and not table.columns else b""].append(file)
    with blaming(f"Cannot read {listing.path} as {kind}", "Check `format`, and that the files are whole."):
        frames = [_read_alike(spark, table, kind, files) for files in alike.values()]
    if len(frames) == 1:
        return frames[0]
    # A column that some header lacks is reported as missing, if it is used, and never read as nulls.
    shared = set.intersection(*(set(frame.columns) for frame in frames))
    return reduce(DataFrame.unionByName, (f.select(*(column(n) for n in f.columns if n in shared)) for f in frames))


def _first_line(file: Location) -> bytes:
    try:
        with file.open("rb") as raw, pa.input_stream(raw, compression=_CODECS.get(Path(file.name).suffix)) as stream:
            return bytes(stream.read(1 << 20)).partition(b"\n")[0]
    except OSError as error:
        raise _blame(f"Cannot read {file}: {gist(error)}. Repair or replace it.") from None


def from_spark(url: str) -> Location:
    return Path(unquote(urlsplit(url).path)) if url.startswith("file:") else Remote.parse(unquote(url))


def _for_spark(file: Location) -> str:
    """Hadoop's name for S3, and nothing that it would take for a glob."""
    return re.sub(
        r"([\[\]{}*?\\])", r"\\\1", re.sub("^s3:", "s3a:", str(file) if isinstance(file, Remote) else f"file://{file}")
    )


def _read_alike(spark: SparkSession, table: Table, kind: str, files: list[Location]) -> DataFrame:
    paths = [_for_spark(file) for file in files]
    options = {"columnNameOfCorruptRecord": MALFORMED}
    if kind == "csv":
        options |= {"sep": table.delimiter, "header": str(not table.columns), "escape": '"'}
    reader = spark.read.format({"jsonl": "json"}.get(kind, kind)).options(**options)
    if kind == "parquet":
        frame = reader.load(paths).select("*", sql.lit(None).cast("string").alias(MALFORMED), "_metadata")
    else:
        given = [StructField(name, StringType()) for name in table.columns or ()] if kind == "csv" else []
        fields = given or [field for field in reader.load(paths).schema if field.name != MALFORMED]
        if not fields:
            raise InputError(f"Found no columns in {files[0]}, read as {kind}. Check `format`.")
        frame = reader.schema(StructType([*fields, StructField(MALFORMED, StringType())])).load(paths)
    in_split = sql.monotonically_increasing_id() % (1 << 33)  # less the task's number
    return frame.withColumns(
        {
            PATH: sql.col("_metadata.file_path"),
            BLOCK: sql.col("_metadata.file_block_start"),
            POSITION: sql.col("_metadata.row_index") if kind == "parquet" else in_split,
        }
    ).drop("_metadata")


def keeps_order(lookup: Listing) -> bool:
    """Whether a table is small enough to send to every task, so that joining it moves no logged row."""
    return lookup.size <= BROADCAST_BYTES


def read_lookup(spark: SparkSession, join: Join) -> DataFrame:
    """A table to join, checked so that the join neither multiplies rows nor loses values silently."""
    listing = list_files(join.path)
    if not listing.files:
        raise InputError(f"No data file is at {join.path}. Check that path in logs.joins.")
    frame = read(spark, join, listing)
    require(frame, [join.key], join.path)
    key = as_text(frame, join.key).alias("key")
    tally = frame.groupBy(key).agg(sql.count("*").alias("rows"), sql.max(MALFORMED).alias("line"))
    repeated = (sql.col("rows") > 1) & sql.col("key").isNotNull()
    with blaming(f"Cannot read {join.path}", "Check that the files are whole."):
        wrong = tally.where(repeated | sql.col("line").isNotNull()).first()
    if wrong and wrong.line is not None:
        raise InputError(f"{join.path} has a malformed line: {wrong.line!r:.200}. Repair it, or check `delimiter`.")
    if wrong:
        raise InputError(
            f"{join.path} has {wrong.rows} rows whose {join.key} is {wrong.key!r}, "
            "and a join would repeat logged rows. Keep one row for each key."
        )
    frame = frame.drop(*BOOKKEEPING)
    return frame.hint("broadcast") if keeps_order(listing) else frame


def left_join(frame: DataFrame, lookup: DataFrame, key: str, where: str) -> DataFrame:
    """Adds the columns that `frame` lacks. Keys match as text, so 42 in one format finds "42" in another."""
    require(frame, [key], where)
    added = [column(name) for name in lookup.columns if name not in frame.columns]
    right = lookup.select(as_text(lookup, key).alias("__key"), *added)
    return frame.withColumn("__key", as_text(frame, key)).join(right, "__key", "left").drop("__key")


@contextmanager
def blaming(cause: str, remedy: str, only_files: bool = False) -> Iterator[None]:
    """Report Spark's complaint as the user's to fix, where it is about what they wrote or supplied."""
    try:
        yield
    except Exception as error:
        complaint = re.search(r"\[(FAILED_READ_FILE|CANNOT_READ_FILE)[\w.]*\] ([^\n{][^\n]*)", str(error))
        if not complaint and (only_files or not isinstance(error, PySparkException)):
            raise
        text = complaint[2] if complaint else re.sub(r"^\[[\w.]+\] ", "", gist(error))
        raise _blame(f"{cause}: {text.partition(' SQLSTATE')[0].strip().rstrip('.')}. {remedy}") from None


def _blame(message: str) -> FreshrankError:
    """Spark does not tell a broken file from a server that was away, so with a server it is worth another try."""
    if re.search(r"\b(hdfs|s3a?)://", message):
        return FreshrankError(f"{message} If it is sound, check its server.")
    return InputError(message)
