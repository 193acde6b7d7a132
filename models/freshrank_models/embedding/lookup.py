"""Looks rows up, and pools them, in the way that suits the device.

On a CPU, each lookup is a product with a sparse matrix. That takes a third of the time of a gather, and its gradient
an eighth of that of a segment sum. XLA lacks the product, and a GPU would build its index pairs on the host.
"""

from dataclasses import dataclass

import tensorflow as tf

HIGH_HALF = 1 << 32


@dataclass(frozen=True)
class Lookup:
    """Each table has the shape [rows, width], and the ids are int32 indices into it."""

    by_product: bool = True

    def rows(self, table: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        """Return each id's row, in the shape [*ids.shape, width]."""
        if not self.by_product:
            return tf.gather(table, ids)
        found = _product(table, tf.reshape(ids, [-1]), _in_turn(count := tf.size(ids)), 1.0, count)
        return tf.reshape(found, [tf.shape(ids)[0], *ids.shape[1:], table.shape[1]])

    def row_sums(self, table: tf.Tensor, ids: tf.Tensor, weights: tf.Tensor | float) -> tf.Tensor:
        """Add up the weighted rows of ids [N, fields], in the shape [N, width]."""
        if not self.by_product:
            return tf.reduce_sum(tf.expand_dims(weights, -1) * tf.gather(table, ids), 1)
        return _product(table, ids, _in_turn(count := tf.shape(ids)[0])[:, None], weights, count)

    def sums(self, table: tf.Tensor, ids: tf.Tensor, owners: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """Add the row of `ids[i]` to the sum of `owners[i]`, in the shape [count, width]."""
        if not self.by_product:
            return tf.math.unsorted_segment_sum(tf.gather(table, ids), owners, count)
        return _product(table, ids, tf.cast(owners, tf.int64) * HIGH_HALF, 1.0, count)


def owners_of_items(lengths: tf.Tensor, items: tf.Tensor) -> tf.Tensor:
    """Number the list that each of so many items is in. Items beyond the last list belong to one more.

    `tf.repeat` would give the same, with a shape that depends on the values.
    """
    lengths = tf.reshape(lengths, [-1])
    return tf.cumsum(tf.math.unsorted_segment_sum(tf.ones_like(lengths), tf.cumsum(lengths), items + 1))[:-1]


def _in_turn(count: tf.Tensor) -> tf.Tensor:
    return tf.range(0, tf.cast(count, tf.int64) * HIGH_HALF, HIGH_HALF, tf.int64)


def _product(
    table: tf.Tensor, ids: tf.Tensor, owners: tf.Tensor, weights: tf.Tensor | float, count: tf.Tensor
) -> tf.Tensor:
    # One 64-bit addition builds the (id, owner) pairs, because `stack` would copy them one by one.
    pairs = tf.reshape(tf.cast(ids, tf.int64) + owners, [-1])
    sums = tf.raw_ops.SparseTensorDenseMatMul(
        a_indices=tf.bitcast(pairs, tf.int32),
        a_values=tf.fill([tf.size(ids)], weights) if isinstance(weights, float) else tf.reshape(weights, [-1]),
        a_shape=tf.cast([tf.shape(table)[0], count], tf.int64),
        b=table,
        adjoint_a=True,
    )
    return tf.ensure_shape(sums, [None, table.shape[1]])
