"""Pads batches to a few fixed shapes, because XLA compiles a step anew for each shape that it is given."""

import math
from collections.abc import Sequence

import tensorflow as tf

from freshrank_models.inputs.batch import Inputs, TrainingBatch

# XLA's gather reads the table's last row for this row number, and its scatter writes nothing.
NO_ROW = 2**31 - 1
FIRST_HEADROOM, MULTIPLE = 1 / 8, 64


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
    if len(tensor) == length:
        return tensor
    return tf.concat([tensor, tf.fill([length - len(tensor), *tensor.shape[1:]], tf.constant(filler, tensor.dtype))], 0)
