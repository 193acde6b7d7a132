"""The networks that a spec can choose: Wide & Deep, DCN, DCN V2, PLE, or a Keras layer of the user's.

A network maps `fields` [N, fields, embedding_dim] and scaled `numbers` [N, D] to logits [N, labels].
"""

import importlib
from collections.abc import Sequence

import keras
import tensorflow as tf

from freshrank.errors import InputError, error_summary
from freshrank.spec import Model


def side_by_side(fields: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
    """Flatten the embeddings and append the numbers, which gives the shape [N, fields * embedding_dim + D]."""
    return tf.concat([tf.reshape(fields, [tf.shape(fields)[0], fields.shape[1] * fields.shape[2]]), numbers], 1)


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
    """Cross and hidden layers in parallel, under one linear layer. Each cross raises the interactions' degree by 1."""

    def __init__(self, crosses: Sequence[keras.layers.Layer], hidden: Sequence[int], labels: int) -> None:
        super().__init__()
        self.crosses, self.deep, self.head = list(crosses), Stack(hidden), keras.layers.Dense(labels)

    def call(self, fields: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
        first = crossed = side_by_side(fields, numbers)
        for cross in self.crosses:
            crossed = cross(first, crossed)
        return self.head(tf.concat([crossed, self.deep(first)], 1))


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
        *of_labels, shared = (
            tf.reshape(group(values), [-1, self.experts, self.width])
            for group, values in zip(self.groups, inputs, strict=True)
        )
        selected = [*([outputs, shared] for outputs in of_labels), [*of_labels, shared]]
        return [
            tf.reduce_sum(gate(values)[:, :, None] * tf.concat(outputs, 1), 1)
            for gate, values, outputs in zip(self.gates, inputs, selected, strict=False)
        ]


class ProgressiveLayeredExtraction(keras.layers.Layer):  # type: ignore[misc]
    """Each label has experts of its own beside shared ones, so that one label's gain is not another's loss.

    Each hidden width but the last makes a level, and the last makes each label's tower. One width is a level.
    Tang and others, "Progressive Layered Extraction" (2020), equations 2 to 6.
    """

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


def build_network(model: Model, labels: int) -> keras.layers.Layer | None:
    """Build the spec's network. Return None for `wide`, which is the ranker's linear part alone."""
    match model.kind:
        case "wide":
            return None
        case "wide_deep":
            return Deep(model.hidden, labels)
        case "dcn":
            return DeepAndCross([Cross() for _ in range(model.cross_layers)], model.hidden, labels)
        case "dcn_v2":
            return DeepAndCross([CrossV2(model.rank) for _ in range(model.cross_layers)], model.hidden, labels)
        case "ple":
            return ProgressiveLayeredExtraction(model.hidden, model.experts, labels)
        case "custom":
            return _custom(str(model.network), labels)


def _custom(path: str, labels: int) -> keras.layers.Layer:
    module, _, name = path.partition(":")
    try:
        network = getattr(importlib.import_module(module), name)(labels=labels)
    except Exception as error:
        raise InputError(
            f"model.network: {path}(labels={labels}) failed: {error_summary(error)}. Correct it."
        ) from error
    if not isinstance(network, keras.layers.Layer):
        raise InputError(f"model.network: {path} must be a Keras layer or model, got {type(network).__name__}.")
    return network
