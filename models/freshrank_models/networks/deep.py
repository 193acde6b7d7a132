"""The deep half of Wide & Deep."""

from collections.abc import Sequence

import keras
import tensorflow as tf


class Deep(keras.layers.Layer):  # type: ignore[misc]
    """a(l+1) = relu(W(l) a(l) + b(l)), where a(0) is all inputs side by side, then one linear output a label.

    Cheng and others, "Wide & Deep Learning for Recommender Systems" (2016), equations 2 and 3.
    """

    def __init__(self, hidden: Sequence[int], labels: int) -> None:
        super().__init__()
        self.stack = [*(keras.layers.Dense(width, "relu") for width in hidden), keras.layers.Dense(labels)]

    def call(self, fields: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(fields, [tf.shape(numbers)[0], fields.shape[1] * fields.shape[2]])
        values = tf.concat([flat, numbers], 1)
        for layer in self.stack:
            values = layer(values)
        return values
