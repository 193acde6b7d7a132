"""Takes a lone worker's steps as one XLA program with fixed shapes, which is what a GPU or a TPU needs.

The host only queues steps. It waits for the device when it reads the totals, once in STEPS_BETWEEN_CHECKS steps.
"""

from collections.abc import Iterator
from contextlib import closing

import tensorflow as tf

from freshrank_models.inputs.batch import Batch, TrainingBatch
from freshrank_models.inputs.padding import Buckets, padded
from freshrank_models.inputs.prefetching import prefetched, retyped
from freshrank_models.training.step import Step, Tally, tallied


class CompiledSteps:
    def __init__(self, step: Step) -> None:
        self._step, self._buckets = step, Buckets()
        self.program = tf.function(self._take, autograph=False, jit_compile=True)

    def tallies(self, batches: tf.data.Iterator, batch_size: int) -> Iterator[Tally]:
        fixed = (self.fixed(batch, batch_size) for batch in batches)
        with closing(prefetched(fixed, self._step.optimizer.accumulators.device)) as ready:
            yield from tallied((self.program(batch), waited) for batch, waited in ready)

    def fixed(self, batch: Batch, batch_size: int) -> TrainingBatch:
        """Give a batch the shapes and types that the program takes."""
        rows, items = self._buckets.fitting([len(batch.inputs.rows), len(batch.inputs.list_items)])
        return retyped(padded(TrainingBatch.of(batch), batch_size, rows, items), tf.int32, tf.uint32)

    def _take(self, batch: TrainingBatch) -> tf.Tensor:
        return tf.stack([batch.samples, self._step.take(retyped(batch, tf.uint32, tf.int32))])
