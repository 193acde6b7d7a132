"""Decodes a record of either layout into a block of samples. `docs/records.md` describes the layouts."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from freshrank.records.packing import FLOAT_WIDTH, NARROW_KEYS
from freshrank.records.schema import ANONYMOUS, Schema
from freshrank_models.inputs.batch import Batch, Inputs

_FEATURES = (
    *("keys", "keys_per_field", "weights", "groups", "requests"),
    *("shape", "widths", "planes", "bases", "floats", "items", "sequence_lengths", "keys_per_segment", "segment_keys"),
    *("indices", "list_lengths", "list_indices", "sequences", "numbers", "labels", "row_ids", "segments"),
)


class Parsed(NamedTuple):
    keys: tf.Tensor  # [K]: each field's distinct keys, field after field
    keys_per_field: tf.Tensor  # [fields]
    groups: tf.Tensor  # [N], or empty
    requests: tf.Tensor  # [N], or empty
    indices: tf.Tensor  # [single fields, N], into the field's own keys
    list_lengths: tf.Tensor  # [lists, N]
    list_indices: tf.Tensor  # [items], sample after sample, into `keys`
    sequences: tf.Tensor  # [N, places], into `keys`
    numbers: tf.Tensor  # [numbers, N]
    labels: tf.Tensor  # [labels, N]
    weights: tf.Tensor  # [N]
    row_ids: tf.Tensor  # [N]
    segments: tf.Tensor  # [segments, N]


def parse(record: tf.Tensor, schema: Schema, segments: int) -> Parsed:
    """Of the segments, only so many are parsed."""
    features = tf.io.parse_single_example(record, dict.fromkeys(_FEATURES, tf.io.FixedLenFeature([], tf.string, "")))
    keys, groups, requests = (tf.io.decode_raw(features[name], tf.int64) for name in ("keys", "groups", "requests"))
    columns = tf.cond(
        features["shape"] != "",
        lambda: _narrow(features, schema, segments, tf.size(keys)),
        lambda: _wide(features, schema, segments),
    )
    return Parsed(keys, tf.io.decode_raw(features["keys_per_field"], tf.int32), groups, requests, *columns)


def _narrow(features: dict[str, tf.Tensor], schema: Schema, segments: int, keys: tf.Tensor) -> list[tf.Tensor]:
    def stored(name: str, kind: tf.DType) -> tf.Tensor:
        values = tf.io.decode_raw(features[name], kind)
        return tf.cast(values, tf.int32) if kind.is_unsigned else values

    count, widths = stored("shape", tf.int32)[0], stored("widths", tf.uint8)
    sizes = [schema.numbers, schema.single_fields, len(schema.lists), len(schema.sequences), len(schema.labels), 4]
    has_plane = tf.cast([(widths == 1) | (widths == 2), widths == 2], tf.int32)
    planes = tf.pad(tf.reshape(tf.io.decode_raw(features["planes"], tf.uint8), [-1, count]), [[1, 0], [0, 0]])
    numbered = tf.reshape(tf.cumsum(tf.reshape(has_plane, [-1])), [2, -1]) * has_plane
    low, high = (tf.cast(tf.gather(planes, numbered[byte]), tf.int32) for byte in (0, 1))
    codes, indices, list_lengths, which_lists, labels, ids, of_segments = tf.split(low + 256 * high, [*sizes, -1])

    widths = widths[: schema.numbers]
    numbers = tf.cast(codes, tf.float32) + stored("bases", tf.float32)[:, None]
    numbers = tf.where(codes == tf.where(widths == 1, 0xFF, 0xFFFF)[:, None], np.float32("nan"), numbers)
    floats = tf.reshape(stored("floats", tf.float32), [-1, count])
    numbers = tf.tensor_scatter_nd_update(numbers, tf.where(widths == FLOAT_WIDTH), floats)

    items, places = tf.zeros([0], tf.int32), [tf.zeros([count, 0], tf.int32)]
    if schema.lists or schema.sequences:
        items = tf.cond(keys <= NARROW_KEYS, lambda: stored("items", tf.uint16), lambda: stored("items", tf.int32))
    if schema.sequences:
        items, sequence_items = tf.split(items, [tf.reduce_sum(list_lengths), -1])
        lists = tf.RaggedTensor.from_row_lengths(sequence_items, stored("sequence_lengths", tf.uint16), validate=False)
        lists = lists.to_tensor(shape=[None, max(sequence.length for sequence in schema.sequences)])
        which_lists += tf.cumsum(tf.reduce_max(which_lists, 1, keepdims=True) + 1, exclusive=True)
        places = [
            tf.gather(lists[:, : sequence.length], which_lists[at]) for at, sequence in enumerate(schema.sequences)
        ]

    starts = tf.cumsum(stored("keys_per_segment", tf.int32), exclusive=True)[:segments, None]
    return [
        indices,
        list_lengths,
        items,
        tf.concat(places, 1),
        numbers,
        labels,
        tf.broadcast_to(stored("weights", tf.float32), [count]),
        tf.bitcast(tf.reshape(tf.transpose(tf.cast(ids, tf.uint16)), [-1, 4]), tf.int64),
        tf.gather(stored("segment_keys", tf.int64), of_segments[:segments] + starts),
    ]


def _wide(features: dict[str, tf.Tensor], schema: Schema, segments: int) -> list[tf.Tensor]:
    """Parse the layout of manifests of format 1."""
    count = tf.size(row_ids := tf.io.decode_raw(features["row_ids"], tf.int64))

    def stored(name: str, kind: tf.DType, *shape: int | tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.io.decode_raw(features[name], kind), shape)

    return [
        tf.cast(stored("indices", tf.uint16, schema.single_fields, count), tf.int32),
        tf.transpose(stored("list_lengths", tf.int32, count, len(schema.lists))),
        stored("list_indices", tf.int32, -1),
        stored("sequences", tf.int32, count, schema.sequence_items),
        stored("numbers", tf.float32, schema.numbers, count),
        tf.cast(stored("labels", tf.uint8, len(schema.labels), count), tf.int32),
        stored("weights", tf.float32, count),
        row_ids,
        stored("segments", tf.int64, -1, count)[:segments],
    ]


class Block(NamedTuple):
    """Any number of samples. All members but `rows` and `list_items` have one entry for each sample.

    After decoding, the ids are indices into `rows`, which begins with each field's fallback row and has no
    duplicates. After `resolved`, they are row numbers of the table, and `rows` is empty.
    """

    rows: tf.Tensor
    list_items: tf.Tensor
    list_lengths: tf.Tensor
    singles: tf.Tensor
    sequences: tf.Tensor
    numbers: tf.Tensor
    labels: tf.Tensor
    weights: tf.Tensor
    row_ids: tf.Tensor
    breakdowns: tf.Tensor

    def resolved(self) -> "Block":
        singles, items, sequences = (
            tf.gather(self.rows, ids) for ids in (self.singles, self.list_items, self.sequences)
        )
        return self._replace(rows=self.rows[:0], singles=singles, list_items=items, sequences=sequences)

    def cut(self, start: tf.Tensor, stop: tf.Tensor) -> "Block":
        first, last = (tf.reduce_sum(self.list_lengths[:at]) for at in (start, stop))
        return Block(self.rows, self.list_items[first:last], *(column[start:stop] for column in self[2:]))

    def only(self, kept: tf.Tensor) -> "Block":
        items = self.list_items[tf.repeat(kept, tf.reduce_sum(self.list_lengths, 1))]
        at = tf.where(kept)[:, 0]
        return Block(self.rows, items, *(tf.gather(column, at) for column in self[2:]))

    @classmethod
    def joined(cls, blocks: "Block") -> "Block":
        """Join blocks, given as ragged tensors. Only their lists of rows are searched for repeats, not their ids."""
        rows, at = tf.unique(blocks.rows.values)
        starts = blocks.rows.row_starts()
        items = tf.gather(at, (blocks.list_items + starts[:, None]).values)
        sample_starts = tf.gather(starts, blocks.singles.value_rowids())[:, None]
        singles, sequences = (tf.gather(at, ids.values + sample_starts) for ids in (blocks.singles, blocks.sequences))
        whole = cls(*(column.values for column in blocks))
        return whole._replace(rows=rows, list_items=items, singles=singles, sequences=sequences)

    def as_batch(self) -> Batch:
        rest = self.singles, self.list_items, self.list_lengths, self.numbers, self.sequences
        inputs = tf.cond(
            tf.size(self.rows) > 0, lambda: Inputs(self.rows, *rest), lambda: Inputs.from_table_rows(*rest)
        )
        return Batch(inputs, self.labels, self.weights, self.row_ids, self.breakdowns)


class Breakdowns(NamedTuple):
    """Asks for the keys that evaluation needs: the group's, the request's, one field's and then each segment's."""

    segments: int = 0
    field: int | None = None


def decode(record: tf.Tensor, schema: Schema, table: tf.Tensor, breakdowns: Breakdowns | None = None) -> Block:
    """Parse one record, and look up the table rows of its keys.

    `table` is the handle of a `KeyMap.hash_table`.
    """
    stored = parse(record, schema, breakdowns.segments if breakdowns else 0)
    count, indices = tf.size(stored.row_ids), stored.indices

    def by_sample(columns: tf.Tensor, width: int) -> tf.Tensor:
        return tf.ensure_shape(tf.transpose(columns), [None, width])

    keys_per_field = tf.reshape(stored.keys_per_field, [schema.fields])
    starts = tf.cumsum(keys_per_field, exclusive=True)
    table_rows = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=stored.keys, default_value=-1)
    table_rows = tf.ensure_shape(table_rows, [None])
    admitted = table_rows >= 0
    # A record's keys are distinct, so only fallback rows could repeat: no search for the distinct rows is needed.
    beginning = tf.math.unsorted_segment_sum(tf.ones_like(starts), starts, tf.size(table_rows) + 1)
    at = tf.where(admitted, schema.fields + tf.cumsum(tf.cast(admitted, tf.int32)), tf.cumsum(beginning)[:-1]) - 1
    # An index past its field's keys would silently land on the next field's.
    inside = tf.reduce_all(tf.reduce_max(indices, 1) < keys_per_field[: schema.single_fields])
    with tf.control_dependencies([tf.Assert(inside, ["A record holds an index beyond its field's keys."])]):
        singles = tf.transpose(tf.gather(at, indices + starts[: schema.single_fields, None]))
    keys = tf.zeros([count, 0], tf.int64)
    if breakdowns is not None:
        field = breakdowns.field
        of_field = stored.keys[:0] if field is None else tf.gather(stored.keys, indices[field] + starts[field])
        named = (stored.groups, stored.requests, of_field)
        filled = [tf.pad(column, [[0, count - tf.size(column)]], constant_values=ANONYMOUS) for column in named]
        keys = by_sample(tf.concat([filled, stored.segments], 0), len(named) + breakdowns.segments)
    return Block(
        rows=tf.concat([tf.range(schema.fields), tf.gather(table_rows, tf.where(admitted)[:, 0])], 0),
        list_items=tf.gather(at, stored.list_indices),
        list_lengths=by_sample(stored.list_lengths, len(schema.lists)),
        singles=tf.ensure_shape(singles, [None, schema.single_fields]),
        sequences=tf.ensure_shape(tf.gather(at, stored.sequences), [None, schema.sequence_items]),
        numbers=by_sample(stored.numbers, schema.numbers),
        labels=tf.cast(by_sample(stored.labels, len(schema.labels)), tf.float32),
        weights=stored.weights,
        row_ids=stored.row_ids,
        breakdowns=keys,
    )
