"""Parses a record of either layout into arrays of full width. `docs/records.md` describes the layouts."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from freshrank.records.packing import FLOAT_WIDTH, NARROW_KEYS
from freshrank.records.schema import Schema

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
        places = [tf.gather(lists[:, : each.length], which_lists[at]) for at, each in enumerate(schema.sequences)]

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
