"""Packs converted rows into records, and reads the records of a shard. `docs/records.md` describes the layout.

TensorFlow's wire format is written without TensorFlow, so that Spark's executors need not load it.
"""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from isal import igzip, isal_zlib
from numpy.typing import NDArray

from freshrank.features.base import UNFILLED, EncodedKeys, ItemLists
from freshrank.features.keys import Keys, encode_values, value_keys
from freshrank.features.kinds import as_floats
from freshrank.logs.arrays import whole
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

# A column's values are at most 16 bits wide, so this can be 65,536 at most.
RECORD_ROWS = 4096
# A number whose column has this width is stored in `floats`.
FLOAT_WIDTH = 4
# A record with more keys than this has 32-bit `items`.
NARROW_KEYS = 1 << 16
# Each entry is stored as one bytes feature of a `tf.train.Example`.
Record = dict[str, NDArray[np.generic]]
_GZIP = 31


class Packer:
    """Encodes rows that hold the model's inputs, the label columns and, optionally, ids, breakdowns and weights.

    All rows are encoded at once, so that a value is hashed once however many records it is in.
    """

    def __init__(self, rows: pa.Table, schema: Schema) -> None:
        count, raw = rows.num_rows, _RawRows(rows, schema)
        singles, lists = ([raw.keys(feature.name) for feature in group] for group in (schema.singles, schema.lists))
        self.missing = [raw.keys(f.name).missing for f in (*schema.singles, *schema.lists) if f.is_logged]
        owning = [schema.field_of[sequence.of] for sequence in schema.sequences]
        sequences = [_share_keys(singles, schema.field_of[f.of], raw.lists(f.name)) for f in schema.sequences]
        fields = [*singles, *lists]
        sizes = [len(field.keys) for field in fields]
        self.keys = _join([field.keys for field in fields])
        self.fields = np.repeat(np.arange(schema.fields, dtype=np.int32), sizes)
        self.counts = _join([field.counts for field in fields])
        self._starts = np.cumsum([0, *sizes])
        self._singles = np.empty((len(singles), count), np.int32)
        for field, start, target in zip(singles, self._starts.tolist(), self._singles, strict=False):
            np.add(field.indices, start, out=target, casting="unsafe")

        self._sequences = [
            replace(shared, items=np.where(shared.items == UNFILLED, UNFILLED, shared.items + self._starts[field]))
            for field, shared in zip(owning, sequences, strict=True)
        ]
        for shared in self._sequences:
            uses, filled = np.bincount(shared.of_rows, minlength=len(shared.items)), shared.items != UNFILLED
            counts = np.bincount(shared.items[filled], uses.repeat(shared.lengths), len(self.keys))
            self.counts += counts.astype(np.int64)

        owners = [field.rows for field in lists if field.rows is not None]
        items = [field.indices + start for field, start in zip(lists, self._starts[len(singles) :], strict=False)]
        self._items = _join(items)[np.argsort(_join(owners), kind="stable")]
        self._lengths = np.array([np.bincount(at, minlength=count) for at in owners], np.int32).reshape(-1, count)
        self._item_starts = np.append(0, np.cumsum(self._lengths.sum(0)))

        self.numbers = np.concatenate([np.empty((0, count), np.float32), *(f.encode(raw) for f in schema.dense)])
        self.labels = np.array([rows[label_column(name)].to_numpy() for name in schema.labels], np.uint8)
        weighted = WEIGHT in rows.column_names
        self.weights = as_floats(rows[WEIGHT].combine_chunks()) if weighted else np.ones(count, np.float32)
        self.ids = rows[ROW_ID].to_numpy().astype(np.int64) if ROW_ID in rows.column_names else np.arange(count)
        self.groups, self._requests = _named_keys(GROUP, rows), _named_keys(REQUEST, rows)
        self._segments = np.array([_row_keys(SEGMENT, c) for c in segment_columns(rows)], np.int64).reshape(-1, count)

    def records(self) -> Iterator[Record]:
        present, all_keys = np.zeros(len(self.keys), np.bool_), pa.array(np.arange(len(self.keys), dtype=np.int32))
        positions = np.zeros(len(self.keys), np.int32)

        def marked(part: slice = slice(None)) -> NDArray[np.intp]:
            """Arrow finds them in a third of the time that `np.flatnonzero` takes."""
            bits, keys = pa.py_buffer(np.packbits(present[part], bitorder="little")), all_keys[part]
            return np.asarray(keys.filter(pa.Array.from_buffers(pa.bool_(), len(keys), [None, bits])), np.intp)

        for start in range(0, len(self.ids), RECORD_ROWS):
            rows = slice(start, min(start + RECORD_ROWS, len(self.ids)))
            singles = self._singles[:, rows].astype(np.intp)
            items = self._items[self._item_starts[rows.start] : self._item_starts[rows.stop]]
            present[singles] = present[items] = True
            # In the order of their first rows, which puts frequent keys first: small indices compress well.
            starts = np.searchsorted(used := marked(), self._starts).astype(np.int32)
            which_lists, list_lengths, list_items = self._distinct_sequences(rows)
            if len(list_items):
                # A field's other keys go after those of its own values, which must be within reach of 16 bits.
                present[list_items], present[used] = True, False
                others = marked(slice(int(list_items.min()), int(list_items.max()) + 1))
                ends = np.searchsorted(others, self._starts).astype(np.int32)
                used, starts = np.insert(used, starts[1:].repeat(np.diff(ends)), others), starts + ends
            present[:], positions[used] = False, np.arange(len(used), dtype=np.int32)
            numbers, weights = _Numbers(self.numbers[:, rows]), self.weights[rows]
            segments = [np.unique(keys, return_inverse=True) for keys in self._segments[:, rows]]
            columns = [
                numbers.codes,
                positions.take(singles, mode="wrap") - starts[: len(singles), None],
                self._lengths[:, rows],
                *which_lists,
                self.labels[:, rows],
                self.ids[rows].view(np.uint16).reshape(-1, 4).T,
                *(indices for _, indices in segments),
            ]
            widths, planes = _planes(np.vstack(columns, dtype=np.uint16, casting="unsafe"), numbers.widths)
            all_items = positions[np.append(items, list_items)]
            shape = map(len, (weights, singles, self._lengths, which_lists, self.labels))
            yield {
                "shape": np.array(list(shape), np.int32),
                "keys_per_field": np.diff(starts),
                "widths": widths,
                "planes": planes,
                "bases": numbers.bases,
                "floats": numbers.floats,
                "weights": weights[:1] if (weights == weights[0]).all() else weights,
                "items": all_items.astype(np.uint16) if len(used) <= NARROW_KEYS else all_items,
                "sequence_lengths": list_lengths.astype(np.uint16),
                "keys_per_segment": np.array([len(keys) for keys, _ in segments], np.int32),
                "segment_keys": _join([keys for keys, _ in segments]),
                "keys": self.keys.take(used, mode="wrap"),
                "groups": self.groups[rows],
                "requests": self._requests[rows],
            }

    def _distinct_sequences(self, rows: slice) -> tuple[list[NDArray[np.intp]], Keys, Keys]:
        """Return which list each row has in each sequence, and the lengths and the items of those lists."""
        which, lengths, items = [], [], []
        for sequence in self._sequences:
            distinct, indices = np.unique(sequence.of_rows[rows], return_inverse=True)
            filled = (lists := sequence.items.take(distinct, 0)) != UNFILLED
            which.append(indices)
            lengths.append(sequence.lengths[distinct])
            items.append(lists[filled])
        return which, _join(lengths), _join(items)


