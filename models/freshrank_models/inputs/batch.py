"""The typed batch that a model is given, and how it gets to an accelerator.

There it is padded to one of a few fixed shapes, because XLA compiles a step anew for each shape that it is given.
"""

import math
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import tensorflow as tf

# XLA's gather reads the table's last row for this row number, and its scatter writes nothing.
NO_ROW = 2**31 - 1
FIRST_HEADROOM, MULTIPLE = 1 / 8, 64
BATCHES_AHEAD = 3
# With fewer rows, a lane's ops are too short to be worth a core. With more lanes, the update would be most of the step.
LEAST_LANE_ROWS, MOST_LANES = 128, 8
Tensors = TypeVar("Tensors")


class Inputs(NamedTuple):
    """The features of N samples. `rows` lists each table row that they use once, and the ids are indices into it."""

    rows: tf.Tensor  # [U]
    singles: tf.Tensor  # [N, single fields]
    list_items: tf.Tensor  # [items], sample after sample
    list_lengths: tf.Tensor  # [N, lists]
    numbers: tf.Tensor  # [N, numeric features], raw
    sequences: tf.Tensor  # [N, places]; in a request whose rows all have the same, [1, places]

    @classmethod
    def from_table_rows(
        cls,
        singles: tf.Tensor,
        list_items: tf.Tensor,
        list_lengths: tf.Tensor,
        numbers: tf.Tensor,
        sequences: tf.Tensor,
    ) -> "Inputs":
        ids = singles, list_items, sequences
        rows, at = tf.unique(tf.concat([tf.reshape(tensor, [-1]) for tensor in ids], 0))
        pieces = tf.split(at, [tf.size(tensor) for tensor in ids])
        singles, list_items, sequences = (
            tf.ensure_shape(tf.reshape(piece, tf.shape(tensor)), tensor.shape)
            for piece, tensor in zip(pieces, ids, strict=True)
        )
        return cls(rows, singles, list_items, list_lengths, numbers, sequences)


class Batch(NamedTuple):
    inputs: Inputs
    labels: tf.Tensor  # [N, labels]: 0, 1 or UNKNOWN_LABEL
    weights: tf.Tensor  # [N]
    row_ids: tf.Tensor  # [N]
    breakdowns: tf.Tensor  # [N, 0] in training; in scoring, the keys that `Breakdowns` describes


class TrainingBatch(NamedTuple):
    """The part of a batch that a training step uses."""

    inputs: Inputs
    labels: tf.Tensor
    weights: tf.Tensor
    samples: tf.Tensor  # how many of the N are not padding, as a float

    @classmethod
    def of(cls, batch: Batch) -> "TrainingBatch":
        return cls(batch.inputs, batch.labels, batch.weights, tf.cast(tf.size(batch.weights), tf.float32))

    def lane(self, number: int, lanes: int) -> "TrainingBatch":
        """Return one of so many equal parts. None is empty, since oneDNN aborts on that: it has a row of no weight."""
        count, inputs = tf.size(self.weights), self.inputs
        start, end = count * number // lanes, count * (number + 1) // lanes
        rows = slice(start, tf.maximum(end, start + 1))
        first, last = (tf.reduce_sum(inputs.list_lengths[:at]) for at in (rows.start, rows.stop))
        by_sample = {name: getattr(inputs, name)[rows] for name in ("singles", "list_lengths", "numbers", "sequences")}
        return TrainingBatch(
            inputs._replace(list_items=inputs.list_items[first:last], **by_sample),
            self.labels[rows],
            self.weights[rows] * tf.cast(end > start, tf.float32),
            tf.cast(end - start, tf.float32),
        )


class Buckets:
    """The sizes that have been padded to so far.

    A new bucket is made only for what fits none, and with twice the headroom of the one before. So a ninth would take
    a batch that is over 9,000 times as large as the first.
    """

    def __init__(self) -> None:
        self._made: list[tuple[int, ...]] = []

    def fitting(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """Return the smallest bucket that has room for each of the sizes."""
        for bucket in self._made:
            if all(size <= room for size, room in zip(sizes, bucket, strict=True)):
                return bucket
        scale, largest = 1 + FIRST_HEADROOM * 2 ** len(self._made), self._made[-1] if self._made else [0] * len(sizes)
        grown = (MULTIPLE * math.ceil(max(size * scale, 1) / MULTIPLE) for size in sizes)
        self._made.append(tuple(map(max, grown, largest)))
        return self._made[-1]


def padded(batch: TrainingBatch, samples: int, rows: int, items: int) -> TrainingBatch:
    """Pad a batch to these sizes. The added samples have no weight, and no sample uses the added rows or items."""
    inputs = batch.inputs
    return TrainingBatch(
        Inputs(
            rows=lengthened(inputs.rows, rows, NO_ROW),
            singles=lengthened(inputs.singles, samples),
            list_items=lengthened(inputs.list_items, items),
            list_lengths=lengthened(inputs.list_lengths, samples),
            numbers=lengthened(inputs.numbers, samples),
            sequences=lengthened(inputs.sequences, samples),
        ),
        lengthened(batch.labels, samples),
        lengthened(batch.weights, samples),
        batch.samples,
    )


def lengthened(tensor: tf.Tensor, length: int, filler: int = 0) -> tf.Tensor:
    return enlarged(tensor, [length, *tensor.shape[1:]], filler)


def enlarged(tensor: tf.Tensor, shape: Sequence[int], filler: int = 0) -> tf.Tensor:
    if tensor.shape == shape:
        return tensor
    room = [[0, wanted - size] for wanted, size in zip(shape, tensor.shape, strict=True)]
    return tf.pad(tensor, room, constant_values=tf.constant(filler, tensor.dtype))


def prefetched(items: Iterator[Tensors], device: str) -> Generator[tuple[Tensors, float], None, None]:
    """Copy items to the device on another thread, ahead of their use. Yield each with the seconds waited for it."""

    def fetch() -> Tensors | None:
        with tf.device("CPU"):
            item = next(items, None)
        with tf.device(device):
            copied: Tensors | None = tf.nest.map_structure(copy, item)
        return copied

    def copy(part: object) -> object:
        return tf.identity(part) if isinstance(part, tf.Tensor) and part.device != device else part

    with ThreadPoolExecutor(1) as thread:
        coming = deque(thread.submit(fetch) for _ in range(BATCHES_AHEAD))
        while True:
            started = time.perf_counter()
            if (item := coming.popleft().result()) is None:
                return
            coming.append(thread.submit(fetch))
            yield item, time.perf_counter() - started


def retyped(tensors: Tensors, old: tf.DType, new: tf.DType) -> Tensors:
    """Reinterpret the tensors of one type as another.

    TensorFlow keeps int32 tensors in the host's memory, so ids travel to a compiled step as uint32.
    """

    def cast(tensor: tf.Tensor | None) -> tf.Tensor | None:
        return tf.bitcast(tensor, new) if tensor is not None and tensor.dtype == old else tensor

    result: Tensors = tf.nest.map_structure(cast, tensors)
    return result
