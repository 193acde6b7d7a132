"""Takes steps together with other workers, each of which holds the whole network and its own share of the table.

In a step, the owners send out the rows that each worker's batch needs, and get those rows' gradients back. The
network's gradients are summed over all workers. On GPUs, the three parts between these exchanges are each compiled.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import tensorflow as tf

from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.inputs.batch import TrainingBatch
from freshrank_models.inputs.padding import NO_ROW, Buckets, lengthened, padded
from freshrank_models.inputs.prefetching import prefetched, retyped
from freshrank_models.inputs.requests import Directory, Requests, with_requests
from freshrank_models.training.step import Step, Tally, tallied


class ShardedSteps:
    def __init__(self, step: Step, workers: WorkerGroup, compiled: bool) -> None:
        self._step, self._workers, self._compiled = step, workers, compiled
        self._slot_buckets, self._batch_buckets = Buckets(), Buckets()
        self._sizes = [weight.shape.num_elements() for weight in step.ranker.dense_trainable]
        self._parts = [_traced_once(part, compiled) for part in (self._look_up, self._differentiate, self._update)]

    def tallies(self, batches: tf.data.Iterator, directory: Directory) -> Iterator[Tally]:
        work = with_requests(batches, directory, self._workers.on("requests"), self._slot_buckets)
        work = (self._fixed(*each) for each in work) if self._compiled else work
        with closing(prefetched(work, self._step.optimizer.accumulators.device)) as ready:
            yield from tallied((self._take(*each), waited) for each, waited in ready)

    def _fixed(self, requests: Requests, batch: TrainingBatch | None) -> tuple[Requests, TrainingBatch | None]:
        if batch:
            samples, items = self._batch_buckets.fitting([len(batch.weights), len(batch.inputs.list_items)])
            batch = padded(batch, samples, 0, items)
        requests = requests._replace(rows=lengthened(requests.rows, len(requests.slots), NO_ROW))
        return retyped((requests, batch), tf.int32, tf.uint32)

    def _take(self, requests: Requests, batch: TrainingBatch | None) -> tf.Tensor:
        """Take one step. A worker that has no batch left still serves its rows, and contributes zeros."""
        look_up, differentiate, update = self._parts
        values, lent = look_up(requests)
        borrowed = self._workers.all_to_all(lent)
        table, dense = (
            differentiate(batch, borrowed) if batch else (tf.zeros_like(borrowed), tf.zeros([sum(self._sizes) + 2]))
        )
        return update(requests, values, self._workers.all_to_all(table), self._workers.summed(dense))

    def _look_up(self, requests: Requests) -> tuple[tf.Tensor, tf.Tensor]:
        values = tf.gather(self._step.ranker.table.values, requests.rows)
        return values, tf.gather(values, requests.slots)

    def _differentiate(self, batch: TrainingBatch, borrowed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        found = self._step.gradients(batch, borrowed)
        return found.table, tf.concat([tf.reshape(each, [-1]) for each in (*found.dense, batch.samples, found.loss)], 0)

    def _update(self, requests: Requests, values: tf.Tensor, table: tf.Tensor, dense: tf.Tensor) -> tf.Tensor:
        ranker, optimizer = self._step.ranker, self._step.optimizer
        if ranker.schema.fields:
            gradient = self._step.summed_by_row(tf.IndexedSlices(table, requests.slots), tf.size(requests.rows))
            optimizer.update_table(requests.rows, values, gradient)
        *pieces, totals = tf.split(dense, [*self._sizes, 2])
        shaped = [tf.reshape(piece, weight.shape) for piece, weight in zip(pieces, ranker.dense_trainable, strict=True)]
        optimizer.update_dense(shaped, totals[0])
        return totals


def _traced_once(function: Callable[..., Any], compiled: bool) -> Callable[..., Any]:
    """Trace a function at its first call, for tensors of any length."""
    traced = None

    def of_any_length(tensor: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec([None, *tensor.shape[1:]] if tensor.shape.rank else [], tensor.dtype)

    def body(*arguments: Any) -> Any:
        return function(*retyped(arguments, tf.uint32, tf.int32))

    def call(*arguments: Any) -> Any:
        nonlocal traced
        if traced is None:
            specs = tf.nest.map_structure(of_any_length, arguments)
            traced = tf.function(body, autograph=False, jit_compile=compiled or None).get_concrete_function(*specs)
        return traced(*arguments)

    return call
