"""A part is what one task reads of one file: its used columns, named as the spec names them.

Parquet is read here. `formats.py` opens a file of any format as parts.
"""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from freshrank.errors import InputError, error_summary
from freshrank.logs.arrays import ENCODED, FAULT, LINE, POSITION, gathered, relisted, share_of_a_read, whole
from freshrank.logs.listing import read_error
from freshrank.logs.values import conformed, plain
from freshrank.spec import Spec
from freshrank.spec.common import mentioned
from freshrank.storage.location import Location, Remote

SPLIT_BYTES = 32 << 20
PARQUET_VALUES_A_READ = 24_000_000


class Split(NamedTuple):
    """A piece of a file that one task reads. Its rows' positions depend on the file alone."""

    block: int = 0  # names it within the file
    start: int = 0  # a byte of text, or a row group
    stop: int | None = None
    first_row: int = 0


@dataclass(frozen=True)
class LogFile(ABC):
    location: Location
    schema: pa.Schema
    encoded: Collection[str] = field(default=(), kw_only=True)  # the text columns that may be read as dictionaries
    most_rows: int = field(default=1 << 20, kw_only=True)  # of one table, where the format allows a choice

    def splits(self, size: int) -> list[Split]:
        return [Split()]

    @abstractmethod
    def read(self, columns: Sequence[str], split: Split) -> Iterator[pa.Table]:
        """Yield these columns, of which there is at least one. Text formats add FAULT and LINE where they need to."""


