"""Reads Parquet, ORC and Avro files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import Any, Self
from uuid import UUID

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import orc

from freshrank.logs import files
from freshrank.logs.files import VALUES_A_READ, LogFile, Split
from freshrank.logs.ids import ENCODED
from freshrank.storage.location import Location

PARQUET_VALUES_A_READ = 24_000_000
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
        runs = groupby(range(len(self.row_groups)), lambda at: self.row_groups[at][0] // files.SPLIT_BYTES)
        blocks = ((number * files.SPLIT_BYTES, list(run)) for number, run in runs)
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
    return (
        value if kind != pa.string() else str(UUID(bytes=value) if type(value) is bytes and len(value) == 16 else value)
    )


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
