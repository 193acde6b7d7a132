"""The arithmetic of one training step, which is the same compiled or not, and on any number of workers."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import tensorflow as tf

from freshrank.records.schema import UNKNOWN_LABEL
from freshrank_models.inputs.batch import TrainingBatch
from freshrank_models.networks.ranker import Ranker
from freshrank_models.training.optimizer import Optimizer

STEPS_BETWEEN_CHECKS = 16


class Tally(NamedTuple):
    """The totals of up to STEPS_BETWEEN_CHECKS steps."""

    rows: int
    steps: int
    loss: float
    waited: float  # the seconds in which no batch was ready


class Gradients(NamedTuple):
    table: tf.Tensor  # for each row that was looked up
    dense: list[tf.Tensor]
    loss: tf.Tensor


@dataclass(frozen=True)
class Step:
    ranker: Ranker
    optimizer: Optimizer
    on_plain_cpu: bool  # neither compiled nor on a GPU

    def take(self, batch: TrainingBatch) -> tf.Tensor:
        """Learn a batch whose rows are all on this device, and return its summed loss."""
        values = tf.gather(self.ranker.table.values, batch.inputs.rows)
        found = self.gradients(batch, values)
        self.optimizer.update_table(batch.inputs.rows, values, found.table)
        self.optimizer.update_dense(found.dense, batch.samples)
        return found.loss

    def gradients(self, batch: TrainingBatch, values: tf.Tensor) -> Gradients:
        """Differentiate the batch's loss. Its ids are indices into `values`, which are rows of the table."""
        ranker = self.ranker
        looked_up = tf.split(values, [ranker.model.vector_width, len(ranker.schema.labels)], 1)
        weights = tf.where(batch.labels == UNKNOWN_LABEL, 0.0, batch.weights[:, None])
        with tf.GradientTape() as tape:
            tape.watch(looked_up)
            logits = ranker.logits(batch.inputs, looked_up[0], looked_up[1], training=True, dropout=self._dropout)
            losses = tf.nn.sigmoid_cross_entropy_with_logits(batch.labels, logits)
            loss = tf.reduce_sum(losses * weights)
            # Keras adds regularisers to a mean loss, and this one is a sum.
            penalties = (tf.cast(each, tf.float32) for each in getattr(ranker.network, "losses", ()))
            loss += sum(penalties) * tf.reduce_sum(batch.weights)
        sparse, dense = tape.gradient(
            loss, (looked_up, ranker.dense_trainable), unconnected_gradients=tf.UnconnectedGradients.ZERO
        )
        table = tf.concat([self.summed_by_row(part, tf.shape(values)[0]) for part in sparse], 1)
        return Gradients(table, list(map(tf.convert_to_tensor, dense)), loss)

    def _dropout(self, fields: tf.Tensor) -> tf.Tensor:
        """The draws follow from the step's number, so that a retry makes the same ones."""
        train = self.optimizer.train
        if not train.dropout:
            return fields
        seed = tf.stack([tf.constant(train.seed, tf.int64), self.optimizer.steps])
        return tf.nn.experimental.stateless_dropout(fields, train.dropout, seed)

    def summed_by_row(self, gradient: tf.IndexedSlices | tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        if not isinstance(gradient, tf.IndexedSlices):
            return gradient
        if not self.on_plain_cpu:
            return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, rows)
        # A CPU does this sparse product five times as fast. XLA lacks it, and a GPU would build its pairs on the host.
        count = tf.size(gradient.indices, tf.int64)
        # One 64-bit addition builds the (row, position) pairs, because `stack` would copy them one by one.
        pairs = tf.bitcast(tf.cast(gradient.indices, tf.int64) + tf.range(0, count * (1 << 32), 1 << 32), tf.int32)
        shape = tf.stack([tf.cast(rows, tf.int64), count])
        return tf.raw_ops.SparseTensorDenseMatMul(
            a_indices=pairs, a_values=tf.ones([count]), a_shape=shape, b=gradient.values
        )


def tallied(steps: Iterator[tuple[tf.Tensor, float]]) -> Iterator[Tally]:
    """Add up steps, each given as a tensor of its samples and its loss, and the seconds that it waited for input."""
    while some := list(islice(steps, STEPS_BETWEEN_CHECKS)):
        results, waits = zip(*some, strict=True)
        rows, loss = tf.stack(results).numpy().sum(0, dtype=float)
        yield Tally(int(rows), len(some), float(loss), sum(waits))
