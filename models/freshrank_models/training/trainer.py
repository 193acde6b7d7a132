"""The training step: Adagrad on the table rows that a batch uses, and Adam on everything else."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from freshrank.errors import PermanentError
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.embedding.disk_table import Rows
from freshrank_models.inputs.batch import Batch
from freshrank_models.networks.ranker import Ranker

# The loss is summed, not averaged, so a key's step does not shrink as the batch grows.
TABLE_RATE = 0.05
VECTOR_ACCUMULATOR, WIDE_ACCUMULATOR = 0.01, 1.0
DENSE_RATE = 0.001
FULL_RATE_BATCH = 256
FINAL_RATE_SCALE = 0.1
BETAS = (0.9, 0.999)
STEPS_BETWEEN_CHECKS = 16


@dataclass(frozen=True)
class Progress:
    rows: int = 0
    steps: int = 0
    passes: int = 0
    shards: int = 0  # in the passes that have ended
    summed_loss: float = 0
    seconds: float = 0
    waited: float = 0  # the part of `seconds` in which no batch was ready

    @property
    def loss(self) -> float:
        """Mean loss per row, summed over labels."""
        return self.summed_loss / self.rows if self.rows else math.nan


class _Tally(NamedTuple):
    rows: tf.Tensor
    steps: tf.Tensor
    loss: tf.Tensor
    waited: tf.Tensor
    upcoming: tf.experimental.Optional
    more: tf.Tensor  # whether any worker has a batch left


class _Gradients(NamedTuple):
    rows: tf.Tensor
    table: tf.Tensor  # for each of `rows`
    dense: list[tf.Tensor]
    loss: tf.Tensor
    samples: tf.Tensor


class Trainer:
    def __init__(self, ranker: Ranker, workers: WorkerGroup = WorkerGroup()) -> None:
        self.ranker, self.workers = ranker, workers
        self.initial_accumulators = np.repeat(
            np.array([VECTOR_ACCUMULATOR, WIDE_ACCUMULATOR * ranker.wide_gain**2], np.float32),
            [ranker.model.vector_width, len(ranker.schema.labels)],
        )
        self._accumulators = tf.Variable(tf.zeros([0, ranker.row_width]), shape=[None, ranker.row_width])
        self._rate_scale = tf.Variable(1.0)
        self.moments = [[tf.Variable(tf.zeros_like(weight)) for _ in BETAS] for weight in ranker.dense_trainable]
        self.beta_powers = tf.Variable(BETAS)
        self._steps = tf.function(self._take_steps, autograph=False)

    @property
    def device(self) -> str:
        return "GPU" if "GPU" in self._accumulators.device else "CPU"

    @property
    def adam_state(self) -> list[tf.Variable]:
        return [self.beta_powers, *(moment for pair in self.moments for moment in pair)]

    def load(self, rows: Rows) -> None:
        """Copy to the device the embedding rows that the next batches use."""
        self.ranker.table.values.assign(rows.values)
        self._accumulators.assign(rows.accumulators)

    def unload(self) -> Rows:
        """Copy the embedding rows to the host and free the device."""
        rows = Rows(self.ranker.table.values.numpy(), self._accumulators.numpy())
        self.load(Rows(rows.values[:0], rows.accumulators[:0]))
        return rows

    def learn(
        self,
        batches: tf.data.Dataset | tf.data.Iterator,
        expected_steps: float,
        before: Progress = Progress(),
        report: Callable[[Progress], None] = lambda _: None,
    ) -> Progress:
        """Train one pass. `expected_steps` is the whole run's, and sets the rate schedule. A NaN loss stops it."""
        started = time.perf_counter()
        iterator = iter(batches)
        upcoming = iterator.get_next_as_optional()
        done = replace(before, passes=before.passes + 1, waited=before.waited + time.perf_counter() - started)
        while True:
            # Slowing down over the second half leaves the model calibrated to the run, not to its last few batches.
            left = 1 - (done.steps + STEPS_BETWEEN_CHECKS / 2) / max(expected_steps, 1)
            self._rate_scale.assign(min(max(2 * left, FINAL_RATE_SCALE), 1))
            new = self._steps(iterator, upcoming)
            done = replace(
                done,
                rows=done.rows + int(new.rows),
                steps=done.steps + int(new.steps),
                summed_loss=done.summed_loss + float(new.loss),
                seconds=before.seconds + time.perf_counter() - started,
                waited=done.waited + float(new.waited),
            )
            if not math.isfinite(done.summed_loss):
                raise PermanentError(
                    f"Training diverged by step {done.steps}: the loss is {done.summed_loss}. Nothing was exported."
                )
            if not new.more:
                return done
            upcoming = new.upcoming
            report(done)

    def step(self, batch: Batch) -> tf.Tensor:
        looked_up = self.ranker.table.look_up(batch.inputs.rows)
        found = self._gradients(batch, looked_up)
        self._update_table(found.rows, tf.concat(looked_up, 1), found.table)
        self._update_dense(found.dense, found.samples)
        return found.loss

    def _gradients(self, batch: Batch, looked_up: tuple[tf.Tensor, tf.Tensor]) -> _Gradients:
        ranker, rows = self.ranker, batch.inputs.rows
        with tf.GradientTape() as tape:
            tape.watch(looked_up)
            logits = ranker.logits(batch.inputs, *looked_up, training=True)
            losses = tf.nn.sigmoid_cross_entropy_with_logits(batch.labels, logits)
            loss = tf.reduce_sum(losses * batch.weights[:, None])
            # Keras adds regularisers to a mean loss, and this one is a sum.
            penalties = (tf.cast(each, tf.float32) for each in getattr(ranker.network, "losses", ()))
            loss += sum(penalties) * tf.reduce_sum(batch.weights)
        sparse, dense = tape.gradient(
            loss, (looked_up, ranker.dense_trainable), unconnected_gradients=tf.UnconnectedGradients.ZERO
        )
        table = tf.concat([_summed_by_row(part, tf.size(rows)) for part in sparse], 1)
        samples = tf.cast(tf.size(batch.weights), tf.float32)
        return _Gradients(rows, table, list(map(tf.convert_to_tensor, dense)), loss, samples)

    def _take_steps(self, iterator: tf.data.Iterator, first: tf.experimental.Optional) -> _Tally:
        def advance(tally: _Tally) -> tuple[_Tally]:
            # Nothing in the step depends on this, so the next batch is fetched while the step runs.
            upcoming = iterator.get_next_as_optional()
            if self.workers.size == 1:
                batch = tally.upcoming.get_value()
                loss, rows, going_on = self.step(batch), tf.size(batch.row_ids), upcoming.has_value()
                # Asking a variable's shape comes after its update, and copies nothing.
                changed = [self.ranker.table.values, self._accumulators, *self.ranker.dense_trainable]
                waited = _wait_for(upcoming, [tf.raw_ops.VariableShape(input=each.handle) for each in changed])
            else:
                loss, rows, going_on, waited = self._step_together(tally.upcoming, upcoming)
            sums = tally.rows + rows, tally.steps + 1, tally.loss + loss, tally.waited + waited
            return (_Tally(*sums, upcoming, going_on),)

        def more(tally: _Tally) -> tf.Tensor:
            return (tally.steps < STEPS_BETWEEN_CHECKS) & tally.more

        nothing = _Tally(0, 0, 0.0, tf.constant(0, tf.float64), first, first.has_value() | (self.workers.size > 1))
        tally: _Tally = tf.while_loop(more, advance, (nothing,), parallel_iterations=1)[0]
        return tally

    def _step_together(self, current: tf.experimental.Optional, upcoming: tf.experimental.Optional) -> list[tf.Tensor]:
        """Take one synchronous step with the other workers. A worker that has no rows left contributes zeros.

        Return the total loss, the total rows, whether any worker has another batch, and this worker's wait for input.
        """
        ranker = self.ranker

        def of_batch() -> _Gradients:
            batch = current.get_value()
            return self._gradients(batch, ranker.table.look_up(batch.inputs.rows))

        def of_nothing() -> _Gradients:
            dense = [tf.zeros(weight.shape) for weight in ranker.dense_trainable]
            return _Gradients(tf.zeros([0], tf.int32), tf.zeros([0, ranker.row_width]), dense, 0.0, 0.0)

        own = tf.cond(current.has_value(), of_batch, of_nothing)
        waited = _wait_for(upcoming, [own.table, *own.dense])
        flag = tf.cast(upcoming.has_value(), tf.float32)
        summed, listed, sparse = self.workers.exchange([*own.dense, own.loss, own.samples, flag], own.rows, own.table)
        *dense, loss, samples, more = summed
        if ranker.schema.fields:
            rows, at = tf.unique(listed)
            gradient = _summed_by_row(tf.IndexedSlices(sparse, at), tf.size(rows))
            self._update_table(rows, tf.gather(ranker.table.values, rows), gradient)
        self._update_dense(dense, samples)
        return [loss, tf.cast(samples, tf.int32), more > 0, waited]

    def _update_table(self, rows: tf.Tensor, values: tf.Tensor, gradient: tf.Tensor) -> None:
        # Keras's optimisers would touch every row, and TensorFlow's sparse Adagrad kernel takes twice as long.
        squares = tf.gather(self._accumulators, rows) + tf.square(gradient)
        learnt = values - TABLE_RATE * gradient * tf.math.rsqrt(squares)
        for variable, new in ((self._accumulators, squares), (self.ranker.table.values, learnt)):
            tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=new)

    def _update_dense(self, gradients: list[tf.Tensor], rows: tf.Tensor) -> None:
        # Adam takes steps of one size however noisy the gradient, so a small batch is given a lower rate.
        rate = DENSE_RATE * self._rate_scale * tf.sqrt(tf.minimum(rows / FULL_RATE_BATCH, 1))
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


def _wait_for(batch: tf.experimental.Optional, work: list[tf.Tensor]) -> tf.Tensor:
    """Measure the seconds between the end of `work` and the arrival of the next batch."""
    with tf.control_dependencies(work):
        idle = tf.timestamp()
    with tf.control_dependencies([idle, batch.has_value()]):
        return tf.timestamp() - idle


def _summed_by_row(gradient: tf.IndexedSlices | tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Sum the gradients of each row. A CPU does this sparse product five times as fast as `unsorted_segment_sum`."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    count = tf.size(gradient.indices, tf.int64)
    # One 64-bit addition builds the (row, position) pairs, because `stack` would copy them one by one.
    pairs = tf.bitcast(tf.cast(gradient.indices, tf.int64) + tf.range(count) * (1 << 32), tf.int32)
    shape = tf.stack([tf.cast(rows, tf.int64), count])
    return tf.raw_ops.SparseTensorDenseMatMul(
        a_indices=pairs, a_values=tf.ones([count]), a_shape=shape, b=gradient.values
    )
