"""Reads files as DataFrames and joins them, for extraction, `predict`, `init` and `check`."""

import logging
from collections.abc import Collection, Iterator, Sequence
from functools import partial, reduce

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, DataType, MapType, StructType

from freshrank.errors import InputError
from freshrank.logs.formats import format_of
from freshrank.logs.sources import Listing, list_files
from freshrank.spec.limits import COLUMNS, NESTING
from freshrank.spec.logs import Join, Logs, Table
from freshrank.spec.names import respelt
from freshrank_jobs.extract import text_files
from freshrank_jobs.extract.frames import (
    BOOKKEEPING,
    FAULT,
    MALFORMED,
    as_text,
    column,
    no_text,
    own_columns,
    require,
    translate_errors,
)
from freshrank_jobs.extract.parquet_files import read_parquet

log = logging.getLogger("freshrank")
BROADCAST_BYTES = 10 << 20


def configure(spark: SparkSession, logs: Logs) -> None:
    for key, value in {
        "spark.sql.session.timeZone": logs.timezone,
        # A value that cannot be converted becomes null, and its row is counted, where ANSI mode would end the job.
        "spark.sql.ansi.enabled": "false",
        "spark.sql.legacy.timeParserPolicy": "CORRECTED",
        "spark.sql.legacy.parquet.nanosAsLong": "true",
        # A task gets one split, and splits have one size, so that a row's position depends on its own file alone.
        "spark.sql.files.maxPartitionBytes": str(text_files.SPLIT_BYTES),
        "spark.sql.files.openCostInBytes": str(text_files.SPLIT_BYTES),
        "spark.sql.caseSensitive": "true",
    }.items():
        spark.conf.set(key, value)


def kind_of(table: Table, listing: Listing) -> str:
    return table.format or format_of(listing.files[0])


def read(
    spark: SparkSession, table: Table, listing: Listing, wanted: Collection[str], every: bool = False
) -> DataFrame:
    """Read a table, with the bookkeeping columns and with names spelt as in `wanted`.

    Unless `every` is set, columns that are not wanted may be left empty.
    """
    kind = kind_of(table, listing)
    with translate_errors(f"Cannot read {listing.path} as {kind}", "Check `format`, and that the files are whole."):
        if kind == "csv":
            frame, headers = text_files.read_csv(spark, table, listing, wanted, every)
        else:
            found = (
                read_parquet(spark, listing.files)
                if kind == "parquet"
                else [text_files.read_json(spark, table, listing)]
            )
            frames = [_flat(each, wanted, listing.path) for each in found]
            frame, headers = _united(frames), [each.columns for each in frames]
    if kind == "jsonl":
        frame = text_files.with_plain_numbers(frame, wanted)
    if lacking := set(wanted).intersection(frame.columns) - set(frame.columns).intersection(*headers):
        log.warning(
            "Some files of %s lack %s, which is read as missing there", listing.path, ", ".join(sorted(lacking))
        )
    return frame.withColumn(FAULT, no_text())


def _flat(frame: DataFrame, wanted: Collection[str], where: str) -> DataFrame:
    """Add a column `a.b` for each field of a structure, and a list `a.b` for each field of a list of them."""

    def fields(name: str, value: Column, kind: DataType, depth: int) -> Iterator[tuple[str, Column]]:
        if depth > NESTING:
            raise InputError(f"{where} nests more than {NESTING} deep, at {name:.60}. Flatten it.")
        yield name, value
        inner = kind.elementType if isinstance(kind, ArrayType) else kind
        for field in inner.fields if isinstance(inner, StructType) else ():
            if not (inner is not kind and isinstance(field.dataType, ArrayType)):
                below = field.dataType if inner is kind else ArrayType(field.dataType)
                yield from fields(f"{name}.{field.name}", value.getField(field.name), below, depth + 1)

    nested = [f for f in frame.schema if isinstance(f.dataType, StructType | ArrayType)]
    added = {name: value for f in nested for name, value in fields(f.name, column(f.name), f.dataType, 1)}
    if added := {name: value for name, value in added.items() if name not in frame.columns}:
        frame = frame.select("*", *(value.alias(name) for name, value in added.items()))
    names = frame.columns
    if len(names) > COLUMNS:
        raise InputError(f"{where} has {len(names):,} columns, and {COLUMNS:,} is the most. Keep keys out of names.")
    spelt = [old if old in BOOKKEEPING else new for old, new in zip(names, respelt(names, wanted), strict=True)]
    return frame if spelt == names else frame.toDF(*spelt)


def _united(frames: Sequence[DataFrame]) -> DataFrame:
    """Concatenate the frames. A column whose type differs between them is read as text."""
    if len(frames) == 1:
        return frames[0]
    kinds: dict[str, set[str]] = {}
    for field in (field for frame in frames for field in frame.schema):
        kinds.setdefault(field.name, set()).add(field.dataType.simpleString())

    def alike(frame: DataFrame, name: str) -> Column:
        if len(kinds[name]) == 1:
            return column(name)
        if all(kind.startswith("array<") and kind.count("<") == 1 for kind in kinds[name]):
            return column(name).cast("array<string>")
        whole = isinstance(frame.schema[name].dataType, StructType | MapType | ArrayType)
        return sql.to_json(column(name)) if whole else as_text(frame, name)

    made_alike = (frame.select(*(alike(frame, name).alias(name) for name in frame.columns)) for frame in frames)
    return reduce(partial(DataFrame.unionByName, allowMissingColumns=True), made_alike)


def keeps_order(lookup: Listing) -> bool:
    """Say whether a table is small enough to broadcast, in which case joining it keeps the logged rows' order."""
    return lookup.size <= BROADCAST_BYTES


def read_lookup(spark: SparkSession, join: Join, wanted: Collection[str]) -> DataFrame:
    """Read a table to join, and check that the join will neither multiply rows nor lose values silently."""
    listing = list_files(join.path)
    if not listing.files:
        raise InputError(f"No data file is at {join.path}. Check that path in logs.joins.")
    frame = read(spark, join, listing, wanted)
    require(frame, [join.key], join.path)
    key = as_text(frame, join.key).alias("key")
    tally = frame.groupBy(key).agg(sql.count("*").alias("rows"), sql.max(MALFORMED).alias("line"))
    repeated = (sql.col("rows") > 1) & sql.col("key").isNotNull()
    with translate_errors(f"Cannot read {join.path}", "Check that the files are whole."):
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
    """Add the columns that `frame` lacks. Keys match as text, so 42 in one format finds "42" in another."""
    require(frame, [key], where)
    added = [column(name) for name in own_columns(lookup) if name not in frame.columns]
    right = lookup.select(as_text(lookup, key).alias("__key"), *added)
    return frame.withColumn("__key", as_text(frame, key)).join(right, "__key", "left").drop("__key")
