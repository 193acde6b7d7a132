"""The deep half of Wide & Deep, and the parts of it that other networks share."""

from collections.abc import Sequence

import keras
import tensorflow as tf


def side_by_side(fields: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
    """Flatten the embeddings and append the numbers, which gives the shape [N, fields * embedding_dim + D]."""
    return tf.concat([_flat(fields), numbers], 1)


def _flat(fields: tf.Tensor) -> tf.Tensor:
    return tf.reshape(fields, [tf.shape(fields)[0], fields.shape[1] * fields.shape[2]])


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

    def build(self, fields_shape: tuple[int, int, int], numbers_shape: tuple[int, int]) -> None:
        self.stack(tf.zeros([1, fields_shape[1] * fields_shape[2] + numbers_shape[1]]))

    def call(self, fields: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
        if 0 in (fields.shape[1], numbers.shape[1]):  # oneDNN aborts the process on a fused product of nothing.
            return self.stack(side_by_side(fields, numbers))
        first, *others = self.stack.steps
        flat = _flat(fields)
        # Two separate products avoid concatenating the inputs and splitting their gradients.
        for_fields, for_numbers = tf.split(first.kernel, [flat.shape[1], numbers.shape[1]])
        # With the bias inside the sum, TensorFlow fails to fuse this for oneDNN, and gives up its later optimisations.
        values = tf.nn.relu(tf.nn.bias_add(tf.matmul(numbers, for_numbers) + tf.matmul(flat, for_fields), first.bias))
        for layer in others:
            values = layer(values)
        return values
