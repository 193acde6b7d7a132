"""A part is what one task reads of one file: its used columns, named as the spec names them."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.errors import InputError
from freshrank.logs import text
from freshrank.logs.binary_files import AvroFile, OrcFile, ParquetFile
from freshrank.logs.column_types import conformed, plain
from freshrank.logs.csv_files import CsvFile
from freshrank.logs.faults import whole
from freshrank.logs.files import FAULT, LINE, VALUES_A_READ, LogFile, Split, Wanted, naming
from freshrank.logs.ids import ENCODED, relisted
from freshrank.logs.json_files import JsonFile
from freshrank.logs.snapshots import Names, TableFile
from freshrank.logs.sources import Listing
from freshrank.spec.limits import COLUMNS, NESTING
from freshrank.spec.logs import Table
from freshrank.spec.names import respelt
from freshrank.storage.location import Location, locate

# A row's position in its file, or in its split of a text file.
POSITION = "__position"
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Source:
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
    sources: dict[str, Source]  # of the wanted columns
    others: list[str]  # the names of the remaining ones
    deleted: pa.Array | None  # the positions of rows that the file's table no longer has

    def read(self, columns: Iterable[str]) -> Iterator[pa.Table]:
        """Yield POSITION and these columns, in plain types or ENCODED, with nulls for those that the file lacks."""
        sources = {name: self.sources.get(name, Source(pa.null())) for name in columns}
        stored = list(dict.fromkeys(source.stored for source in sources.values() if source.stored))
        first = self.split.first_row
        with naming(self.file.location, self.format):
            for rows in _gathered(self.file.read(stored or self.file.schema.names[:1], self.split)):
                found = {name: _values(rows, source) for name, source in sources.items()}
                found |= {name: rows[name] for name in (FAULT, LINE) if name in rows.column_names}
                table = pa.table(found | {POSITION: np.arange(first, first := first + len(rows))})
                if self.deleted is not None:
                    table = table.filter(pc.invert(pc.is_in(table[POSITION], self.deleted)))
                if len(table):
                    yield table


def file_format(table: Table, listing: Listing, file: Location) -> str:
    if listing.snapshot:
        return listing.snapshot.files[file].format
    if table.format in ("delta", "iceberg"):
        folder = "_delta_log" if table.format == "delta" else "metadata"
        raise InputError(
            f"{listing.path} is not a {table.format} table: it has no {folder}. Check the path, or `format`."
        )
    return table.format or format_of(file, table.encoding)


def parts_of(table: Table, listing: Listing, file: Location, wanted: Wanted) -> list[Part]:
    """Open one file of a listing. A file without columns, as an empty frame leaves, has no parts."""
    opened = open_file(file, kind := file_format(table, listing, file), table, wanted)
    if not opened.schema:
        return []
    entry = (
        listing.snapshot.files[file]
        if listing.snapshot
        else TableFile(listing.sizes[file], 0, kind, _partition(file, table.path))
    )
    sources = {name: Source(value.type, constant=value) for name, value in entry.constants.items()}
    sources |= _stored_sources(opened, listing.snapshot.names if listing.snapshot else None)
    spelt = dict(zip(respelt(list(sources), wanted.names), sources.values(), strict=True))
    used = {name: source for name, source in spelt.items() if wanted.every or name in wanted.names}
    texts = (own.stored for name, own in used.items() if name in wanted.ids and own.renamed == pa.string())
    opened = replace(opened, encoded=set(filter(None, texts)))
    name = quote("/".join(file.parts[listing.depth :]) or file.name)
    part = Part(opened, kind, name, entry.size, Split(), used, [n for n in spelt if n not in used], entry.deleted)
    with naming(file, kind):
        splits = [Split()] if wanted.rows else opened.splits(entry.size)
    return [replace(part, split=split, size=entry.size // len(splits)) for split in splits]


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


def _stored_sources(file: LogFile, names: Names | None) -> dict[str, Source]:
    """Return each stored column, a column `a.b` for each field of a structure, and a list `a.b` for a list of them."""
    tops, below = dict[str, Source](), dict[str, Source]()

    def add_fields(name: str, source: Source) -> None:
        if len(source.steps) >= NESTING:
            raise InputError(f"{file.location} nests more than {NESTING} deep, at {name:.60}. Flatten it.")
        listed = pa.types.is_list(source.type)
        inner = source.type.value_type if listed else source.type
        for at, field in enumerate(inner if pa.types.is_struct(inner) else ()):
            if not (listed and pa.types.is_list(field.type)):
                own = replace(source, type=pa.list_(field.type) if listed else field.type, steps=(*source.steps, at))
                below[f"{name}.{field.name}"] = own
                add_fields(f"{name}.{field.name}", own)

    for stored in file.schema:
        if field := renamed(stored, names):
            if field.name in tops:
                raise InputError(f"{file.location} has two columns that are called {field.name!r}. Rename one.")
            tops[field.name] = Source(plain(field.type), stored.name, renamed=field.type)
            add_fields(field.name, tops[field.name])
    if len(found := tops | below | tops) > COLUMNS:
        raise InputError(
            f"{file.location} has {len(found):,} columns, and {COLUMNS:,} is the most. Keep keys out of names."
        )
    return found


def _values(rows: pa.Table, source: Source) -> pa.Array:
    if source.stored is None:
        return pa.nulls(len(rows)) if source.constant is None else pa.repeat(source.constant, len(rows))
    values = whole(rows[source.stored])
    if values.type == ENCODED and source.renamed == pa.string():
        return values
    values = values if values.type == source.renamed else values.view(source.renamed)
    values = conformed(values, plain(values.type))
    for step in source.steps:
        listed = pa.types.is_list(values.type)
        values = relisted(values, pc.struct_field(values.flatten(), step)) if listed else pc.struct_field(values, step)
    return values


def _gathered(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Concatenate small tables, since each step after reading has a cost for every table."""
    held: list[pa.Table] = []
    for table in tables:
        held.append(table)
        if sum(map(len, held)) * max(table.num_columns, 8) >= VALUES_A_READ:
            yield pa.concat_tables(held, promote_options="default")
            held = []
    if held:
        yield pa.concat_tables(held, promote_options="default")


