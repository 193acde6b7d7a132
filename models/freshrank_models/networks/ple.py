"""PLE: each label has experts of its own beside shared ones, so that one label's gain is not another's loss.

Tang and others, "Progressive Layered Extraction" (2020), equations 2 to 6.
"""

from collections.abc import Sequence

import keras
import tensorflow as tf

from freshrank_models.networks.deep import Stack, side_by_side


class Extraction(keras.layers.Layer):  # type: ignore[misc]
    """One level of experts. Label k mixes its own and the shared experts' outputs by softmax(W(k) x(k)).

    It takes and returns one tensor for each label, then a shared one. The shared output mixes all experts, and
    the `last` level leaves it out.
    """

    def __init__(self, width: int, experts: int, labels: int, last: bool) -> None:
        super().__init__()
        self.width, self.experts = width, experts
        # A group's experts read the same input, so they are one wide layer.
        self.groups = [keras.layers.Dense(experts * width, "relu") for _ in range(labels + 1)]
        choices = [2 * experts] * labels + ([] if last else [(labels + 1) * experts])
        self.gates = [keras.layers.Dense(count, "softmax", use_bias=False) for count in choices]

    def call(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        *own, shared = (
            tf.reshape(group(values), [-1, self.experts, self.width])
            for group, values in zip(self.groups, inputs, strict=True)
        )
        selected = [*([outputs, shared] for outputs in own), [*own, shared]]
        return [
            tf.reduce_sum(gate(values)[:, :, None] * tf.concat(outputs, 1), 1)
            for gate, values, outputs in zip(self.gates, inputs, selected, strict=False)
        ]


class ProgressiveLayeredExtraction(keras.layers.Layer):  # type: ignore[misc]
    """Each hidden width but the last makes a level, and the last makes each label's tower. One width is a level."""

    def __init__(self, hidden: Sequence[int], experts: int, labels: int) -> None:
        super().__init__()
        widths = hidden[:-1] or hidden
        self.levels = [Extraction(width, experts, labels, at == len(widths)) for at, width in enumerate(widths, 1)]
        self.towers = [Stack(hidden[len(widths) :], 1) for _ in range(labels)]

    def call(self, fields: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
        values = [side_by_side(fields, numbers)] * (len(self.towers) + 1)
        for level in self.levels:
            values = level(values)
        return tf.concat([tower(mixed) for tower, mixed in zip(self.towers, values, strict=True)], 1)
