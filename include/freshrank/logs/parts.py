"""A part is what one task reads of one file: its used columns, named as the spec names them."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.errors import InputError
from freshrank.logs.binary_files import AvroFile, OrcFile, ParquetFile
from freshrank.logs.column_types import conformed, plain
from freshrank.logs.csv_files import CsvFile
from freshrank.logs.faults import whole
from freshrank.logs.files import FAULT, LINE, LogFile, Split, UnfitFileError, Wanted, gathered, naming, share_of_a_read
from freshrank.logs.ids import ENCODED, relisted
from freshrank.logs.json_files import JsonFile
from freshrank.logs.listing import DataFile, Listing, Names
from freshrank.logs.text_files import Text
from freshrank.spec.limits import COLUMNS, NESTING
from freshrank.spec.logs import Table
from freshrank.spec.names import respelt
from freshrank.storage.location import Location, locate

# A row's position in its file, or in its split of a text file.
POSITION = "__position"
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_BY_NAME = {"tsv": "csv", "ndjson": "jsonl"} | {kind: kind for kind in ("parquet", "csv", "jsonl", "orc", "avro")}
_BY_START = {b"PAR1": "parquet", b"Obj\x01": "avro"}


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


def parts_of(table: Table, listing: Listing, file: Location, wanted: Wanted) -> list[Part]:
    """Open one file of a listing. A file without columns, as an empty frame leaves, has no parts."""
    if listing.table:
        entry, names = listing.entries[file], listing.table.names
    elif table.format in ("delta", "iceberg"):
        folder = "_delta_log" if table.format == "delta" else "metadata"
        raise InputError(
            f"{listing.path} is not a {table.format} table: it has no {folder}. Check the path, or `format`."
        )
    else:
        kind = table.format or format_of(file, table.encoding)
        entry, names = DataFile(listing.entries[file].size, 0, kind, _partition(file, table.path)), None
    opened = open_file(file, entry.format, table, wanted)
    if not opened.schema:
        return []
    fields = tuple(_renamed(stored, names) for stored in opened.schema) if names is not None else None
    with naming(file, entry.format):
        constants = tuple((name, value.type, value) for name, value in entry.constants.items())
        schema, sources, others, encoded = _columns(opened.schema.remove_metadata(), fields, constants, wanted)
        splits = [Split()] if wanted.rows else opened.splits(entry.size)
    opened = replace(opened, schema=schema, encoded=encoded)
    name, size = quote("/".join(file.parts[listing.depth :]) or file.name), entry.size // len(splits)
    return [Part(opened, entry.format, name, size, split, sources, others, entry.deleted) for split in splits]


def format_of(file: Location, encoding: str | None = None) -> str:
    """Return the file's format, going by its extension or, failing that, by its first bytes."""
    for suffix in reversed(Path(file.name.lower()).suffixes):
        if suffix[1:] in _BY_NAME:
            return _BY_NAME[suffix[1:]]
    with naming(file, "logs"):
        with file.open("rb") as content:
            start = content.read(64)
        if start[:4] in _BY_START or (start.startswith(b"ORC") and b"\0" in start):
            return _BY_START.get(start[:4], "orc")
        first = Text.of(file, encoding).head().lstrip().partition("\n")[0]
    if "\0" in first:
        raise InputError(
            f"{file} is not Parquet, ORC, Avro, CSV or JSON lines. Convert it, or leave it out of the path."
        )
    return "jsonl" if first == "[" or first.startswith(("{", "[{")) else "csv"


def open_file(file: Location, kind: str, table: Table, wanted: Wanted) -> LogFile:
    with naming(file, kind):
        if kind not in ("csv", "jsonl"):
            return OrcFile.of(file) if kind == "orc" else AvroFile.of(file) if kind == "avro" else ParquetFile.of(file)
        if (text := Text.of(file, table.encoding)).is_doubtful:
            raise InputError(
                f"{file} is not in UTF-8, UTF-16 or Windows Latin-1. Name its encoding in `encoding` "
                f"(logs.encoding, for the logs); it may be {text.encoding}."
            )
        return CsvFile.of(text, table, wanted.names) if kind == "csv" else JsonFile.of(text, wanted)


