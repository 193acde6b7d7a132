"""The deep half of Wide & Deep, and the parts of it that other networks share."""

from collections.abc import Sequence

import keras
import tensorflow as tf


def side_by_side(fields: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
    """[N, fields * embedding_dim + D]."""
    return tf.concat([tf.reshape(fields, [tf.shape(numbers)[0], fields.shape[1] * fields.shape[2]]), numbers], 1)


class Stack(keras.layers.Layer):  # type: ignore[misc]
    """a(l+1) = relu(W(l) a(l) + b(l)), then a linear layer if `outputs` is given."""

    def __init__(self, hidden: Sequence[int], outputs: int | None = None) -> None:
        super().__init__()
        self.steps = [keras.layers.Dense(width, "relu") for width in hidden]
        self.steps += [keras.layers.Dense(outputs)] if outputs else []

    def call(self, values: tf.Tensor) -> tf.Tensor:
        for layer in self.steps:
            values = layer(values)
        return values


class Deep(keras.layers.Layer):  # type: ignore[misc]
    """Cheng and others, "Wide & Deep Learning for Recommender Systems" (2016), equations 2 and 3."""

    def __init__(self, hidden: Sequence[int], labels: int) -> None:
        super().__init__()
        self.stack = Stack(hidden, labels)

    def call(self, fields: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
        return self.stack(side_by_side(fields, numbers))
