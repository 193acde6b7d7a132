"""Turns an Arrow table of raw rows into the arrays of records."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.features.base import EncodedKeys
from freshrank.features.keys import Keys, encode_values, value_keys
from freshrank.features.numeric import as_floats
from freshrank.records import served, tfrecord
from freshrank.records.schema import (
    ANONYMOUS,
    GROUP,
    REQUEST,
    ROW_ID,
    SEGMENT,
    WEIGHT,
    Schema,
    history_column,
    label_column,
    segment_column,
)
from freshrank.records.served import ServedRows

# Indices are 16 bits wide, so this can be 65,536 at most.
RECORD_ROWS = 4096
_UNFILLED = -1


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
    requests: Keys | None  # [N]; None where the spec names no request
    segments: Keys  # [segments, N]
    sequences: NDArray[np.int32] | None  # [N, places], into `keys`; None where the spec has no sequences

    def serialised(self) -> bytes:
        return tfrecord.example({name: values.tobytes() for name, values in vars(self).items() if values is not None})


class Packer:
    """Encodes rows that hold the model's inputs, the label columns and, optionally, ids, breakdowns and weights.

    All rows are encoded at once, so that a value is hashed once however many records it is in.
    """

    def __init__(self, rows: pa.Table, schema: Schema) -> None:
        count, raw = rows.num_rows, _RawRows(rows, schema)
        singles, lists = ([raw.keys(feature.name) for feature in group] for group in (schema.singles, schema.lists))
        histories = [_share_keys(singles, schema.field_of[each.of], raw.keys(each.name)) for each in schema.sequences]
        fields = [*singles, *lists]
        sizes = [len(field.keys) for field in fields]
        self.keys = _join([field.keys for field in fields])
        self.fields = np.repeat(np.arange(schema.fields, dtype=np.int32), sizes)
        self.counts = _join([np.bincount(field.indices, minlength=len(field.keys)) for field in fields])
        self.missing = [
            raw.keys(feature.name).missing for feature in (*schema.singles, *schema.lists) if feature.is_logged
        ]
        self._starts = np.cumsum([0, *sizes])
        self._singles = [field.indices for field in singles]

        places = [np.empty((count, 0), np.int32)]
        for sequence, history in zip(schema.sequences, histories, strict=True):
            indices = history.indices + self._starts[schema.field_of[sequence.of]]
            self.counts += np.bincount(indices, minlength=len(self.keys))
            places.append(np.full((count, sequence.length), _UNFILLED, np.int32))
            assert history.rows is not None
            lengths = np.bincount(history.rows, minlength=count)
            places[-1][np.arange(sequence.length) < lengths[:, None]] = indices
        self._sequences = np.hstack(places)

        owners = [field.rows for field in lists if field.rows is not None]
        items = _join(
            [field.indices + start for field, start in zip(lists, self._starts[len(singles) :], strict=False)]
        )
        self._items = items[np.argsort(_join(owners), kind="stable")]
        self._lengths = np.array([np.bincount(o, minlength=count) for o in owners], np.int32).reshape(-1, count).T
        self._item_starts = np.append(0, np.cumsum(self._lengths.sum(1)))

        self._numbers = np.concatenate([np.empty((0, count), np.float32), *(each.encode(raw) for each in schema.dense)])
        self.labels = np.array([rows[label_column(name)].to_numpy() for name in schema.labels], np.uint8)
        weighted = WEIGHT in rows.column_names
        self._weights = as_floats(rows[WEIGHT].combine_chunks()) if weighted else np.ones(count, np.float32)
        self._ids = rows[ROW_ID].to_numpy().astype(np.int64) if ROW_ID in rows.column_names else np.arange(count)
        self._groups, self._requests = _named_keys(GROUP, rows), _named_keys(REQUEST, rows)
        self._segments = np.array([_row_keys(SEGMENT, c) for c in segment_columns(rows)], np.int64).reshape(-1, count)

    def served(self, rows: pa.Table) -> ServedRows:
        """Return what live quality needs of the rows that this was made of."""
        windows, versions = (rows[name].to_numpy().astype(np.int64) for name in (served.WINDOW, served.VERSION))
        users = self._groups if len(self._groups) else np.full(len(rows), ANONYMOUS)
        return ServedRows(
            self._ids, users, windows, versions, rows[served.SCORE].to_numpy(), self.labels[0], self._weights
        )

    def records(self) -> Iterator[Record]:
        count, single_starts = len(self._weights), self._starts[: len(self._singles), None]
        # The last entries are for a sequence's unfilled places.
        present, position = np.zeros(len(self.keys) + 1, np.bool_), np.zeros(len(self.keys) + 1, np.int32)
        for start in range(0, count, RECORD_ROWS):
            stop = min(start + RECORD_ROWS, count)
            singles = np.array([at[start:stop] for at in self._singles], np.int64).reshape(-1, stop - start)
            singles += single_starts
            items = self._items[self._item_starts[start] : self._item_starts[stop]]
            present[singles] = present[items] = True
            # In the order of their first rows, which puts frequent keys first: small indices compress well.
            used, sequences = np.flatnonzero(present), self._sequences[start:stop]
            if sequences.size:
                # A field's other keys go after those of its own values, which must be within reach of 16 bits.
                present[sequences] = True
                present[used] = present[_UNFILLED] = False
                used = np.concatenate([used, np.flatnonzero(present)])
                used = used[np.argsort(self.fields[used], kind="stable")]
            present[used], position[used] = False, np.arange(len(used))
            starts = np.searchsorted(self.fields[used], np.arange(len(self._starts))).astype(np.int32)
            yield Record(
                keys=self.keys[used],
                keys_per_field=np.diff(starts),
                indices=(position.take(singles) - starts[: len(singles), None]).astype(np.uint16),
                list_lengths=self._lengths[start:stop],
                list_indices=position[items],
                numbers=self._numbers[:, start:stop],
                labels=self.labels[:, start:stop],
                weights=self._weights[start:stop],
                row_ids=self._ids[start:stop],
                groups=self._groups[start:stop],
                requests=self._requests[start:stop] if len(self._requests) else None,
                segments=self._segments[:, start:stop],
                sequences=position.take(sequences) if sequences.size else None,
            )


def segment_columns(rows: pa.Table) -> list[pa.ChunkedArray]:
    count = sum(name.startswith(SEGMENT) for name in rows.column_names)
    return [rows[segment_column(number)] for number in range(count)]


def _share_keys(fields: list[EncodedKeys], field: int, items: EncodedKeys) -> EncodedKeys:
    """Add a sequence's keys to those of its field, and return its items as indices into them."""
    own = fields[field]
    merged = pc.dictionary_encode(np.concatenate([own.keys, items.keys]))
    fields[field] = replace(own, keys=merged.dictionary.to_numpy())
    return replace(items, keys=fields[field].keys, indices=merged.indices.to_numpy()[len(own.keys) :][items.indices])


