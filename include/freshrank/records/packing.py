"""Turns an Arrow table of raw rows into the arrays of records."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.errors import InputError
from freshrank.logs.limits import LIST_ITEMS
from freshrank.records import tfrecord
from freshrank.records.keys import WHOLE_FLOAT, Keys, cross_keys, value_keys
from freshrank.records.schema import ANONYMOUS, GROUP, SEGMENT, WEIGHT, Schema, label_column, segment_column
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
    segments: Keys  # [segments, N]

    def serialised(self) -> bytes:
        return tfrecord.example({name: values.tobytes() for name, values in vars(self).items()})


class Packer:
    """Encodes rows that hold the model's inputs, the label columns and, optionally, group, segments and weight.

    All rows are encoded at once, so that a value is hashed once however many records it is in.
    """

    def __init__(self, rows: pa.Table, schema: Schema) -> None:
        features, count = schema.features, rows.num_rows

        def column(name: str) -> pa.Array:
            return rows[schema.inputs[name]].combine_chunks()

        categories = {name: _encode(name, column(name)) for name in features.categorical}
        singles = list(categories.values())
        for cross in features.crosses:
            singles.append(_distinct(cross_keys(cross, [keys[at] for keys, at in map(categories.__getitem__, cross)])))
        lists = [_encode_list(name, column(name), multi) for name, multi in features.multi.items()]
        by_field = [keys for keys, *_ in (*singles, *lists)]
        self.keys = _join(by_field)
        self.fields = np.repeat(np.arange(schema.fields, dtype=np.int32), [len(keys) for keys in by_field])
        self.counts = _join([np.bincount(at, minlength=len(keys)) for keys, at, *_ in (*singles, *lists)])
        self._starts = np.cumsum([0, *map(len, by_field)])
        self._singles = [at for _, at in singles]

        owners = [owner for _, _, owner in lists]
        items = _join([at + start for (_, at, _), start in zip(lists, self._starts[len(singles) :], strict=False)])
        self._items = items[np.argsort(_join(owners), kind="stable")]
        self._lengths = np.array([np.bincount(o, minlength=count) for o in owners], np.int32).reshape(-1, count).T
        self._item_starts = np.append(0, np.cumsum(self._lengths.sum(1)))

        numbers = [_floats(column(name)) for name in features.numeric]
        numbers += [row for name, length in features.vectors.items() for row in _by_entry(column(name), length)]
        self._numbers = np.array(numbers, np.float32).reshape(-1, count)
        self.labels = np.array([rows[label_column(name)].to_numpy() for name in schema.labels], np.uint8)
        weighted = WEIGHT in rows.column_names
        self._weights = _floats(rows[WEIGHT].combine_chunks()) if weighted else np.ones(count, np.float32)
        self._groups = _row_keys(GROUP, rows[GROUP]) if GROUP in rows.column_names else np.empty(0, np.int64)
        self._groups[self._groups == value_keys(GROUP, pa.array([""]))] = ANONYMOUS
        self._segments = np.array([_row_keys(SEGMENT, c) for c in segment_columns(rows)], np.int64).reshape(-1, count)

        empty = [(keys == value_keys(name, pa.array([""])), at) for name, (keys, at) in categories.items()]
        self.missing = [int(is_empty[at].sum()) if is_empty.any() else 0 for is_empty, at in empty]
        self.missing += np.count_nonzero(self._lengths == 0, 0).tolist()

    def records(self, first_row_id: int) -> Iterator[Record]:
        count, single_starts = len(self._weights), self._starts[: len(self._singles), None]
        present, position = np.zeros(len(self.keys), np.bool_), np.empty(len(self.keys), np.int32)
        for start in range(0, count, RECORD_ROWS):
            stop = min(start + RECORD_ROWS, count)
            singles = np.array([at[start:stop] for at in self._singles], np.int64).reshape(-1, stop - start)
            singles += single_starts
            items = self._items[self._item_starts[start] : self._item_starts[stop]]
            present[singles] = present[items] = True
            # In the order of their first rows, which puts frequent keys first: small indices compress well.
            used = np.flatnonzero(present)
            present[used], position[used] = False, np.arange(len(used))
            starts = np.searchsorted(used, self._starts).astype(np.int32)
            yield Record(
                keys=self.keys[used],
                keys_per_field=np.diff(starts),
                indices=(position.take(singles) - starts[: len(singles), None]).astype(np.uint16),
                list_lengths=self._lengths[start:stop],
                list_indices=position[items],
                numbers=self._numbers[:, start:stop],
                labels=self.labels[:, start:stop],
                weights=self._weights[start:stop],
                row_ids=first_row_id + np.arange(start, stop, dtype=np.int64),
                groups=self._groups[start:stop],
                segments=self._segments[:, start:stop],
            )


def segment_columns(rows: pa.Table) -> list[pa.ChunkedArray]:
    count = sum(name.startswith(SEGMENT) for name in rows.column_names)
    return [rows[segment_column(number)] for number in range(count)]


def _join(parts: list[Keys]) -> Keys:
    return np.concatenate([np.empty(0, np.int64), *parts])


def _floats(values: pa.Array) -> NDArray[np.float32]:
    return np.asarray(values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False))


def _encode(name: str, values: pa.Array) -> tuple[Keys, Keys]:
    """The distinct keys, and each value's index into them. Of integers, only the distinct ones are made text."""
    if not pa.types.is_integer(values.type):
        values = pc.fill_null(values.cast(pa.string()), "")
    encoded = pc.dictionary_encode(values, null_encoding="encode")
    texts, at = pc.fill_null(encoded.dictionary.cast(pa.string()), ""), encoded.indices.to_numpy()
    if pa.types.is_integer(values.type) or not pc.any(pc.match_substring(texts, ".0")).as_py():
        return value_keys(name, texts), at
    merged = pc.dictionary_encode(pc.replace_substring_regex(texts, WHOLE_FLOAT, r"\1"))
    return value_keys(name, merged.dictionary), merged.indices.to_numpy()[at]


def _distinct(keys: Keys) -> tuple[Keys, Keys]:
    encoded = pc.dictionary_encode(pa.array(keys))
    return encoded.dictionary.to_numpy(), encoded.indices.to_numpy()


def _encode_list(name: str, texts: pa.Array, multi: Multi) -> tuple[Keys, Keys, Keys]:
    """The distinct keys, each item's index into them, and each item's row. Empty items are left out."""
    lists = pc.split_pattern(pc.fill_null(texts.cast(pa.string()), ""), multi.separator)
    items = pc.list_flatten(lists)
    present = pc.not_equal(items, "")
    items, owners = items.filter(present), pc.list_parent_indices(lists).filter(present).to_numpy()
    if multi.max_length:
        early = np.arange(len(owners)) - np.searchsorted(owners, owners) < multi.max_length
        items, owners = items.filter(early), owners[early]
    elif len(owners) and (longest := np.bincount(owners).max()) > LIST_ITEMS:
        raise InputError(f"A list in {name} has {longest:,} items, and {LIST_ITEMS:,} is the most. Set its max_length.")
    return *_encode(name, items), owners


def _by_entry(vectors: pa.Array, length: int) -> NDArray[np.float32]:
    """[length, N]. A missing vector is all NaN."""
    dense = np.full((len(vectors), length), np.nan, np.float32)
    entries = _floats(pc.list_flatten(vectors))
    dense[vectors.is_valid().to_numpy(zero_copy_only=False)] = entries.reshape(-1, length)
    return dense.T


def _row_keys(name: str, values: pa.ChunkedArray) -> Keys:
    keys, at = _encode(name, values.combine_chunks())
    return keys[at]
