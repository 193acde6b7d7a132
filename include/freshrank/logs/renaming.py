"""Gives the fields of a table's file the names that the table now has for them."""

import pyarrow as pa

from freshrank.logs.snapshots import Names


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
