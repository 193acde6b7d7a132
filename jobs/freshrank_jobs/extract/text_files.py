"""Reads CSV and JSON lines as text columns. Tasks use freshrank's reader, which accepts more than Spark's."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, LongType, StringType, StructField, StructType

from freshrank.errors import InputError
from freshrank.logs.separated import Layout, rows
from freshrank.logs.sources import Listing
from freshrank.logs.text import TextFile
from freshrank.spec.logs import Table
from freshrank.storage.location import Location
from freshrank_jobs.extract.frames import BLOCK, MALFORMED, PATH, POSITION, as_url, column, no_text

SPLIT_BYTES = 32 << 20
VALUES_A_BATCH = 200_000
FILES_AT_ONCE = 16
_LINE = "line"


@dataclass(frozen=True)
class _Split:
    file: TextFile
    layout: Layout | None  # None for whole lines
    start: int
    stop: int | None


def layout_of(file: TextFile, table: Table, wanted: Collection[str]) -> Layout:
    head = file.head()
    try:
        return Layout.of(head, table.delimiter, table.columns, wanted)
    except InputError as error:
        raise InputError(f"Cannot read {file.location}: {error}. Check `delimiter`.") from None


def read_csv(
    spark: SparkSession, table: Table, listing: Listing, wanted: Collection[str], every: bool
) -> tuple[DataFrame, list[list[str]]]:
    """Return the rows and each file's header. Unless `every` is set, unwanted columns are left empty."""

    def opened(location: Location) -> tuple[TextFile, Layout]:
        return (file := TextFile.of(location, table.encoding)), layout_of(file, table, wanted)

    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        files = list(pool.map(opened, listing.files))
    headers, needed = [layout.names for _, layout in files if layout.names], set(wanted)
    names = list(dict.fromkeys(chain.from_iterable(headers)))
    read = [name for name in names if every or name in needed]
    frame = _frame(spark, [split for pair in files for split in _splits(*pair, listing)], read)
    values = {name: sql.col(f"c{at}") for at, name in enumerate(read)}
    return frame.select(
        *(values.get(name, no_text()).alias(name) for name in names), MALFORMED, PATH, BLOCK, POSITION
    ), headers


def read_json(spark: SparkSession, table: Table, listing: Listing) -> DataFrame:
    """Read JSON lines with numbers as text, so that no id loses a digit because another row has a float."""
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        files = list(pool.map(partial(TextFile.of, encoding=table.encoding), listing.files))
    lines = _frame(spark, [split for file in files for split in _splits(file, None, listing)], [_LINE])
    options = {"primitivesAsString": "true", "columnNameOfCorruptRecord": MALFORMED}
    fields = [
        field for field in spark.read.options(**options).json(lines.select("c0")).schema if field.name != MALFORMED
    ]
    if not fields:
        raise InputError(f"Found no columns in {listing.files[0]}, read as jsonl. Check `format`.")
    parsed = sql.from_json("c0", StructType([*fields, StructField(MALFORMED, StringType())]), options)
    # Without a generator, Spark would parse each line again for every column that a filter names.
    return lines.select(sql.inline(sql.array(parsed)), PATH, BLOCK, POSITION)


def with_plain_numbers(frame: DataFrame, wanted: Collection[str]) -> DataFrame:
    """Undo the JSON reader's rewriting of 12345678.0 as 1.2345678E7, which is another id, and its quoted NaN."""

    def plain(text: Column) -> Column:
        is_whole = text.contains("E") & text.rlike(r"\A-?\d\.\d+E\d\d?\z") & (text.cast("double") % 1 == 0)
        whole = sql.when(is_whole, text.cast("decimal(38,0)").cast("string"))
        infinite = text.isin('"Infinity"', '"-Infinity"')
        return whole.when(infinite, sql.btrim(text, sql.lit('"'))).when(text != '"NaN"', text)

    kinds = {field.name: field.dataType for field in frame.schema if field.name in wanted}
    singles = {name: plain(column(name)) for name, kind in kinds.items() if kind == StringType()}
    lists = {
        name: sql.transform(column(name), plain) for name, kind in kinds.items() if kind == ArrayType(StringType())
    }
    return frame.withColumns(singles | lists)


def _splits(file: TextFile, layout: Layout | None, listing: Listing) -> list[_Split]:
    size = listing.sizes[file.location]
    if size <= SPLIT_BYTES or not file.can_be_split or (layout and layout.has_line_breaks):
        return [_Split(file, layout, 0, None)]
    return [_Split(file, layout, start, min(start + SPLIT_BYTES, size)) for start in range(0, size, SPLIT_BYTES)]


def _frame(spark: SparkSession, splits: Sequence[_Split], names: list[str]) -> DataFrame:
    """Read the splits into columns c0, c1 and so on. A task has one split, so positions are stable."""
    texts = [*(f"c{at}" for at in range(len(names))), MALFORMED, PATH]
    schema = StructType(
        [
            *(StructField(name, StringType()) for name in texts),
            *(StructField(name, LongType()) for name in (BLOCK, POSITION)),
        ]
    )

    def read(tasks: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for number in (number for batch in tasks for number in batch["id"].to_pylist()):
            yield from (pa.record_batch(columns, schema.names) for columns in _batches(splits[number], names))

    return spark.range(0, len(splits), 1, len(splits)).mapInArrow(read, schema)


def _batches(split: _Split, names: list[str]) -> Iterator[list[pa.Array]]:
    layout, lines = split.layout, split.file.lines(split.start, split.stop)
    own = layout.names if layout else [_LINE]
    found: Iterator[list[str] | str] = ([line] for line in lines if line.strip())
    if layout:
        found = rows(islice(lines, 0 if split.start else layout.skipped_lines, None), layout.separator, len(own))
    places, done, blank = {name: at for at, name in enumerate(own)}, 0, [""] * len(own)
    while batch := list(islice(found, max(VALUES_A_BATCH // max(len(own), 20), 1))):
        count = len(batch)
        cells = pa.array(
            chain.from_iterable(blank if isinstance(row, str) else row for row in batch),
            pa.string(),
            size=count * len(own),
        )
        cells, starts = pc.if_else(pc.equal(cells, ""), None, cells), np.arange(count) * len(own)
        yield [
            *(cells.take(starts + places[name]) if name in places else pa.nulls(count, pa.string()) for name in names),
            pa.array([row if isinstance(row, str) else None for row in batch], pa.string()),
            pa.repeat(as_url(split.file.location), count),
            pa.repeat(split.start, count),
            pa.array(np.arange(done, done + count)),
        ]
        done += count
