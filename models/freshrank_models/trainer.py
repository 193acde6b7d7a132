"""The training step: Adagrad on the table rows that a batch uses, and Adam on everything else."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.errors import PermanentError
from freshrank_models.batch import Batch
from freshrank_models.ranker import Ranker

# The loss is summed, not averaged, so a key's step does not shrink as the batch grows.
TABLE_RATE = 0.05
VECTOR_ACCUMULATOR, WIDE_ACCUMULATOR = 0.01, 1.0
DENSE_RATE = 0.001
FULL_RATE_BATCH = 256
FINAL_PACE = 0.1
BETAS = (0.9, 0.999)
STEPS_BETWEEN_CHECKS = 16


@dataclass(frozen=True)
class Progress:
    rows: int
    steps: int
    loss: float  # a row, over all labels
    seconds: float


class Trainer:
    def __init__(self, ranker: Ranker, squared_gradients: NDArray[np.float32] | None = None) -> None:
        self.ranker = ranker
        inherited = tf.zeros_like(ranker.table) if squared_gradients is None else squared_gradients
        self.accumulators = tf.Variable(inherited + self._initial_accumulators())
        self._pace = tf.Variable(1.0)
        self.moments = [[tf.Variable(tf.zeros_like(weight)) for _ in BETAS] for weight in ranker.dense_trainable]
        self.beta_powers = tf.Variable(BETAS)
        self._steps = tf.function(self._take_steps, autograph=False)

    @property
    def adam_state(self) -> list[tf.Variable]:
        return [self.beta_powers, *(moment for pair in self.moments for moment in pair)]

    def squared_gradients(self) -> NDArray[np.float32]:
        """Adagrad's state, less what it starts with."""
        return np.asarray(self.accumulators.numpy() - self._initial_accumulators())

    def _initial_accumulators(self) -> NDArray[np.float32]:
        widths = [self.ranker.model.vector_width, len(self.ranker.schema.labels)]
        return np.repeat(
            np.array([VECTOR_ACCUMULATOR, WIDE_ACCUMULATOR * self.ranker.wide_gain**2], np.float32), widths
        )

    def learn(
        self, batches: tf.data.Dataset, expected_steps: float, report: Callable[[Progress], None] | None = None
    ) -> Progress:
        """One pass. Stops within a few steps if the loss ceases to be a number."""
        iterator, started = iter(batches), time.perf_counter()
        rows, steps, total = 0, 0, 0.0
        while True:
            # Slowing down over the second half leaves the model calibrated to the pass, not to its last few batches.
            left = 1 - (steps + STEPS_BETWEEN_CHECKS / 2) / max(expected_steps, 1)
            self._pace.assign(min(max(2 * left, FINAL_PACE), 1))
            new_rows, new_steps, loss = self._steps(iterator)
            rows, steps, total = rows + int(new_rows), steps + int(new_steps), total + float(loss)
            if not math.isfinite(total):
                raise PermanentError(f"Training diverged by step {steps}: the loss is {total}. Nothing was exported.")
            progress = Progress(rows, steps, total / max(rows, 1), time.perf_counter() - started)
            if new_steps < STEPS_BETWEEN_CHECKS:
                return progress
            if report:
                report(progress)

    def step(self, batch: Batch) -> tf.Tensor:
        ranker = self.ranker
        looked_up = ranker.look_up(batch.inputs.rows)
        with tf.GradientTape() as tape:
            tape.watch(looked_up)
            logits = ranker.logits(batch.inputs, *looked_up, training=True)
            losses = tf.nn.sigmoid_cross_entropy_with_logits(batch.labels, logits)
            loss = tf.reduce_sum(losses * batch.weights[:, None])
            # Keras adds regularisers to a mean loss, and this one is a sum.
            loss += sum(getattr(ranker.network, "losses", ())) * tf.reduce_sum(batch.weights)
        sparse, dense = tape.gradient(
            loss, (looked_up, ranker.dense_trainable), unconnected_gradients=tf.UnconnectedGradients.ZERO
        )
        self._update_table(batch.inputs.rows, sparse)
        self._update_dense(dense, tf.cast(tf.size(batch.weights), tf.float32))
        return loss

    def _take_steps(self, iterator: tf.data.Iterator) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        def more(_rows: tf.Tensor, steps: tf.Tensor, _loss: tf.Tensor, ended: tf.Tensor) -> tf.Tensor:
            return (steps < STEPS_BETWEEN_CHECKS) & ~ended

        def advance(rows: tf.Tensor, steps: tf.Tensor, loss: tf.Tensor, _ended: tf.Tensor) -> tf.Tensor:
            upcoming = iterator.get_next_as_optional()

            def take() -> tuple[tf.Tensor, ...]:
                batch = upcoming.get_value()
                return rows + tf.size(batch.row_ids), steps + 1, loss + self.step(batch), tf.constant(False)

            return tf.cond(upcoming.has_value(), take, lambda: (rows, steps, loss, tf.constant(True)))

        rows, steps, loss, _ = tf.while_loop(more, advance, (0, 0, 0.0, False))
        return rows, steps, loss

    def _update_table(self, rows: tf.Tensor, gradients: tuple[tf.IndexedSlices, ...]) -> None:
        # Keras's optimisers would touch every row of the table; this kernel touches only those given.
        tf.raw_ops.ResourceSparseApplyAdagradV2(
            var=self.ranker.table.handle,
            accum=self.accumulators.handle,
            lr=TABLE_RATE,
            epsilon=1e-7,
            grad=tf.concat([_summed_by_row(gradient, tf.size(rows)) for gradient in gradients], 1),
            indices=rows,
        )

    def _update_dense(self, gradients: list[tf.Tensor], rows: tf.Tensor) -> None:
        # Adam takes steps of one size however noisy the gradient, so a small batch is given a lower rate.
        rate = DENSE_RATE * self._pace * tf.sqrt(tf.minimum(rows / FULL_RATE_BATCH, 1))
        powers = self.beta_powers.read_value()
        for weight, (first, second), gradient in zip(self.ranker.dense_trainable, self.moments, gradients, strict=True):
            tf.raw_ops.ResourceApplyAdam(
                var=weight.handle,
                m=first.handle,
                v=second.handle,
                beta1_power=powers[0],
                beta2_power=powers[1],
                lr=rate,
                beta1=BETAS[0],
                beta2=BETAS[1],
                epsilon=1e-7,
                grad=gradient,
            )
        self.beta_powers.assign(powers * BETAS)


def _summed_by_row(gradient: tf.IndexedSlices | tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, rows)
    return gradient