class _Numbers:
    """Where a column's numbers are whole steps from its least, they are stored as those steps."""

    def __init__(self, numbers: NDArray[np.float32]) -> None:
        self.bases, is_missing = np.fmin.reduce(numbers, 1), np.isnan(numbers)
        with np.errstate(invalid="ignore", over="ignore"):
            self.codes = (numbers - self.bases[:, None]).astype(np.uint16) * ~is_missing
            restored = self.codes + self.bases[:, None]
        is_exact = ((restored.view(np.int32) == numbers.view(np.int32)) | is_missing).all(1)
        # The greatest code of a column's width stands for a missing value.
        most = self.codes.max(1)
        is_constant = (most == 0) & (is_missing.all(1) == is_missing.any(1))
        cases = [~is_exact | (most == 0xFFFF), is_constant, most < 0xFF]
        self.widths = np.select(cases, [FLOAT_WIDTH, 0, 1], 2)
        self.codes |= is_missing * np.uint16(0xFFFF)
        self.floats = numbers[self.widths == FLOAT_WIDTH]


def _planes(
    columns: NDArray[np.uint16], first_widths: NDArray[np.int64]
) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """Return each column's width, and the low bytes and then the high ones. Apart, those inflate faster."""
    most = columns[len(first_widths) :].max(1)
    widths = np.append(first_widths, (most > 0).astype(np.int64) + (most > 0xFF)).astype(np.uint8)
    planes = columns[(widths == 1) | (widths == 2)], columns[widths == 2] >> 8
    return widths, np.concatenate(planes, dtype=np.uint8, casting="unsafe")


