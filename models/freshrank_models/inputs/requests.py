"""Tells the owners of a sharded table which rows a batch needs. This is done on the host, ahead of the step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.inputs.batch import Batch, TrainingBatch
from freshrank_models.inputs.padding import Buckets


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
        received = workers.exchange([np.concatenate([heading, own]) for own in wanted])
        most, any_batch = np.max([message[:2] for message in received], 0)
        if not any_batch:
            return
        (room,) = buckets.fitting([most])
        # A spare slot asks for the first row, and gives back no gradient.
        asked = np.zeros((workers.size, room), np.int32)
        for own, message in zip(asked, received, strict=True):
            own[: len(message) - 2] = message[2:]
        slots = np.empty(len(rows), np.int32)
        slots[order] = np.arange(len(rows)) + np.repeat(np.arange(workers.size) * room - starts, counts)
        yield Requests(*tf.unique(asked.reshape(-1))), batch and _in_slots(batch, slots)


def _in_slots(batch: Batch, slots: NDArray[np.int32]) -> TrainingBatch:
    ids = {name: getattr(batch.inputs, name) for name in ("singles", "list_items", "sequences")}
    moved = {name: tf.constant(slots.take(np.asarray(own))) for name, own in (ids | {"rows": slots[:0]}).items()}
    return TrainingBatch.of(batch._replace(inputs=batch.inputs._replace(**moved)))
