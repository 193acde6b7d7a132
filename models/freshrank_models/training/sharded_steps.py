"""Takes steps together with other workers, each of which holds the whole network and its own share of the table.

Ahead of a step, each host tells the owners which rows its batch needs. In the step, the owners send those rows out and
get their gradients back, and the network's gradients are summed over all workers. That sum travels while the
table is updated, and the next step's rows are sent out. On GPUs, the parts between these exchanges are each compiled.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.inputs.batch import NO_ROW, Batch, Buckets, TrainingBatch, lengthened, padded, prefetched, retyped
from freshrank_models.training.step import Step, Tally, tallied


@dataclass(frozen=True)
class Directory:
    """For each row of a worker's key map, where it is held during a pass."""

    owners: NDArray[np.uint16]
    positions: NDArray[np.int32]  # on the owner's device


class Requests(NamedTuple):
    """The rows that one step's batches need from this worker. Each worker has equally many slots to be filled."""

    rows: tf.Tensor  # each needed row once
    slots: tf.Tensor  # [workers * slots], indices into `rows`


def with_requests(
    batches: Iterator[Batch], directory: Directory, workers: WorkerGroup, buckets: Buckets
) -> Iterator[tuple[Requests, TrainingBatch | None]]:
    """Yield what the others need, and this worker's batch or None, for as long as any worker has one.

    The batch's ids become indices into the slots that the owners will fill.
    """
    while True:
        batch = next(batches, None)
        rows = np.asarray(batch.inputs.rows) if batch else np.empty(0, np.int32)
        owners = directory.owners.take(rows)
        order, counts = np.argsort(owners, kind="stable"), np.bincount(owners, minlength=workers.size)
        starts, heading = np.cumsum(counts) - counts, np.array([counts.max(), batch is not None], np.int32)
        wanted = np.split(directory.positions.take(rows.take(order)), starts[1:])
        received = workers.exchange([np.concatenate([heading, positions]) for positions in wanted])
        most, any_batch = np.max([message[:2] for message in received], 0)
        if not any_batch:
            return
        (room,) = buckets.fitting([most])
        # A spare slot asks for the first row, and gives back no gradient.
        asked = np.zeros((workers.size, room), np.int32)
        for positions, message in zip(asked, received, strict=True):
            positions[: len(message) - 2] = message[2:]
        slots = np.empty(len(rows), np.int32)
        slots[order] = np.arange(len(rows)) + np.repeat(np.arange(workers.size) * room - starts, counts)
        yield Requests(*tf.unique(asked.reshape(-1))), batch and _in_slots(batch, slots)


def _in_slots(batch: Batch, slots: NDArray[np.int32]) -> TrainingBatch:
    ids = {name: getattr(batch.inputs, name) for name in ("singles", "list_items", "sequences")}
    moved = {name: tf.constant(slots.take(np.asarray(values))) for name, values in (ids | {"rows": slots[:0]}).items()}
    return TrainingBatch.of(batch._replace(inputs=batch.inputs._replace(**moved)))


class ShardedSteps:
    def __init__(self, step: Step, workers: WorkerGroup, compiled: bool) -> None:
        self._step, self._workers, self._compiled = step, workers, compiled
        self._slot_buckets, self._batch_buckets = Buckets(), Buckets()
        self._sizes = [weight.shape.num_elements() for weight in step.optimizer.weights.values()]
        parts = self._look_up, self._differentiate, self._update_table, self._update_dense
        self._parts = [_traced_once(part, compiled) for part in parts]

    def tallies(self, batches: tf.data.Iterator, directory: Directory) -> Iterator[Tally]:
        work = with_requests(batches, directory, self._workers.on("requests"), self._slot_buckets)
        work = (self._fixed(*item) for item in work) if self._compiled else work
        with closing(prefetched(work, self._step.optimizer.accumulators.device)) as ready:
            yield from tallied(self._steps(ready))

    def _fixed(self, requests: Requests, batch: TrainingBatch | None) -> tuple[Requests, TrainingBatch | None]:
        if batch:
            samples, items = self._batch_buckets.fitting([len(batch.weights), len(batch.inputs.list_items)])
            batch = padded(batch, samples, 0, items)
        requests = requests._replace(rows=lengthened(requests.rows, len(requests.slots), NO_ROW))
        return retyped((requests, batch), tf.int32, tf.uint32)

    def _steps(
        self, work: Iterator[tuple[tuple[Requests, TrainingBatch | None], float]]
    ) -> Iterator[tuple[tf.Tensor, int, float]]:
        """A worker that has no batch left still serves its rows, and contributes zeros."""
        look_up, differentiate, update_table, update_dense = self._parts

        def swapped(rows: tf.Tensor) -> tf.Tensor:
            return tf.constant(np.concatenate(self._workers.all_to_all(np.asarray(rows))))

        with ThreadPoolExecutor(1) as thread:
            summing, waited_before = None, 0.0
            for (requests, batch), waited in work:
                values, lent = look_up(requests)
                borrowed = swapped(lent)
                if summing:
                    yield update_dense(tf.constant(summing.result())), 1, waited_before
                nothing = None if batch else (tf.zeros_like(borrowed), tf.zeros([sum(self._sizes) + 2]))
                table, dense = nothing or differentiate(batch, borrowed)
                summing, waited_before = thread.submit(self._workers.on("sums").summed, np.asarray(dense)), waited
                update_table(requests, values, swapped(table))
            if summing:
                yield update_dense(tf.constant(summing.result())), 1, waited_before

    def _look_up(self, requests: Requests) -> tuple[tf.Tensor, tf.Tensor]:
        values = tf.gather(self._step.ranker.table.values, requests.rows)
        return values, tf.gather(values, requests.slots)

    def _differentiate(self, batch: TrainingBatch, borrowed: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        gradients = self._step.gradients(batch, borrowed)
        return gradients.table, tf.concat(
            [tf.reshape(part, [-1]) for part in (*gradients.dense, batch.samples, gradients.loss)], 0
        )

    def _update_table(self, requests: Requests, values: tf.Tensor, gradients: tf.Tensor) -> None:
        if self._step.ranker.schema.fields:
            slots = tf.range(tf.size(requests.slots))
            summed = self._step.lookup.sums(gradients, slots, requests.slots, tf.size(requests.rows))
            self._step.optimizer.update_table(requests.rows, values, summed)

    def _update_dense(self, dense: tf.Tensor) -> tf.Tensor:
        optimizer = self._step.optimizer
        *pieces, totals = tf.split(dense, [*self._sizes, 2])
        shapes = (weight.shape for weight in optimizer.weights.values())
        optimizer.update_dense(list(map(tf.reshape, pieces, shapes)), totals[0])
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