def segment_columns(rows: pa.Table) -> list[pa.ChunkedArray]:
    count = sum(name.startswith(SEGMENT) for name in rows.column_names)
    return [rows[segment_column(number)] for number in range(count)]


def _share_keys(fields: list[EncodedKeys], field: int, lists: ItemLists) -> ItemLists:
    """Add a sequence's keys to those of its field, and return its items as indices into them."""
    encoded = fields[field]
    merged = pc.dictionary_encode(np.concatenate([encoded.keys, lists.keys]))
    fields[field] = replace(encoded, keys=merged.dictionary.to_numpy())
    indices = np.append(merged.indices.to_numpy()[len(encoded.keys) :], np.int32(UNFILLED))
    return replace(lists, keys=fields[field].keys, items=indices[lists.items])


def _join(parts: list[Keys]) -> Keys:
    return np.concatenate([np.empty(0, np.int64), *parts])


class _RawRows:
    def __init__(self, rows: pa.Table, schema: Schema) -> None:
        self._rows, self._inputs = rows, schema.inputs
        self._encoders = {feature.name: feature.encode for feature in schema.singles}
        self._encoders |= {feature.name: feature.encode for feature in schema.lists}
        self._encoded: dict[str, EncodedKeys] = {}
        self._lists = {feature.name: feature.lists(self) for feature in schema.sequences}

    def values(self, name: str) -> pa.Array:
        return whole(self._rows[self._inputs.get(name) or history_column(name)])

    def keys(self, column: str) -> EncodedKeys:
        if column not in self._encoded:
            self._encoded[column] = self._encoders[column](self)
        return self._encoded[column]

    def lists(self, sequence: str) -> ItemLists:
        return self._lists[sequence]


def _named_keys(name: str, rows: pa.Table) -> Keys:
    """Return each row's key for the group or the request, and nothing if the rows lack that column."""
    keys = _row_keys(name, rows[name]) if name in rows.column_names else np.empty(0, np.int64)
    return np.where(keys == value_keys(name, pa.array([""])), ANONYMOUS, keys)


def _row_keys(name: str, values: pa.ChunkedArray) -> Keys:
    keys, at = encode_values(name, whole(values))
    return keys[at]


def gzipped(record: Record) -> bytes:
    """Return one entry of a TFRecord file: a `tf.train.Example` that has one bytes value for each feature.

    It is two gzip members. The second, with the hashes, is stored as it is: ten times as fast to write and to read.
    """
    entries = {name: _entry(name, values.tobytes()) for name, values in record.items() if values.size}
    second = [part for name in ("keys", "groups", "requests") for part in entries.pop(name, ())]
    first = [part for entry in entries.values() for part in entry]
    opening = _head(1, size := sum(map(len, (*first, *second))))
    length = struct.pack("<Q", len(opening) + size)
    head, tail = b"".join([opening, *first]), b"".join(second)
    crc = google_crc32c.extend(google_crc32c.value(head), tail)
    head = length + _masked(google_crc32c.value(length)) + head
    return isal_zlib.compress(head, 1, _GZIP) + zlib.compress(tail + _masked(crc), 0, _GZIP)


def read_records(path: bytes) -> Iterator[bytes]:
    """Yield the serialised records of a shard, each once its checksum has been verified."""
    with igzip.open(path) as file:

        def verified(content: bytes) -> bytes:
            if file.read(4) != _masked(google_crc32c.value(content)):
                raise OSError(f"{path!r} holds a damaged record.")
            return content

        while length := file.read(8):
            yield verified(file.read(int.from_bytes(verified(length), "little")))


def _entry(name: str, value: bytes) -> tuple[bytes, bytes]:
    """Return what comes before a feature's value, and the value."""
    before = b""
    for number in (1, 1, 2):
        before = _head(number, len(before) + len(value)) + before
    before = _head(1, len(name)) + name.encode() + before
    return _head(1, len(before) + len(value)) + before, value


def _head(number: int, length: int) -> bytes:
    head = bytearray([number << 3 | 2])
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    head.append(length)
    return bytes(head)


def _masked(crc: int) -> bytes:
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