def column_names(parts: Iterable[Part]) -> list[str]:
    return list(dict.fromkeys(name for part in parts for name in (*part.sources, *part.others)))


def stored_types(parts: Collection[Part], name: str) -> list[pa.DataType]:
    return [part.sources[name].type for part in parts if name in part.sources]


def _partition(file: Location, path: str) -> dict[str, pa.Scalar]:
    """Return the columns that folders such as `country=FR` stand for, other than those that the path fixes."""
    fixed = list(takewhile(lambda step: not re.search(r"[*?\[{]", step), locate(path).parts))
    pairs = (folder.partition("=") for folder in file.parts[len(fixed) : -1])
    return {
        unquote(name): pa.scalar(None if value == _NULL_PARTITION else unquote(value), pa.string())
        for name, equals, value in pairs
        if name and equals
    }


@lru_cache(256)
def _columns(
    schema: pa.Schema,
    fields: tuple[pa.Field | None, ...] | None,
    constants: tuple[tuple[str, pa.DataType, pa.Scalar], ...],
    wanted: Wanted,
) -> tuple[pa.Schema, dict[str, FileColumn], list[str], set[str]]:
    """Return the schema, the wanted columns, the other names, and the stored columns that may be ENCODED.

    Files that are alike share the result, so that thousands of them are quick to open and small to send.
    """
    tops = dict[str, FileColumn]()
    for stored, field in zip(schema.names, fields or schema, strict=True):
        if field and field.name in tops:
            raise UnfitFileError(f"has two columns that are called {field.name!r}. Rename one.")
        tops |= {field.name: FileColumn(plain(field.type), stored, renamed=field.type)} if field else {}
    below = dict(pair for name, source in tops.items() for pair in _nested(name, source))
    sources = {name: FileColumn(kind, constant=value) for name, kind, value in constants} | tops | below | tops
    if len(sources) > COLUMNS:
        raise UnfitFileError(f"has {len(sources):,} columns, and {COLUMNS:,} is the most. Keep keys out of names.")
    spelt = dict(zip(respelt(list(sources), wanted.names), sources.values(), strict=True))
    used = {name: source for name, source in spelt.items() if wanted.every or name in wanted.names}
    ids = (source for name, source in used.items() if name in wanted.ids and not source.steps)
    encoded = {source.stored for source in ids if source.stored and _is_text(source.renamed)}
    return schema, used, [name for name in spelt if name not in used], encoded


def _is_text(kind: pa.DataType) -> bool:
    return (kind.value_type if pa.types.is_dictionary(kind) else kind) in (pa.string(), pa.large_string())


def _nested(name: str, source: FileColumn) -> Iterator[tuple[str, FileColumn]]:
    """Yield a column `a.b` for each field of a structure, and a list `a.b` for each field of a list of them."""
    if len(source.steps) >= NESTING:
        raise UnfitFileError(f"nests more than {NESTING} deep, at {name:.60}. Flatten it.")
    listed = pa.types.is_list(source.type)
    inner = source.type.value_type if listed else source.type
    for at, field in enumerate(inner if pa.types.is_struct(inner) else ()):
        if not (listed and pa.types.is_list(field.type)):
            child = replace(source, type=pa.list_(field.type) if listed else field.type, steps=(*source.steps, at))
            yield f"{name}.{field.name}", child
            yield from _nested(f"{name}.{field.name}", child)


def _renamed(stored: pa.Field, names: Names) -> pa.Field | None:
    """Return a stored field under its table's names, or None if the table has dropped it."""
    number = (stored.metadata or {}).get(b"PARQUET:field_id") or (stored.metadata or {}).get(b"iceberg.id")
    by_id = number is not None and any(isinstance(key, int) for key in names)
    entry = names.get(int(number or 0) if by_id else stored.name)
    return entry and pa.field(entry[0], _renamed_type(stored.type, entry[1]))


def _renamed_type(kind: pa.DataType, names: Names) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct(_renamed(f, names) or pa.field(f"__dropped_{at}", f.type) for at, f in enumerate(kind))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(_renamed_type(kind.value_type, names))
    return pa.map_(kind.key_type, _renamed_type(kind.item_type, names)) if pa.types.is_map(kind) else kind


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
