"""The model: one table for every feature, a linear (wide) part, and a network."""

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.records.moments import Moments
from freshrank.records.schema import Schema
from freshrank.spec import Model
from freshrank_models.batch import Inputs
from freshrank_models.key_map import KeyMap
from freshrank_models.networks.deep import Deep

SEED = 0
INITIAL_SPREAD = 0.01
CLIP_DEVIATIONS = 6.0


class Ranker(tf.Module):  # type: ignore[misc]
    """A table row is a key's vector followed by its wide weight for each label."""

    def __init__(self, schema: Schema, model: Model, key_map: KeyMap, table: NDArray[np.float32]) -> None:
        super().__init__()
        keras.utils.set_random_seed(SEED)
        self.schema, self.model, self.key_map = schema, model, key_map
        numeric, labels = len(schema.features.numeric), len(schema.labels)
        self.table = tf.Variable(table, name="table")
        self.mean = tf.Variable(tf.zeros([numeric]), trainable=False, name="mean")
        self.deviation = tf.Variable(tf.ones([numeric]), trainable=False, name="deviation")
        self.bias = tf.Variable(tf.zeros([labels]), name="bias")
        self.slopes = tf.Variable(tf.zeros([2 * numeric, labels]), name="slopes")
        self.network = Deep(model.hidden, labels)
        self.network(tf.zeros([1, schema.fields, model.embedding_dim]), tf.zeros([1, 2 * numeric]))

    @classmethod
    def untrained(
        cls, schema: Schema, model: Model, key_map: KeyMap, moments: Moments, label_rates: NDArray[np.float64]
    ) -> "Ranker":
        """A model that scores every row at about its label's rate."""
        table = np.random.default_rng(SEED).random((key_map.rows, model.embedding_dim + len(schema.labels)), np.float32)
        table -= 0.5
        table *= 2 * INITIAL_SPREAD
        table[:, model.embedding_dim :] = 0
        ranker = cls(schema, model, key_map, table)
        mean, deviation = moments.mean_and_deviation()
        ranker.mean.assign(mean)
        ranker.deviation.assign(deviation)
        ranker.bias.assign(np.log(label_rates / (1 - label_rates)).astype(np.float32))
        return ranker

    @property
    def dense_trainable(self) -> list[tf.Variable]:
        return [self.bias, self.slopes, *(weight.value for weight in self.network.trainable_weights)]

    @property
    def dense_state(self) -> list[tf.Variable]:
        """Every variable but the table, in a fixed order."""
        return [self.mean, self.deviation, self.bias, self.slopes, *(weight.value for weight in self.network.weights)]

    def scores(self, inputs: Inputs) -> tf.Tensor:
        """Probabilities, [N, labels]."""
        return tf.sigmoid(self.logits(inputs, *self.look_up(inputs.rows), training=False))

    def look_up(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The vectors and the wide weights of these rows."""
        found, width = tf.gather(self.table, rows), self.model.embedding_dim
        return found[:, :width], found[:, width:]

    def logits(self, inputs: Inputs, vectors: tf.Tensor, wide: tf.Tensor, training: bool) -> tf.Tensor:
        numbers = self._scale(inputs.numbers)
        linear = tf.reduce_sum(_by_field(wide, inputs), 1) + numbers @ self.slopes + self.bias
        return linear + self.network(_by_field(vectors, inputs), numbers, training=training)

    def _scale(self, raw: tf.Tensor) -> tf.Tensor:
        """Signed log, standardised and clipped, beside a flag for each missing value: [N, 2 * numeric features]."""
        missing = tf.math.is_nan(raw)
        standard = (tf.sign(raw) * tf.math.log1p(tf.abs(raw)) - self.mean) / self.deviation
        clipped = tf.clip_by_value(tf.where(missing, 0.0, standard), -CLIP_DEVIATIONS, CLIP_DEVIATIONS)
        return tf.concat([clipped, tf.cast(missing, tf.float32)], 1)


def _by_field(values: tf.Tensor, inputs: Inputs) -> tf.Tensor:
    """[N, fields, width]. A list gives its sum over the root of its length, and zero when it is empty."""
    singles = tf.gather(values, inputs.singles)
    lists = inputs.list_lengths.shape[1]
    if not lists:
        return singles
    lengths = tf.reshape(inputs.list_lengths, [-1])
    owners = tf.repeat(tf.range(tf.size(lengths)), lengths)
    sums = tf.math.unsorted_segment_sum(tf.gather(values, inputs.list_items), owners, tf.size(lengths))
    pooled = sums * tf.math.rsqrt(tf.cast(tf.maximum(lengths, 1), tf.float32))[:, None]
    return tf.concat([singles, tf.reshape(pooled, [-1, lists, values.shape[1]])], 1)
