"""Operations on Arrow tables and NumPy arrays that every step of extraction shares, and the marks of unusable rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.logs.rejections import Rejection

# FAULT holds the code of the reason for which a row is set aside, and LINE holds a line that could not be parsed.
FAULT, LINE = "__fault", "__line"
# A row's position in its file, or in its split of a text file.
POSITION = "__position"
# Text ids keep this type from their file to their record, so that each distinct one is looked at once.
ENCODED = pa.dictionary(pa.int32(), pa.string())
Mask = NDArray[np.bool_]
# The rows that are unusable, and why.
Problem = tuple[Mask, Rejection]
# Readers yield tables of about this many values.
VALUES_A_READ = 2_000_000
T = TypeVar("T")


def mask(truths: pa.Array) -> Mask:
    """Convert truth values to NumPy, with null as false."""
    return np.asarray(pc.fill_null(truths, False).to_numpy(zero_copy_only=False))


def whole(values: pa.ChunkedArray) -> pa.Array:
    """Return a column as one array. Arrow's own method copies one that already is."""
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def faults_of(rows: pa.Table, problems: Iterable[Problem] = ()) -> pa.Array:
    """Return each row's first reason to be set aside, or null. Reasons that the rows already have come first."""
    faults = rows[FAULT].combine_chunks() if FAULT in rows.column_names else pa.nulls(len(rows), pa.string())
    for unusable, rejection in problems:
        if unusable.any():
            faults = pc.coalesce(faults, pc.if_else(unusable, rejection.code, pa.scalar(None, pa.string())))
    return faults


def with_columns(rows: pa.Table, columns: dict[str, pa.Array]) -> pa.Table:
    return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | columns)


def column_or_nulls(rows: pa.Table, name: str) -> pa.Array:
    """A column that these rows lack is missing in each of them."""
    return whole(rows[name]) if rows.schema.get_field_index(name) >= 0 else pa.nulls(len(rows))


def concatenated(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenate the tables. Ids that are integers in some and text in others become text."""
    if len({table.schema for table in tables}) > 1:
        texts = {f.name: f.type for table in tables for f in table.schema if f.type in (pa.string(), ENCODED)}

        def as_text(table: pa.Table) -> pa.Table:
            names = [f.name for f in table.schema if f.type != texts.get(f.name, f.type)]
            return with_columns(table, {name: table[name].cast(pa.string()).cast(texts[name]) for name in names})

        tables = list(map(as_text, tables))
    return pa.concat_tables(tables, promote_options="permissive")


def relisted(lists: pa.Array, items: pa.Array) -> pa.Array:
    """Return lists of the same lengths, with these items in place of their items."""
    lengths = pc.fill_null(pc.list_value_length(lists), 0).to_numpy()
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), items, mask=lists.is_null())


def in_any_item(lists: pa.Array, marked: Mask) -> Mask:
    """Given a mark for each item of the lists, say which lists have a marked item."""
    has_mark = np.zeros(len(lists), np.bool_)
    if marked.any():
        has_mark[np.repeat(np.arange(len(lists)), pc.fill_null(pc.list_value_length(lists), 0))[marked]] = True
    return has_mark


def integers(table: pa.Table, name: str) -> NDArray[np.int64]:
    return np.asarray(table[name].cast(pa.int64()))


def starts_of_runs(*columns: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Mark the first row, and each that differs from the one before it."""
    starts = np.ones(len(columns[0]), np.bool_)
    starts[1:] = np.any([column[1:] != column[:-1] for column in columns], 0)
    return starts


def runs(values: NDArray[np.number]) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each run of equal values."""
    return pairwise([0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)] if len(values) else [])


def share_of_a_read(rows: pa.Table) -> float:
    return float(len(rows) * max(rows.num_columns, 8) / VALUES_A_READ)


def gathered(items: Iterable[T], size: Callable[[T], float]) -> Iterator[list[T]]:
    """Group items until their sizes add up to one, since each step has a cost for every table, however small."""
    held, total = list[T](), 0.0
    for item in items:
        held.append(item)
        if (total := total + size(item)) >= 1:
            yield held
            held, total = [], 0
    if held:
        yield held
