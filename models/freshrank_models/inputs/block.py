"""Decodes a record into a block of samples, which can be cut, filtered and turned into a batch."""

from typing import NamedTuple

import tensorflow as tf

from freshrank.records.schema import ANONYMOUS, Schema
from freshrank_models.inputs.batch import Batch, Inputs
from freshrank_models.inputs.parsing import parse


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
    found = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=stored.keys, default_value=-1)
    found = tf.ensure_shape(found, [None])
    admitted = found >= 0
    # A record's keys are distinct, so only fallback rows could repeat: no search for the distinct rows is needed.
    beginning = tf.math.unsorted_segment_sum(tf.ones_like(starts), starts, tf.size(found) + 1)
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
        filled = [tf.pad(each, [[0, count - tf.size(each)]], constant_values=ANONYMOUS) for each in named]
        keys = by_sample(tf.concat([filled, stored.segments], 0), len(named) + breakdowns.segments)
    return Block(
        rows=tf.concat([tf.range(schema.fields), tf.gather(found, tf.where(admitted)[:, 0])], 0),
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
