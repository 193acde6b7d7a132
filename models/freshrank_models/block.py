"""Samples on their way from a record to a batch."""

from typing import NamedTuple

import tensorflow as tf

from freshrank.records.schema import Schema

_STORED_AS = {
    "keys": tf.int64,
    "keys_per_field": tf.int32,
    "indices": tf.uint16,
    "list_lengths": tf.int32,
    "list_indices": tf.int32,
    "numbers": tf.float32,
    "labels": tf.uint8,
    "weights": tf.float32,
    "row_ids": tf.int64,
}


class Block(NamedTuple):
    """Any number of samples, with table rows in place of keys. All but `list_items` have one entry a sample."""

    list_items: tf.Tensor
    list_lengths: tf.Tensor
    singles: tf.Tensor
    numbers: tf.Tensor
    labels: tf.Tensor
    weights: tf.Tensor
    row_ids: tf.Tensor

    def cut(self, start: tf.Tensor, stop: tf.Tensor) -> "Block":
        first, last = (tf.reduce_sum(self.list_lengths[:at]) for at in (start, stop))
        return Block(self.list_items[first:last], *(column[start:stop] for column in self[1:]))

    def only(self, kept: tf.Tensor) -> "Block":
        items = self.list_items[tf.repeat(kept, tf.reduce_sum(self.list_lengths, 1))]
        at = tf.where(kept)[:, 0]
        return Block(items, *(tf.gather(column, at) for column in self[1:]))


def decode(record: tf.Tensor, schema: Schema, table: tf.lookup.StaticHashTable) -> Block:
    parsed = tf.io.parse_single_example(record, dict.fromkeys(_STORED_AS, tf.io.FixedLenFeature([], tf.string)))
    stored = {name: tf.io.decode_raw(parsed[name], dtype) for name, dtype in _STORED_AS.items()}
    count, lists = tf.size(stored["row_ids"]), len(schema.features.multi)

    def by_sample(name: str, width: int) -> tf.Tensor:
        return tf.ensure_shape(tf.transpose(tf.reshape(stored[name], [width, count])), [None, width])

    keys_per_field = tf.reshape(stored["keys_per_field"], [schema.fields])
    starts = tf.cumsum(keys_per_field, exclusive=True)
    found = table.lookup(stored["keys"])
    # An admitted key's row lies past all the fallback rows, and a miss is -1.
    rows = tf.maximum(found, tf.repeat(tf.range(schema.fields), keys_per_field))
    indices = tf.cast(by_sample("indices", schema.single_fields), tf.int32)
    # An index past its field's keys would silently land on the next field's.
    inside = tf.reduce_all(indices < keys_per_field[: schema.single_fields])
    with tf.control_dependencies([tf.Assert(inside, ["A record holds an index beyond its field's keys."])]):
        singles = tf.gather(rows, indices + starts[: schema.single_fields])
    return Block(
        list_items=tf.gather(rows, stored["list_indices"]),
        list_lengths=tf.ensure_shape(tf.reshape(stored["list_lengths"], [count, lists]), [None, lists]),
        singles=singles,
        numbers=by_sample("numbers", schema.numbers),
        labels=tf.cast(by_sample("labels", len(schema.labels)), tf.float32),
        weights=stored["weights"],
        row_ids=stored["row_ids"],
    )
