"""Deep & Cross networks: each cross layer raises the degree of the feature interactions by one."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from freshrank_models.networks.deep import Stack, side_by_side


class Cross(keras.layers.Layer):  # type: ignore[misc]
    """x(l+1) = x(0) (x(l) . w) + b + x(l).

    Wang and others, "Deep & Cross Network for Ad Click Predictions" (2017), equation 3.
    """

    def build(self, first_shape: tuple[int, int]) -> None:
        self.kernel = self.add_weight((first_shape[1], 1), "glorot_uniform")
        self.bias = self.add_weight((first_shape[1],), "zeros")

    def call(self, first: tf.Tensor, previous: tf.Tensor) -> tf.Tensor:
        return first * tf.matmul(previous, self.kernel) + self.bias + previous


class CrossV2(keras.layers.Layer):  # type: ignore[misc]
    """x(l+1) = x(0) * (W x(l) + b) + x(l), element by element. With a `rank`, W = U V^T.

    Wang and others, "DCN V2: Improved Deep & Cross Network" (2021), equations 1 and 2.
    """

    def __init__(self, rank: int | None) -> None:
        super().__init__()
        self.rank = rank

    def build(self, first_shape: tuple[int, int]) -> None:
        width = first_shape[1]
        self.down = self.add_weight((width, self.rank), "glorot_uniform") if self.rank else None
        self.up = self.add_weight((self.rank or width, width), "glorot_uniform")
        self.bias = self.add_weight((width,), "zeros")

    def call(self, first: tf.Tensor, previous: tf.Tensor) -> tf.Tensor:
        narrow = previous if self.down is None else tf.matmul(previous, self.down)
        return first * (tf.matmul(narrow, self.up) + self.bias) + previous


class DeepAndCross(keras.layers.Layer):  # type: ignore[misc]
    """Cross layers and hidden layers in parallel, with one linear layer over both."""

    def __init__(self, crosses: Sequence[keras.layers.Layer], hidden: Sequence[int], labels: int) -> None:
        super().__init__()
        self.crosses, self.deep, self.head = list(crosses), Stack(hidden), keras.layers.Dense(labels)

    def call(self, fields: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
        first = crossed = side_by_side(fields, numbers)
        for cross in self.crosses:
            crossed = cross(first, crossed)
        return self.head(tf.concat([crossed, self.deep(first)], 1))