_BY_NAME = {"tsv": "csv", "ndjson": "jsonl"} | {kind: kind for kind in ("parquet", "csv", "jsonl", "orc", "avro")}
_BY_START = {b"PAR1": "parquet", b"Obj\x01": "avro"}


def format_of(file: Location, encoding: str | None = None) -> str:
    """Return the file's format, going by its extension or, failing that, by its first bytes."""
    for suffix in reversed(Path(file.name.lower()).suffixes):
        if suffix[1:] in _BY_NAME:
            return _BY_NAME[suffix[1:]]
    with naming(file, "logs"):
        with file.open("rb") as content:
            start = content.read(64)
        if start[:4] in _BY_START:
            return _BY_START[start[:4]]
        if start.startswith(b"ORC") and b"\0" in start:
            return "orc"
        first = next(filter(None, map(str.strip, text.head(file, encoding or text.guessed_encoding(file)))), "")
    if "\0" in first:
        raise InputError(
            f"{file} is not Parquet, ORC, Avro, CSV or JSON lines. Convert it, or leave it out of the path."
        )
    return "jsonl" if first == "[" or first.startswith(("{", "[{")) else "csv"


def open_file(file: Location, kind: str, table: Table, wanted: Wanted) -> LogFile:
    with naming(file, kind):
        if kind == "csv":
            return CsvFile.of(file, table, wanted.names)
        if kind == "jsonl":
            return JsonFile.of(file, table.encoding, wanted)
        return OrcFile.of(file) if kind == "orc" else AvroFile.of(file) if kind == "avro" else ParquetFile.of(file)


def renamed(stored: pa.Field, names: Names | None) -> pa.Field | None:
    """Return a stored field under its table's names, or None if the table has dropped it."""
    if names is None:
        return stored
    number = (stored.metadata or {}).get(b"PARQUET:field_id") or (stored.metadata or {}).get(b"iceberg.id")
    by_id = number is not None and any(isinstance(key, int) for key in names)
    found = names.get(int(number or 0) if by_id else stored.name)
    return found and pa.field(found[0], _renamed_type(stored.type, found[1]))


def _renamed_type(kind: pa.DataType, names: Names) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct(renamed(own, names) or pa.field(f"__dropped_{at}", own.type) for at, own in enumerate(kind))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(_renamed_type(kind.value_type, names))
    return pa.map_(kind.key_type, _renamed_type(kind.item_type, names)) if pa.types.is_map(kind) else kind
