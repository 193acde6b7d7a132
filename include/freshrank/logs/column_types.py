"""Settles the one type that a column has in a run, whatever types its files store it in."""

import json
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from freshrank.logs.arrays import relisted
from freshrank.logs.values import as_text

types = pa.types


def plain(kind: pa.DataType) -> pa.DataType:
    """Return the nearest type that both Spark and freshrank's conversions take."""
    if types.is_dictionary(kind):
        return plain(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return pa.string() if isinstance(kind, pa.UuidType) else plain(kind.storage_type)
    if types.is_unsigned_integer(kind):
        return pa.decimal128(20) if kind == pa.uint64() else pa.int64()
    if types.is_map(kind):
        return pa.map_(plain(kind.key_type), plain(kind.item_type))
    if types.is_struct(kind):
        return pa.struct((field.name, plain(field.type)) for field in kind)
    if types.is_nested(kind):
        return pa.list_(plain(kind.value_type))
    if types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    if types.is_decimal(kind):
        return pa.decimal128(kind.precision, kind.scale) if kind.precision <= 38 else pa.string()
    if types.is_fixed_size_binary(kind) or kind in (pa.large_binary(), pa.binary_view()):
        return pa.binary()
    if types.is_time(kind) or kind in (pa.large_string(), pa.string_view()):
        return pa.string()
    if types.is_duration(kind):
        return pa.int64()
    return {pa.float16(): pa.float32(), pa.date64(): pa.date32()}.get(kind, kind)


def settled(stored: Iterable[pa.DataType]) -> pa.DataType:
    """Return the type that holds values of all these plain types without loss. A list stays a list."""
    kinds = list(dict.fromkeys(kind for kind in stored if kind != pa.null()))
    if any(map(types.is_list, kinds)):
        return pa.list_(settled(kind.value_type if types.is_list(kind) else kind for kind in kinds))
    if kinds and all(map(types.is_struct, kinds)):
        fields = [field for kind in kinds for field in kind]
        names = dict.fromkeys(field.name for field in fields)
        return pa.struct((name, settled(field.type for field in fields if field.name == name)) for name in names)
    if len(kinds) == 1:
        return kinds[0]
    if kinds and all(map(types.is_timestamp, kinds)):
        return pa.timestamp("us", "UTC")
    return pa.int64() if kinds and all(map(types.is_integer, kinds)) else pa.string()


def conformed(values: pa.Array, kind: pa.DataType, zone: str = "UTC") -> pa.Array:
    """Convert values to their plain type, or to a type that was settled on. `zone` is that of times that have none."""
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if types.is_dictionary(values.type):
        return conformed(values.dictionary_decode(), kind, zone)
    if isinstance(values.type, pa.BaseExtensionType):
        return conformed(as_text(values) if isinstance(values.type, pa.UuidType) else values.storage, kind, zone)
    if types.is_list(kind):
        if types.is_nested(values.type) and not types.is_struct(values.type):
            return relisted(values, conformed(values.flatten(), kind.value_type, zone))
        offsets = pa.array(range(len(values) + 1), pa.int32())
        return pa.ListArray.from_arrays(offsets, conformed(values, kind.value_type, zone), mask=values.is_null())
    if types.is_struct(kind):
        stored = dict(zip(values.type.names, values.flatten(), strict=True))
        fields = [conformed(stored.get(field.name, pa.nulls(len(values))), field.type, zone) for field in kind]
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=values.is_null())
    if kind == pa.string():
        if types.is_nested(values.type):
            return pa.array([row and json.dumps(row, default=str) for row in values.to_pylist()], kind)
        return as_text(values)
    if types.is_timestamp(kind) and kind.tz and not values.type.tz:
        values = pc.assume_timezone(values, zone, ambiguous="earliest", nonexistent="latest")
    return values.cast(kind, safe=False)
