"""Opens a file as parts: finds its format and the columns that the spec names. Also reads ORC and Avro."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote
from uuid import UUID

import fastavro
import pyarrow as pa
from pyarrow import orc

from freshrank.errors import InputError
from freshrank.logs.arrays import VALUES_A_READ
from freshrank.logs.csv_files import CsvFile
from freshrank.logs.json_files import JsonFile
from freshrank.logs.listing import DataFile, Listing, Names
from freshrank.logs.parts import FileColumn, LogFile, ParquetFile, Part, Split, UnfitFileError, Wanted, naming
from freshrank.logs.text_files import Text
from freshrank.logs.values import plain
from freshrank.spec.common import COLUMNS, NESTING, respelt
from freshrank.spec.logs import Table
from freshrank.storage.location import Location, locate

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_BY_NAME = {"tsv": "csv", "ndjson": "jsonl"} | {kind: kind for kind in ("parquet", "csv", "jsonl", "orc", "avro")}
_BY_START = {b"PAR1": "parquet", b"Obj\x01": "avro"}
_AVRO_TYPES = {
    **dict.fromkeys(("int", "long"), pa.int64()),
    **dict.fromkeys(("string", "enum", "uuid"), pa.string()),
    **dict.fromkeys(("bytes", "fixed"), pa.binary()),
    **dict.fromkeys(("timestamp-millis", "timestamp-micros"), pa.timestamp("us", "UTC")),
    **dict.fromkeys(("local-timestamp-millis", "local-timestamp-micros"), pa.timestamp("us")),
    **dict.fromkeys(("time-millis", "time-micros"), pa.time64("us")),
    "null": pa.null(),
    "boolean": pa.bool_(),
    "float": pa.float32(),
    "double": pa.float64(),
    "date": pa.date32(),
}


def parts_of(table: Table, listing: Listing, file: Location, wanted: Wanted) -> list[Part]:
    """Open one file of a listing. A file without columns, as an empty frame leaves, has no parts."""
    if listing.table:
        entry, names = listing.entries[file], listing.table.names
    elif table.format in ("delta", "iceberg"):
        folder = "_delta_log" if table.format == "delta" else "metadata"
        problem = f"{listing.path} is not a {table.format} table: it has no {folder}."
        raise InputError(f"{problem} Check the path, or `format`.")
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


@dataclass(frozen=True)
class OrcFile(LogFile):
    @classmethod
    def of(cls, location: Location) -> Self:
        with location.open("rb") as content:
            file = orc.ORCFile(content)
            # Spark marks its columns with their types, and stores instants in ORC's type for local times.
            marks = ((f, (f.metadata or {}).get(b"spark.sql.catalyst.type")) for f in file.schema)
            fields = (f.with_type(pa.timestamp("ns", "UTC")) if mark == b"timestamp" else f for f, mark in marks)
            return cls(location, pa.schema(fields))

    def read(self, columns: Sequence[str], split: Split) -> Iterator[pa.Table]:
        # Columns are given by number, since a name with a dot would be taken for a nested field.
        numbers, schema = sorted(map(self.schema.get_field_index, columns)), pa.schema(map(self.schema.field, columns))
        with self.location.open("rb") as content:
            file = orc.ORCFile(content)
            for stripe in range(file.nstripes):
                yield pa.table(file.read_stripe(stripe, numbers)).select(columns).cast(schema)


@dataclass(frozen=True)
class AvroFile(LogFile):
    @classmethod
    def of(cls, location: Location) -> Self:
        with location.open("rb") as content:
            kind = _avro_type(fastavro.reader(content).writer_schema, {})
        if not pa.types.is_struct(kind):
            raise ValueError("its rows are not records")
        return cls(location, pa.schema(kind))

    def read(self, columns: Sequence[str], split: Split) -> Iterator[pa.Table]:
        with self.location.open("rb") as content:
            records: Iterator[Any] = fastavro.reader(content)
            while batch := list(islice(records, max(VALUES_A_READ // 10 // len(self.schema), 1))):
                yield pa.table({name: self._column(name, [record[name] for record in batch]) for name in columns})

    def _column(self, name: str, values: list[Any]) -> pa.Array:
        kind = self.schema.field(name).type
        return pa.array([_with_text(value, kind) for value in values] if "string" in str(kind) else values, kind)


def _with_text(value: Any, kind: pa.DataType) -> Any:
    """Write out the UUIDs and the members of unions, which have text as their type."""
    if value is None or type(value) is str:
        return value
    if isinstance(kind, pa.StructType):
        return {field.name: _with_text(value[field.name], field.type) for field in kind}
    if isinstance(kind, pa.MapType):
        return {key: _with_text(item, kind.item_type) for key, item in value.items()}
    if isinstance(kind, pa.ListType):
        return [_with_text(item, kind.value_type) for item in value]
    is_uuid = type(value) is bytes and len(value) == 16
    return value if kind != pa.string() else str(UUID(bytes=value) if is_uuid else value)


def _avro_type(kind: Any, named: dict[str, pa.DataType]) -> pa.DataType:
    """Return the Arrow type for an Avro schema. A union of several types is read as text."""
    if isinstance(kind, list):
        others = {_avro_type(member, named) for member in kind} - {pa.null()}
        return others.pop() if len(others) == 1 else pa.string()
    if isinstance(kind, str):
        return _AVRO_TYPES.get(kind) or named.get(kind, pa.string())
    match kind.get("logicalType"), kind["type"]:
        case "decimal", _:
            arrow = pa.decimal128(kind["precision"], kind.get("scale", 0))
        case _, "array":
            arrow = pa.list_(_avro_type(kind["items"], named))
        case _, "map":
            arrow = pa.map_(pa.string(), _avro_type(kind["values"], named))
        case _, "record":
            arrow = pa.struct([(field["name"], _avro_type(field["type"], named)) for field in kind["fields"]])
        case logical, stored:
            arrow = _AVRO_TYPES.get(logical) or _avro_type(stored, named)
    named[kind.get("name", "")] = arrow
    return arrow
