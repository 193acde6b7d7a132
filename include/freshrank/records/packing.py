"""Turns an Arrow table of raw rows into the arrays of one record."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.records.keys import Keys, cross_keys, value_keys
from freshrank.records.schema import GROUP, WEIGHT, Schema, label_column
from freshrank.spec import Multi

# Indices are 16 bits wide, so this can be 65,536 at most.
RECORD_ROWS = 4096


@dataclass(frozen=True)
class Record:
    """Each attribute is stored as one bytes feature of a `tf.train.Example`, little-endian."""

    keys: Keys  # [K]: each field's distinct keys, field after field
    keys_per_field: NDArray[np.int32]  # [fields]
    indices: NDArray[np.uint16]  # [single fields, N], into the field's own keys
    list_lengths: NDArray[np.int32]  # [N, lists]
    list_indices: NDArray[np.int32]  # [items], row after row, into `keys`
    numbers: NDArray[np.float32]  # [numbers, N]
    labels: NDArray[np.uint8]  # [labels, N]
    weights: NDArray[np.float32]  # [N]
    row_ids: Keys  # [N]
    groups: Keys  # [N], or empty where the spec names no group

    def key_counts(self) -> NDArray[np.int64]:
        """How often each of `keys` occurs."""
        starts = np.cumsum(self.keys_per_field) - self.keys_per_field
        singles = self.indices + starts[: len(self.indices), None]
        return np.bincount(np.concatenate([singles.ravel(), self.list_indices]), minlength=len(self.keys))


def pack(rows: pa.Table, schema: Schema, first_row_id: int) -> Record:
    """Pack rows that hold the model's inputs, the label columns and, optionally, the group and weight columns."""
    features, count = schema.features, rows.num_rows
    if not 0 < count <= RECORD_ROWS:
        raise ValueError(f"A record holds 1 to {RECORD_ROWS} rows, got {count}.")

    def column(name: str) -> pa.Array:
        return rows[schema.inputs[name]].combine_chunks()

    categories = {name: _encode(name, column(name)) for name in features.categorical}
    singles = list(categories.values())
    for cross in features.crosses:
        mixed = cross_keys(cross, [keys[at] for keys, at in (categories[name] for name in cross)])
        singles.append(_distinct(mixed))
    lists = [_encode_list(name, column(name), multi) for name, multi in features.multi.items()]

    field_keys = [keys for keys, _ in singles] + [keys for keys, _, _ in lists]
    keys_per_field = np.array([len(keys) for keys in field_keys], np.int32)
    list_starts = (np.cumsum(keys_per_field) - keys_per_field)[len(singles) :]
    items = _join([at + start for (_, at, _), start in zip(lists, list_starts, strict=True)])
    owners = [owner for _, _, owner in lists]
    numbers = [column(name).cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False) for name in features.numeric]
    numbers += [row for name, length in features.vectors.items() for row in _by_entry(column(name), length)]
    return Record(
        keys=_join(field_keys),
        keys_per_field=keys_per_field,
        indices=np.array([at for _, at in singles], np.uint16).reshape(-1, count),
        list_lengths=np.array([np.bincount(o, minlength=count) for o in owners], np.int32).reshape(-1, count).T,
        list_indices=items[np.argsort(_join(owners), kind="stable")].astype(np.int32),
        numbers=np.array(numbers, np.float32).reshape(-1, count),
        labels=np.array([rows[label_column(name)].to_numpy() for name in schema.labels], np.uint8),
        weights=rows[WEIGHT].to_numpy().astype(np.float32)
        if WEIGHT in rows.column_names
        else np.ones(count, np.float32),
        row_ids=first_row_id + np.arange(count, dtype=np.int64),
        groups=_groups(rows),
    )


def _join(parts: list[Keys]) -> Keys:
    return np.concatenate([np.empty(0, np.int64), *parts])


def _encode(name: str, values: pa.Array) -> tuple[Keys, Keys]:
    encoded = pc.dictionary_encode(pc.fill_null(values.cast(pa.string()), ""))
    return value_keys(name, encoded.dictionary), encoded.indices.to_numpy().astype(np.int64)


def _distinct(keys: Keys) -> tuple[Keys, Keys]:
    encoded = pc.dictionary_encode(pa.array(keys))
    return encoded.dictionary.to_numpy(), encoded.indices.to_numpy().astype(np.int64)


def _encode_list(name: str, texts: pa.Array, multi: Multi) -> tuple[Keys, Keys, Keys]:
    """The distinct keys, each item's index into them, and each item's row. Empty items are left out."""
    lists = pc.split_pattern(pc.fill_null(texts.cast(pa.string()), ""), multi.separator)
    items = pc.list_flatten(lists)
    present = pc.not_equal(items, "")
    items, owners = items.filter(present), pc.list_parent_indices(lists).filter(present).to_numpy()
    if multi.max_length:
        early = np.arange(len(owners)) - np.searchsorted(owners, owners) < multi.max_length
        items, owners = items.filter(early), owners[early]
    return *_encode(name, items), owners


def _by_entry(vectors: pa.Array, length: int) -> NDArray[np.float32]:
    """[length, N]. A missing vector is all NaN."""
    dense = np.full((len(vectors), length), np.nan, np.float32)
    entries = pc.list_flatten(vectors).cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    dense[vectors.is_valid().to_numpy(zero_copy_only=False)] = entries.reshape(-1, length)
    return dense.T


def _groups(rows: pa.Table) -> Keys:
    if GROUP not in rows.column_names:
        return np.empty(0, np.int64)
    keys, at = _encode(GROUP, rows[GROUP].combine_chunks())
    return keys[at]