def _join(parts: list[Keys]) -> Keys:
    return np.concatenate([np.empty(0, np.int64), *parts])


class _RawRows:
    def __init__(self, rows: pa.Table, schema: Schema) -> None:
        self._rows, self._inputs = rows, schema.inputs
        self._encoders = {each.name: each.encode for each in schema.singles}
        self._encoders |= {each.name: each.encode for each in schema.lists}
        self._encoders |= {each.name: each.items for each in schema.sequences}
        self._encoded: dict[str, EncodedKeys] = {}

    def values(self, name: str) -> pa.Array:
        return self._rows[self._inputs.get(name) or history_column(name)].combine_chunks()

    def keys(self, column: str) -> EncodedKeys:
        if column not in self._encoded:
            self._encoded[column] = self._encoders[column](self)
        return self._encoded[column]


def _named_keys(name: str, rows: pa.Table) -> Keys:
    """Return each row's key for the group or the request, and nothing if the rows lack that column."""
    keys = _row_keys(name, rows[name]) if name in rows.column_names else np.empty(0, np.int64)
    return np.where(keys == value_keys(name, pa.array([""])), ANONYMOUS, keys)


def _row_keys(name: str, values: pa.ChunkedArray) -> Keys:
    keys, at = encode_values(name, values.combine_chunks())
    return keys[at]
