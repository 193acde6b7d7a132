"""One training step: the gradients of the model's loss, then Adagrad on the batch's table rows and Adam on the rest.

The arithmetic is the same compiled or not, and on any number of cores and workers. A lone worker's plain steps are
here too. `compiled_steps` has those of an accelerator, and `sharded_steps` those of several workers.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from freshrank.spec import Train
from freshrank_models.embedding.lookup import Lookup
from freshrank_models.inputs.batch import TrainingBatch
from freshrank_models.ranker import Ranker

# The loss is summed, not averaged, so a key's step does not shrink as the batch grows.
VECTOR_ACCUMULATOR, WIDE_ACCUMULATOR = 0.01, 1.0
# Between these batch sizes, Adam's rate is the spec's. Outside them it follows the root of the size, up to a limit.
PLAIN_RATE_BATCHES, HIGHEST_RATE_SCALE = (256, 4096), 4.0
BETAS = (0.9, 0.999)
STEPS_BETWEEN_CHECKS = 16


def dense_rate(rate: float, samples: tf.Tensor) -> tf.Tensor:
    """Adam takes steps of one size however noisy the gradient, so its rate must follow the batch."""
    by_size = tf.sqrt(samples / tf.clip_by_value(samples, *PLAIN_RATE_BATCHES))
    return rate * tf.minimum(by_size, HIGHEST_RATE_SCALE)


def adam_names(weights: Iterable[str]) -> list[str]:
    """Name Adam's variables for these weights."""
    return ["beta_powers", *(f"{moment}/{name}" for name in weights for moment in ("first", "second"))]


class Optimizer:
    def __init__(self, ranker: Ranker, train: Train) -> None:
        self._ranker, self.train = ranker, train
        self.initial_accumulators = np.repeat(
            np.array([VECTOR_ACCUMULATOR, WIDE_ACCUMULATOR * ranker.wide_gain**2], np.float32),
            [ranker.architecture.vector_width, len(ranker.schema.labels)],
        )
        self.accumulators = tf.Variable(tf.zeros([0, ranker.row_width]), shape=[None, ranker.row_width])
        self.rate_scale = tf.Variable(1.0)
        self.steps = tf.Variable(0, dtype=tf.int64)  # of this run; counted only where dropout needs it
        self.weights = ranker.trainable_weights
        self.moments = {
            name: [tf.Variable(tf.zeros_like(weight)) for _ in BETAS] for name, weight in self.weights.items()
        }
        self.beta_powers = tf.Variable(BETAS)

    @property
    def adam_state(self) -> dict[str, tf.Variable]:
        return dict(zip(adam_names(self.moments), chain([self.beta_powers], *self.moments.values()), strict=True))

    def update_table(self, rows: tf.Tensor, values: tf.Tensor, gradient: tf.Tensor) -> None:
        """Update distinct rows of the table, given their current values."""
        # Keras's optimisers would touch every row, and TensorFlow's sparse Adagrad kernel takes twice as long.
        squares = tf.gather(self.accumulators, rows) + tf.square(gradient)
        if self.train.weight_decay:
            # A batch lists rows that it does not use, such as the fallbacks, and those stay as they are.
            decay = self.train.weight_decay * values * tf.sign(tf.abs(gradient))
            learnt = values - self.train.embedding_rate * (gradient * tf.math.rsqrt(squares) + decay)
        else:
            learnt = values - self.train.embedding_rate * gradient * tf.math.rsqrt(squares)
        for variable, new in ((self.accumulators, squares), (self._ranker.table.values, learnt)):
            tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=new)

    def update_dense(self, gradients: list[tf.Tensor], samples: tf.Tensor) -> None:
        rate = dense_rate(self.train.learning_rate, samples) * self.rate_scale
        powers = self.beta_powers.read_value()
        for (name, weight), gradient in zip(self.weights.items(), gradients, strict=True):
            first, second = self.moments[name]
            if self.train.weight_decay and weight.shape.rank > 1:  # As in AdamW, which spares the biases.
                weight.assign_sub(rate * self.train.weight_decay * weight)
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
        if self.train.dropout:
            self.steps.assign_add(1)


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
    lookup: Lookup
    lanes: int = 1  # Each is a part of the batch, whose gradients one core computes.

    def take(self, batch: TrainingBatch) -> tf.Tensor:
        """Learn a batch whose rows are all on this device, and return its summed loss."""
        values = tf.gather(self.ranker.table.values, batch.inputs.rows)
        gradients = self.gradients(batch, values)
        self.optimizer.update_table(batch.inputs.rows, values, gradients.table)
        self.optimizer.update_dense(gradients.dense, batch.samples)
        return gradients.loss

    def gradients(self, batch: TrainingBatch, values: tf.Tensor) -> Gradients:
        """Differentiate the batch's loss. Its ids are indices into `values`, which are rows of the table.

        The lanes' gradients are added in a fixed order, so the result does not depend on which core is done first.
        """
        tables = tf.split(values, [self.ranker.architecture.vector_width, len(self.ranker.labels)], 1)
        if self.lanes == 1:
            sparse, dense, loss = self._differentiate(batch, tables, 0)
        else:
            traced = tf.function(self._differentiate, autograph=False)
            lanes = [traced(batch.lane(at, self.lanes), tables, tf.constant(at)) for at in range(self.lanes)]
            sparse, dense, loss = tf.nest.map_structure(lambda *parts: _summed_in_pairs(parts), *lanes)
        return Gradients(tf.concat(sparse, 1), dense, loss)

    def _differentiate(
        self, batch: TrainingBatch, tables: list[tf.Tensor], lane: tf.Tensor | int
    ) -> tuple[list[tf.Tensor], list[tf.Tensor], tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(tables)
            loss = self.ranker.loss(batch, tables[0], tables[1], partial(self._dropout, lane), self.lookup)
        sources = tables, list(self.optimizer.weights.values())
        gradients = tape.gradient(loss, sources, unconnected_gradients=tf.UnconnectedGradients.ZERO)
        sparse, dense = tf.nest.map_structure(_as_dense, gradients)
        return sparse, dense, loss

    def _dropout(self, lane: tf.Tensor | int, fields: tf.Tensor) -> tf.Tensor:
        """The draws follow from the step's number, so that a retry makes the same ones."""
        train = self.optimizer.train
        if not train.dropout:
            return fields
        seed = tf.stack([train.seed + tf.cast(lane, tf.int64) * (1 << 31), self.optimizer.steps])
        return tf.nn.experimental.stateless_dropout(fields, train.dropout, seed)


def _summed_in_pairs(parts: tuple[tf.Tensor, ...]) -> tf.Tensor:
    half = len(parts) // 2
    return _summed_in_pairs(parts[:half]) + _summed_in_pairs(parts[half:]) if half else parts[0]


def _as_dense(gradient: tf.IndexedSlices | tf.Tensor) -> tf.Tensor:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, gradient.dense_shape[0])


