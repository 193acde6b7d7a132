"""The ranking model: one embedding table for all features, a linear (wide) part, and a network."""

import inspect

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from freshrank import spec
from freshrank.errors import InputError, error_summary
from freshrank.features.keys import value_keys
from freshrank.records.schema import Schema
from freshrank.spec import Train
from freshrank_models.distributed.devices import has_bfloat16
from freshrank_models.embedding.lookup import Lookup, owners_of_items
from freshrank_models.inputs.batch import Inputs
from freshrank_models.layers import Attended, Attention, Curves, Rates
from freshrank_models.model import Dropout, Model
from freshrank_models.networks import build_network

CLIP_DEVIATIONS = 6.0
# A wide cross has no vector to help it, so its weight must move faster than the others.
WIDE_CROSS_GAIN = 4.0


class Ranker(Model):
    """Each label's logit is the sum of the linear part's and the network's."""

    def __init__(self, schema: Schema, architecture: spec.Model, train: Train | None = None) -> None:
        """Without `train` it is only for scoring, and is not seeded, since that empties TensorFlow's kernel cache."""
        super().__init__(schema, architecture)
        if train:
            keras.utils.set_random_seed(train.seed)
        labels = len(schema.labels)
        # A missing flag for each numeric feature, and one for each vector, from its first entry.
        self._flagged = tuple(schema.number_starts.values())
        self.rates = Rates(schema) if schema.counters else None
        scaled = schema.numbers + len(self._flagged) + (self.rates.count if self.rates else 0)
        # This gain scales the wide weights' steps. All fields' steps add up, so with many fields they must be small.
        self.wide_gain = min(max(16 / max(schema.fields - len(schema.wide_only), 1), 1), 5)
        self.field_gains = np.array(
            [WIDE_CROSS_GAIN if name in schema.wide_only else self.wide_gain for name in schema.field_of], np.float32
        )
        self.mean = tf.Variable(tf.zeros([schema.numbers]), trainable=False, name="mean")
        self.deviation = tf.Variable(tf.ones([schema.numbers]), trainable=False, name="deviation")
        # Which numbers training has seen any history for. The weights of the others are still random.
        self.informed = tf.Variable(np.ones(schema.numbers, np.bool_), trainable=False) if schema.from_history else None
        self.bias = tf.Variable(tf.zeros([labels]), name="bias")
        self.slopes = tf.Variable(tf.zeros([scaled, labels]), name="slopes")
        # bfloat16 has the range of float32, so the loss needs no scaling.
        is_mixed = train and (has_bfloat16() if train.mixed_precision == "auto" else train.mixed_precision)
        keras.config.set_dtype_policy("mixed_bfloat16" if is_mixed else "float32")
        self.network = build_network(architecture, labels)
        self.attention: dict[str, Attention] = {}
        if self.network is not None:
            # A custom network that asks for the sequences attends to them in its own way.
            self._wants_sequences = "sequences" in inspect.signature(self.network.call).parameters
            if not self._wants_sequences:
                width = architecture.vector_width
                self.attention = {feature.name: Attention(width, feature.length) for feature in schema.sequences}
            self._build(tf.zeros([2, scaled]))
        keras.config.set_dtype_policy("float32")
        self.curves = Curves(len(schema.features.numeric), labels) if schema.features.numeric else None

    def scores(self, inputs: Inputs) -> tf.Tensor:
        """Return the outputs of shape [N, labels], with training-only features set to their constants."""
        return self.scores_as_logged(self._with_constants(inputs))

    def scores_as_logged(self, inputs: Inputs) -> tf.Tensor:
        """Return the outputs for the given values of training-only features. Only these match logged labels."""
        if self.informed is not None:
            unknown = np.zeros(self.schema.numbers, np.float32)
            unknown[[self.schema.number_starts[counter.name] for counter in self.schema.counters]] = np.nan
            inputs = inputs._replace(numbers=tf.where(self.informed, inputs.numbers, unknown))
        return self.outputs(self.logits(inputs, *self.table.look_up(inputs.rows)))

    def logits(
        self,
        inputs: Inputs,
        vectors: tf.Tensor,
        wide: tf.Tensor,
        dropout: Dropout | None = None,
        lookup: Lookup = Lookup(),
    ) -> tf.Tensor:
        return self.logits_of_scaled(inputs, self.scaled(inputs.numbers), vectors, wide, dropout, lookup)

    def logits_of_scaled(
        self,
        inputs: Inputs,
        numbers: tf.Tensor,
        vectors: tf.Tensor,
        wide: tf.Tensor,
        dropout: Dropout | None = None,
        lookup: Lookup = Lookup(),
    ) -> tf.Tensor:
        of_singles, of_lists = np.split(self.field_gains, [self.schema.single_fields])
        gains = tf.gather(of_singles[None], tf.zeros(tf.shape(numbers)[:1], tf.int32))  # Broadcasting is slower.
        linear = lookup.row_sums(wide, inputs.singles, gains) + numbers @ self.slopes + self.bias
        linear += tf.reduce_sum(of_lists[:, None] * _pooled(wide, inputs, lookup), 1) if self.schema.lists else 0
        linear += self.curves(numbers, lookup) if self.curves else 0
        if self.network is None:
            return linear
        fields, sequences = (
            lookup.rows(vectors, self._for_network(inputs.singles)),
            self._sequences(inputs, vectors, lookup),
        )
        fields = tf.concat([fields, _pooled(vectors, inputs, lookup)], 1) if self.schema.lists else fields
        return linear + self._deep(dropout(fields) if dropout else fields, sequences, numbers, dropout is not None)

    def _for_network(self, singles: tf.Tensor) -> tf.Tensor:
        if not self.schema.wide_only:
            return singles
        crosses = [self.schema.field_of[name] for name in self.schema.wide_only]  # They follow each other.
        return tf.concat([singles[:, : min(crosses)], singles[:, max(crosses) + 1 :]], 1)

    def _deep(self, fields: tf.Tensor, sequences: dict[str, Attended], numbers: tf.Tensor, training: bool) -> tf.Tensor:
        assert self.network is not None
        more = {}
        if self._wants_sequences:
            more["sequences"] = {name: sequence.for_each_row() for name, sequence in sequences.items()}
        elif sequences:
            attended = [self.attention[name](sequence) for name, sequence in sequences.items()]
            fields = tf.concat([fields, tf.stack(attended, 1)], 1)
        return tf.cast(self.network(fields, numbers, training=training, **more), tf.float32)

    def _sequences(self, inputs: Inputs, vectors: tf.Tensor, lookup: Lookup) -> dict[str, Attended]:
        schema, attended, start = self.schema, {}, 0
        for feature in schema.sequences:
            candidate = lookup.rows(vectors, inputs.singles[:, schema.field_of[feature.of]])
            items = lookup.rows(vectors, inputs.sequences[:, start : start + feature.length])
            lengths = inputs.numbers[:, schema.number_starts[feature.name], None]
            attended[feature.name] = Attended(candidate, items, np.arange(feature.length, dtype=np.float32) < lengths)
            start += feature.length
        return attended

    def _build(self, numbers: tf.Tensor) -> None:
        """Call the network once, to create its weights and to check that a custom one returns the right shape."""
        schema, width, (rows, _) = self.schema, self.architecture.vector_width, numbers.shape
        sequences = {
            feature.name: Attended(
                tf.zeros([rows, width]),
                tf.zeros([rows, feature.length, width]),
                tf.ones([rows, feature.length], tf.bool),
            )
            for feature in schema.sequences
        }
        fields = tf.zeros([rows, schema.fields - len(schema.wide_only), width])
        try:
            shape = tuple(self._deep(fields, sequences, numbers, False).shape)
        except Exception as error:
            problem = f"model.network: calling it with (fields, numbers) failed: {error_summary(error)}."
            raise InputError(problem) from error
        if shape != (wanted := (rows, len(schema.labels))):
            raise InputError(f"model.network must return [rows, labels], here {wanted}, and gave {shape}.")

    def _with_constants(self, inputs: Inputs) -> Inputs:
        schema = self.schema
        rows, singles, numbers = inputs.rows, inputs.singles, inputs.numbers
        for column, constant in schema.features.training_only.items():
            if column in schema.number_starts:
                numbers = tf.where(np.arange(schema.numbers) == schema.number_starts[column], float(constant), numbers)
            else:
                field = schema.field_of[column]
                row = self.key_map.find(value_keys(column, pa.array([str(constant)])), np.array([field]))
                singles = tf.where(np.arange(self.schema.single_fields) == field, tf.size(rows), singles)
                rows = tf.concat([rows, row.astype(np.int32)], 0)
        return inputs._replace(rows=rows, singles=singles, numbers=numbers)

    def scaled(self, raw: tf.Tensor) -> tf.Tensor:
        """Take the signed logarithm of the numbers, standardise and clip it, and append missing flags and rates."""
        missing = tf.math.is_nan(raw)
        standard = (tf.sign(raw) * tf.math.log1p(tf.abs(raw)) - self.mean) / self.deviation
        clipped = tf.clip_by_value(tf.where(missing, 0.0, standard), -CLIP_DEVIATIONS, CLIP_DEVIATIONS)
        one_each = len(self._flagged) == self.schema.numbers
        flags = missing if one_each else tf.gather(missing, np.array(self._flagged, np.int32), axis=1)
        return tf.concat([clipped, tf.cast(flags, tf.float32), *([self.rates(raw)] if self.rates else [])], 1)


def _pooled(values: tf.Tensor, inputs: Inputs, lookup: Lookup) -> tf.Tensor:
    """Pool each list as its sum over the root of its length, in the shape [N, lists, width]."""
    lengths = tf.reshape(inputs.list_lengths, [-1])
    owners = owners_of_items(lengths, tf.size(inputs.list_items))
    sums = lookup.sums(values, inputs.list_items, owners, tf.size(lengths) + 1)[:-1]  # The last is the padding's.
    pooled = sums * tf.math.rsqrt(tf.cast(tf.maximum(lengths, 1), tf.float32))[:, None]
    return tf.reshape(pooled, [-1, inputs.list_lengths.shape[1], values.shape[1]])