@dataclass(frozen=True)
class ParquetFile(LogFile):
    row_groups: list[tuple[int, int]]  # the middle byte and the rows of each

    @classmethod
    def of(cls, location: Location) -> Self:
        with opened_parquet(location) as file:
            schema, footer = file.schema_arrow, file.metadata
            groups = [footer.row_group(at) for at in range(file.num_row_groups if schema else 0)]
            # Spark and Hive write instants as INT96, which Arrow takes for local times.
            if pa.timestamp("us") in schema.types:
                instants = {column.path for column in file.schema if column.physical_type == "INT96"}
                schema = pa.schema(f.with_type(pa.timestamp("us", "UTC")) if f.name in instants else f for f in schema)
            return cls(location, schema, [(_middle(group), group.num_rows) for group in groups])

    def splits(self, size: int) -> list[Split]:
        firsts = list(accumulate((rows for _, rows in self.row_groups), initial=0))
        runs = groupby(range(len(self.row_groups)), lambda at: self.row_groups[at][0] // SPLIT_BYTES)
        blocks = ((number * SPLIT_BYTES, list(run)) for number, run in runs)
        return [Split(block, run[0], run[-1] + 1, firsts[run[0]]) for block, run in blocks]

    def read(self, columns: Sequence[str], split: Split) -> Iterator[pa.Table]:
        """Each table has the whole dictionary of its row group, so tables are large."""
        encoded = [name for name in columns if name in self.encoded]
        schema = pa.schema(pa.field(name, ENCODED) if name in encoded else self.schema.field(name) for name in columns)
        with opened_parquet(self.location, encoded) as file:
            for group in range(len(self.row_groups))[split.start : split.stop]:
                rows = min(_rows_a_read(file.metadata.row_group(group), columns), self.most_rows)
                for batch in file.iter_batches(rows, [group], list(columns), use_threads=False):
                    table = pa.Table.from_batches([batch.select(columns)])
                    yield table if table.schema == schema else table.cast(schema)


def opened_parquet(file: Location, encoded: Sequence[str] = ()) -> pq.ParquetFile:
    # On a server, each read is a round trip.
    source, buffer = (file, 1 << 16) if isinstance(file, Path) else (file.open("rb"), 1 << 20)
    return pq.ParquetFile(
        source, read_dictionary=encoded, buffer_size=buffer, pre_buffer=False, coerce_int96_timestamp_unit="us"
    )


def _rows_a_read(group: pq.RowGroupMetaData, columns: Sequence[str]) -> int:
    """A list's item counts as four values, and so do 64 bytes of text."""
    chunks = map(group.column, range(group.num_columns))
    used = [chunk for chunk in chunks if {chunk.path_in_schema, chunk.path_in_schema.partition(".")[0]} & {*columns}]
    values = sum(max(4 * chunk.num_values - 3 * group.num_rows, chunk.total_uncompressed_size // 16) for chunk in used)
    return int(PARQUET_VALUES_A_READ // max(values / max(group.num_rows, 1), 48)) + 1


def _middle(group: pq.RowGroupMetaData) -> int:
    chunks = [group.column(at) for at in range(group.num_columns)]
    start = chunks[0].dictionary_page_offset or chunks[0].data_page_offset
    return int(start + sum(chunk.total_compressed_size for chunk in chunks) // 2)


@dataclass(frozen=True)
class FileColumn:
    """Says where a column is in a file: a stored column or a field below one, or the file's partition."""

    type: pa.DataType
    stored: str | None = None
    steps: tuple[int, ...] = ()  # the numbers of the nested fields that lead to it
    renamed: pa.DataType | None = None  # the stored column's type, with the names that its table now gives its fields
    constant: pa.Scalar | None = None


@dataclass(frozen=True)
class Part:
    file: LogFile
    format: str
    name: str  # the file's path below the logs' own, so that moving the logs changes nothing
    size: int
    split: Split
    sources: Mapping[str, FileColumn]  # of the wanted columns
    others: list[str]  # the names of the remaining ones
    deleted: pa.Array | None  # the positions of rows that the file's table no longer has

    def read(self, columns: Iterable[str]) -> Iterator[pa.Table]:
        """Yield POSITION and these columns, in plain types or ENCODED, with nulls for those that the file lacks."""
        sources = {name: self.sources.get(name) or FileColumn(pa.null()) for name in columns}
        stored = list(dict.fromkeys(source.stored for source in sources.values() if source.stored is not None))
        first = self.split.first_row
        with naming(self.file.location, self.format):
            for tables in gathered(self.file.read(stored or self.file.schema.names[:1], self.split), share_of_a_read):
                rows = pa.concat_tables(tables, promote_options="default")
                values = {name: _values(rows, source) for name, source in sources.items()}
                values |= {name: rows[name] for name in (FAULT, LINE) if name in rows.schema.names}
                table = pa.table(values | {POSITION: np.arange(first, first := first + len(rows))})
                if self.deleted is not None:
                    table = table.filter(pc.invert(pc.is_in(table[POSITION], self.deleted)))
                if len(table):
                    yield table


def _values(rows: pa.Table, source: FileColumn) -> pa.Array:
    if source.stored is None:
        return pa.nulls(len(rows)) if source.constant is None else pa.repeat(source.constant, len(rows))
    values = whole(rows[source.stored])
    if not source.steps and (values.type == ENCODED or values.type == source.type):
        return values
    values = values if values.type == source.renamed else values.view(source.renamed)
    values = conformed(values, plain(values.type))
    for step in source.steps:
        listed = pa.types.is_list(values.type)
        values = relisted(values, pc.struct_field(values.flatten(), step)) if listed else pc.struct_field(values, step)
    return values


def column_names(parts: Iterable[Part]) -> list[str]:
    return list(dict.fromkeys(name for part in parts for name in (*part.sources, *part.others)))


def stored_types(parts: Collection[Part], name: str) -> list[pa.DataType]:
    return [part.sources[name].type for part in parts if name in part.sources]


class UnfitFileError(Exception):
    """A file is sound, but cannot serve as logs. The message follows the file's name."""


@contextmanager
def naming(file: Location, kind: str) -> Iterator[None]:
    """Turn a library's error into one that names the file."""
    try:
        yield
    except UnfitFileError as error:
        raise InputError(f"{file} {error}") from None
    except UnicodeError as error:
        raise InputError(f"{file} is not in its encoding: {error_summary(error)}. Correct `encoding`.") from None
    except (pa.ArrowException, OSError, RuntimeError, ValueError, EOFError, IndexError, zlib.error) as error:
        cause = error_summary(error).rstrip(".")
        message = f"Cannot read {file} as {kind}: {cause}. Check `format`, and that the file is whole."
        raise read_error(message, isinstance(file, Remote)) from None


@dataclass(frozen=True, eq=False)
class Wanted:
    """The columns that a reader is asked for."""

    names: Collection[str]  # as the spec spells them; many words of an expression will be no column
    lists: Collection[str] = ()  # those that the spec uses as lists
    every: bool = False  # the other columns too
    rows: int | None = None  # set if only about this many first rows of a file will be read
    outcomes: Collection[str] = ()  # those of `names` that the labels are made of
    ids: Collection[str] = ()  # those that are categorical features, whose text may stay dictionary-encoded

    @classmethod
    def of(cls, spec: Spec, rows: int | None = None) -> "Wanted":
        expand = spec.logs.expand
        lists = [*spec.features.multi, *spec.features.vectors, *([expand.shown, expand.clicked] if expand else [])]
        outcomes = mentioned(text for source in spec.labels.values() for text in spec.logs.definition(source))
        return cls(spec.mentioned_columns, lists, rows=rows, outcomes=outcomes, ids=spec.features.categorical)
