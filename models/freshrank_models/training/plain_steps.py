"""Takes a lone worker's steps uncompiled, which is faster on a CPU. The loop is in the graph, not in Python."""

from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from freshrank_models.inputs.batch import TrainingBatch
from freshrank_models.training.step import STEPS_BETWEEN_CHECKS, Step, Tally


class _State(NamedTuple):
    rows: tf.Tensor
    steps: tf.Tensor
    loss: tf.Tensor
    waited: tf.Tensor
    upcoming: tf.experimental.Optional


class PlainSteps:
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
        ranker = self._step.ranker
        changed = [ranker.table.values, self._step.optimizer.accumulators, *ranker.dense_trainable]

        def advance(state: _State) -> tuple[_State]:
            # Nothing in the step depends on this, so the next batch is fetched while the step runs.
            upcoming, batch = batches.get_next_as_optional(), state.upcoming.get_value()
            loss = self._step.take(TrainingBatch.of(batch))
            # Asking a variable's shape comes after its update, and copies nothing.
            waited = _wait_for(upcoming, [tf.raw_ops.VariableShape(input=each.handle) for each in changed])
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
