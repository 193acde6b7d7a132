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

    @classmethod
    def from_table_rows(
        cls, singles: tf.Tensor, list_items: tf.Tensor, list_lengths: tf.Tensor, numbers: tf.Tensor
    ) -> "Inputs":
        rows, at = tf.unique(tf.concat([tf.reshape(singles, [-1]), list_items], 0))
        count = tf.size(singles)
        singles_at = tf.ensure_shape(tf.reshape(at[:count], tf.shape(singles)), singles.shape)
        return cls(rows, singles_at, at[count:], list_lengths, numbers)


class Batch(NamedTuple):
    inputs: Inputs
    labels: tf.Tensor  # [N, labels]
    weights: tf.Tensor  # [N]
    row_ids: tf.Tensor  # [N]
    breakdowns: tf.Tensor  # [N, 0] in training; in scoring, the keys of the group and of each segment


class TrainingBatch(NamedTuple):
    """The part of a batch that a training step uses."""

    inputs: Inputs
    labels: tf.Tensor
    weights: tf.Tensor
    samples: tf.Tensor  # how many of the N are not padding, as a float

    @classmethod
    def of(cls, batch: Batch) -> "TrainingBatch":
        return cls(batch.inputs, batch.labels, batch.weights, tf.cast(tf.size(batch.weights), tf.float32))
