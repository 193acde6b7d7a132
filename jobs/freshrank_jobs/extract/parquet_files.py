"""Reads Parquet files with Spark, or with Arrow where Spark lacks the codec."""

import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from freshrank.errors import error_summary
from freshrank.storage.location import Location, Remote
from freshrank_jobs.extract.frames import BLOCK, MALFORMED, PATH, POSITION, as_url, no_text, read_error
from freshrank_jobs.extract.text_files import FILES_AT_ONCE, VALUES_A_BATCH


def parquet_file(file: Location) -> pq.ParquetFile:
    if isinstance(file, Path):
        return pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
    return pq.ParquetFile(file.open("rb"), buffer_size=1 << 20, pre_buffer=False)  # Each read is a round trip.


@contextmanager
def naming(file: Location) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, RuntimeError, StopIteration) as error:
        cause = error_summary(error).rstrip(".")
        message = f"Cannot read {file} as parquet: {cause}. Check `format`, and that the file is whole."
        raise read_error(message, isinstance(file, Remote)) from None


def read_parquet(spark: SparkSession, files: list[Location]) -> list[DataFrame]:
    """Return a frame for each schema among the files, since Spark would read them all with the first one's."""
    alike = _grouped(files)
    frames = (
        _by_arrow(spark, own, schema) if brotli else _by_spark(spark, own) for (schema, brotli), own in alike.items()
    )
    return [frame.withColumn(MALFORMED, no_text()) for frame in frames]


def common_schema(files: list[Location]) -> list[pa.Field]:
    """Return the columns that every file has, under one name and in one type."""
    first, *others = (schema for schema, _ in _grouped(files))
    return [field for field in first if all(field in list(other) for other in others)]


def _grouped(files: list[Location]) -> dict[tuple[pa.Schema, bool], list[Location]]:
    """Group the files by their schema, and by whether they are compressed with Brotli."""
    alike = defaultdict(list)
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        for file, footer in zip(files, pool.map(_footer, files), strict=True):
            alike[footer].append(file)
    return alike


def _footer(file: Location) -> tuple[pa.Schema, bool]:
    with naming(file), parquet_file(file) as opened:
        first = opened.metadata.row_group(0) if opened.num_row_groups else None
        codecs = {first.column(at).compression for at in range(first.num_columns)} if first else set()
        return opened.schema_arrow.remove_metadata(), "BROTLI" in codecs


def _by_spark(spark: SparkSession, files: list[Location]) -> DataFrame:
    # Hadoop calls S3 s3a, and takes unescaped brackets and stars for a glob.
    urls = (f"file://{file}" if isinstance(file, Path) else re.sub("^s3:", "s3a:", str(file)) for file in files)
    paths = [re.sub(r"([\[\]{}*?\\])", r"\\\1", url) for url in urls]
    places = {PATH: "file_path", BLOCK: "file_block_start", POSITION: "row_index"}
    return spark.read.parquet(*paths).withColumns({name: sql.col(f"_metadata.{own}") for name, own in places.items()})


def _by_arrow(spark: SparkSession, files: list[Location], stored: pa.Schema) -> DataFrame:
    places = [(PATH, pa.string()), (BLOCK, pa.int64()), (POSITION, pa.int64())]
    schema = from_arrow_schema(
        pa.schema([*((f.name, _plain(f.type)) for f in stored), *places]), prefer_timestamp_ntz=True
    )
    carried = to_arrow_schema(schema, timezone="UTC")

    def read(tasks: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for file in (files[number] for batch in tasks for number in batch["id"].to_pylist()):
            done = 0
            with naming(file):
                for batch in parquet_file(file).iter_batches(max(VALUES_A_BATCH // len(stored), 1)):
                    place = pa.repeat(as_url(file), len(batch)), pa.repeat(0, len(batch)), np.arange(len(batch)) + done
                    yield pa.record_batch([*batch.columns, *place], carried.names).cast(carried, safe=False)
                    done += len(batch)

    return spark.range(0, len(files), 1, len(files)).mapInArrow(read, schema)


def _plain(kind: pa.DataType) -> pa.DataType:
    """Return the nearest Arrow type that Spark supports."""
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if pa.types.is_unsigned_integer(kind):
        return pa.decimal128(20) if kind == pa.uint64() else pa.int64()
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_plain(kind.value_type))
    return pa.string() if kind in (pa.null(), pa.string_view()) else kind