def tallied(launches: Iterator[tuple[tf.Tensor, int, float]]) -> Iterator[Tally]:
    """Add up launches, given as a tensor of their samples and their loss, their steps, and the seconds waited."""
    while True:
        results, steps, waited = [], 0, 0.0
        while steps < STEPS_BETWEEN_CHECKS and (launch := next(launches, None)):
            results.append(launch[0])
            steps, waited = steps + launch[1], waited + launch[2]
        if not results:
            return
        rows, loss = tf.stack(results).numpy().sum(0, dtype=float)
        yield Tally(int(rows), steps, float(loss), waited)


class _State(NamedTuple):
    rows: tf.Tensor
    steps: tf.Tensor
    loss: tf.Tensor
    waited: tf.Tensor
    upcoming: tf.experimental.Optional


class PlainSteps:
    """Takes steps uncompiled, which is faster on a CPU. The loop is in the graph, not in Python."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self.loop = tf.function(self._loop, autograph=False)

    def tallies(self, batches: tf.data.Iterator) -> Iterator[Tally]:
        started = tf.timestamp()
        upcoming = batches.get_next_as_optional()
        waited = tf.timestamp() - started
        while upcoming.has_value():
            done = self.loop(batches, upcoming)
            yield Tally(int(done.rows), int(done.steps), float(done.loss), float(done.waited + waited))
            upcoming, waited = done.upcoming, 0

    def _loop(self, batches: tf.data.Iterator, first: tf.experimental.Optional) -> _State:
        optimizer = self._step.optimizer
        changed = [self._step.ranker.table.values, optimizer.accumulators, *optimizer.weights.values()]

        def advance(state: _State) -> tuple[_State]:
            # Nothing in the step depends on this, so the next batch is fetched while the step runs.
            upcoming, batch = batches.get_next_as_optional(), state.upcoming.get_value()
            loss = self._step.take(TrainingBatch.of(batch))
            # Asking a variable's shape comes after its update, and copies nothing.
            waited = _wait_for(upcoming, [tf.raw_ops.VariableShape(input=variable.handle) for variable in changed])
            sums = state.rows + tf.size(batch.weights), state.steps + 1, state.loss + loss, state.waited + waited
            return (_State(*sums, upcoming),)

        def more(state: _State) -> tf.Tensor:
            return (state.steps < STEPS_BETWEEN_CHECKS) & state.upcoming.has_value()

        nothing = _State(0, 0, 0.0, tf.constant(0, tf.float64), first)
        done: _State = tf.while_loop(more, advance, (nothing,), parallel_iterations=1)[0]
        return done


def _wait_for(batch: tf.experimental.Optional, work: list[tf.Tensor]) -> tf.Tensor:
    """Measure the seconds between the end of `work` and the arrival of the next batch."""
    with tf.control_dependencies(work):
        idle = tf.timestamp()
    with tf.control_dependencies([idle, batch.has_value()]):
        return tf.timestamp() - idle
