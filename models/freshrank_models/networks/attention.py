"""Lets the candidate attend to a sequence, after Zhou and others, "Deep Interest Network" (2018)."""

from typing import NamedTuple

import tensorflow as tf


class Attended(NamedTuple):
    """A sequence as a network sees it. B is N, or 1 if all N rows have the same items."""

    candidate: tf.Tensor  # [N, width]
    items: tf.Tensor  # [B, length, width], newest first
    mask: tf.Tensor  # [N, length], true where there is an item

    def for_each_row(self) -> "Attended":
        return self._replace(items=tf.broadcast_to(self.items, [tf.shape(self.mask)[0], *self.items.shape[1:]]))


class Attention(tf.Module):  # type: ignore[misc]
    """Sums a sequence's items, each weighted by sigmoid(candidate W item + the bias of its place).

    As in the paper the weights are not normalised, so the sum shows how much of the history bears on the candidate.
    The paper's activation unit has a hidden layer for each pair. This one is bilinear, so a request is one product.
    """

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.likeness = tf.Variable(tf.eye(width), name="likeness")
        self.recency = tf.Variable(tf.zeros([length]), name="recency")

    def __call__(self, sequence: Attended) -> tf.Tensor:
        """Return one vector for each row, of shape [N, width]."""
        rows, lists = tf.shape(sequence.candidate)[0], tf.shape(sequence.items)[0]
        (_, length, width), sharing = sequence.items.shape, rows // tf.maximum(lists, 1)
        queries = tf.reshape(sequence.candidate @ self.likeness, [lists, sharing, width])
        scores = tf.reshape(tf.matmul(queries, sequence.items, transpose_b=True), [rows, length])
        present = tf.cast(sequence.mask, tf.float32)
        scale = tf.math.rsqrt(tf.maximum(tf.reduce_sum(present, 1, keepdims=True), 1))
        weights = 2 * tf.sigmoid(scores + self.recency) * present * scale
        return tf.reshape(tf.reshape(weights, [lists, sharing, length]) @ sequence.items, [rows, width])
