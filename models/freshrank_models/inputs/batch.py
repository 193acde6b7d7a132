"""The typed batch that a model is given."""

from typing import NamedTuple

import tensorflow as tf


class Inputs(NamedTuple):
    """The features of N samples. `rows` lists each table row that they use once, and the ids are indices into it."""

    rows: tf.Tensor  # [U]
    singles: tf.Tensor  # [N, single fields]
    list_items: tf.Tensor  # [items], sample after sample
    list_lengths: tf.Tensor  # [N, lists]
    numbers: tf.Tensor  # [N, numeric features], raw
    sequences: tf.Tensor  # [N, places]; in a request whose rows all have the same, [1, places]

    @classmethod
    def from_table_rows(
        cls,
        singles: tf.Tensor,
        list_items: tf.Tensor,
        list_lengths: tf.Tensor,
        numbers: tf.Tensor,
        sequences: tf.Tensor,
    ) -> "Inputs":
        ids = singles, list_items, sequences
        rows, at = tf.unique(tf.concat([tf.reshape(each, [-1]) for each in ids], 0))
        pieces = tf.split(at, [tf.size(each) for each in ids])
        singles, list_items, sequences = (
            tf.ensure_shape(tf.reshape(piece, tf.shape(each)), each.shape)
            for piece, each in zip(pieces, ids, strict=True)
        )
        return cls(rows, singles, list_items, list_lengths, numbers, sequences)


class Batch(NamedTuple):
    inputs: Inputs
    labels: tf.Tensor  # [N, labels]: 0, 1 or UNKNOWN_LABEL
    weights: tf.Tensor  # [N]
    row_ids: tf.Tensor  # [N]
    breakdowns: tf.Tensor  # [N, 0] in training; in scoring, the keys that `Breakdowns` describes


class TrainingBatch(NamedTuple):
    """The part of a batch that a training step uses."""

    inputs: Inputs
    labels: tf.Tensor
    weights: tf.Tensor
    samples: tf.Tensor  # how many of the N are not padding, as a float

    @classmethod
    def of(cls, batch: Batch) -> "TrainingBatch":
        return cls(batch.inputs, batch.labels, batch.weights, tf.cast(tf.size(batch.weights), tf.float32))
