"""Takes steps as one XLA program with fixed shapes, which is what a GPU or a TPU needs.

The host only inflates and parses records, and queues them in stacks. One launch of the program looks their keys up,
lays them out, samples them, and takes up to STEPS_BETWEEN_CHECKS steps. A step learns whole records, or a part of one.
"""

from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from freshrank.errors import DamagedError
from freshrank.records.packing import RECORD_ROWS
from freshrank_models.embedding.table import KeyMap
from freshrank_models.inputs.batch import NO_ROW, Buckets, Inputs, TrainingBatch, enlarged, prefetched, retyped
from freshrank_models.inputs.records import UNSOUND, Block, Stored, decode
from freshrank_models.inputs.sampling import sample
from freshrank_models.training.step import STEPS_BETWEEN_CHECKS, Step, Tally, tallied


class Launch(NamedTuple):
    records: Stored  # stacked
    starts: tf.Tensor  # [STEPS_BETWEEN_CHECKS, 2]: each step's first record, and its first sample in that
    steps: tf.Tensor


class CompiledSteps:
    def __init__(self, step: Step, batch_size: int) -> None:
        self.step, self._buckets = step, Buckets()
        self._records_a_step, self._samples = max(batch_size // RECORD_ROWS, 1), min(batch_size, RECORD_ROWS)
        steps_a_record = -(-RECORD_ROWS // self._samples)
        self._groups = max(STEPS_BETWEEN_CHECKS // (self._records_a_step * steps_a_record), 1)
        self._padded_samples = steps_a_record * self._samples
        self.height = self._groups * self._records_a_step  # the records of one launch
        self.program = tf.function(self._launch, autograph=False, jit_compile=True)
        self.unsound = tf.Variable(0.0)

    def tallies(self, stacks: tf.data.Iterator, key_map: KeyMap) -> Iterator[Tally]:
        """The host waits for the device only when it reads the totals, once in STEPS_BETWEEN_CHECKS steps."""
        keys = self.searchable(key_map)
        launches = (launch for stack in stacks for launch in self.launches(stack))
        with closing(prefetched(launches, self.step.optimizer.accumulators.device)) as ready:
            for tally in tallied((self.program(launch, keys), steps, waited) for (launch, steps), waited in ready):
                if self.unsound:
                    raise DamagedError(UNSOUND)
                yield tally

    def searchable(self, key_map: KeyMap) -> tf.Tensor:
        """Give the keys the length of the table, which is the same in every pass."""
        room = int(tf.raw_ops.VariableShape(input=self.step.optimizer.accumulators.handle)[0]) - len(key_map.keys)
        return tf.identity(np.pad(key_map.keys, (0, room), constant_values=np.iinfo(np.int64).max))

    def launches(self, stack: Stored) -> list[tuple[Launch, int]]:
        """Give a stack the shapes and types that the program takes. Return its launches, each with its steps."""
        counts, ragged = stack.count.numpy(), ("keys", "items", "sequence_lengths")
        schema, shapes = self.step.ranker.schema, {name: [*array.shape[1:]] for name, array in stack._asdict().items()}
        # Short records share one shape, since their samples are padded to a whole record's anyway.
        sizes = [max(shapes[name][0], RECORD_ROWS) for name in ragged]
        for name, room in zip(ragged, self._buckets.fitting(sizes), strict=True):
            shapes[name][0] = room
        for name in ("planes", "floats", "weights"):
            shapes[name][-1] = self._padded_samples
        shapes["planes"][0], shapes["floats"][0] = 2 * shapes["widths"][0], schema.numbers
        records = Stored._make(enlarged(array, [self.height, *shapes[name]]) for name, array in stack._asdict().items())
        records = retyped(records, tf.int32, tf.uint32)
        starts = [
            (record, first)
            for record in range(0, len(counts), self._records_a_step)
            for first in range(0, counts[record], self._samples)
        ]
        parts = (starts[at : at + STEPS_BETWEEN_CHECKS] for at in range(0, len(starts), STEPS_BETWEEN_CHECKS))
        return [
            (
                Launch(
                    records,
                    tf.constant(np.resize(part, (STEPS_BETWEEN_CHECKS, 2)), tf.uint32),
                    tf.constant(len(part), tf.uint32),
                ),
                len(part),
            )
            for part in parts
        ]

    def _launch(self, launch: Launch, keys: tf.Tensor) -> tf.Tensor:
        """Return the number of samples learnt, and their summed loss."""
        launch, schema = retyped(launch, tf.uint32, tf.int32), self.step.ranker.schema

        def prepared(stored: Stored) -> tuple[Block, tf.Tensor, tf.Tensor]:
            block, is_sound = decode(stored, schema, partial(_search, keys, schema.fields), fixed_shapes=True)
            block, kept = sample(block, schema, self.step.optimizer.train.keep_negatives)
            return block, tf.cast(kept & (tf.range(self._padded_samples) < stored.count), tf.float32), is_sound

        blocks, kept, is_sound = tf.vectorized_map(prepared, launch.records, fallback_to_while_loop=False)
        self.unsound.assign_add(tf.cast(~tf.reduce_all(is_sound), tf.float32))

        def advance(done: tf.Tensor, totals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            batch = self._batch(blocks, kept, *tf.unstack(tf.gather(launch.starts, done)))
            return done + 1, totals + tf.stack([batch.samples, self._take(batch, keys.shape[0])])

        if self._groups == 1 and self._samples == RECORD_ROWS:
            return advance(tf.constant(0), tf.zeros([2]))[1]
        return tf.while_loop(lambda done, _: done < launch.steps, advance, (0, tf.zeros([2])))[1]

    def _batch(self, blocks: Block, kept: tf.Tensor, record: tf.Tensor, first: tf.Tensor) -> TrainingBatch:
        """Cut one step's samples out of the stacked blocks. Each record keeps its own copy of the rows that it uses."""
        records, samples = self._records_a_step, self._samples
        offsets = np.arange(records, dtype=np.int32)[:, None] * blocks.rows.shape[1]

        def of_records(array: tf.Tensor) -> tf.Tensor:
            # XLA would compile a slice anew for each start.
            return tf.gather(array, record + np.arange(records, dtype=np.int32))

        def of_samples(array: tf.Tensor) -> tf.Tensor:
            if samples == self._padded_samples:
                return of_records(array)
            return tf.gather(of_records(array), first + np.arange(samples, dtype=np.int32), axis=1)

        def joined(array: tf.Tensor) -> tf.Tensor:
            return tf.reshape(array, [array.shape[0] * array.shape[1], *array.shape[2:]])

        # The samples' list items are moved up, to follow each other without gaps.
        items, lengths = of_records(blocks.list_items) + offsets, of_samples(blocks.list_lengths)
        is_earlier = tf.cast(tf.range(self._padded_samples) < first, tf.int32)[:, None]
        places = tf.range(items.shape[1]) - tf.reduce_sum(of_records(blocks.list_lengths) * is_earlier, [1, 2])[:, None]
        totals = tf.reduce_sum(lengths, [1, 2])[:, None]
        targets = tf.where((places >= 0) & (places < totals), tf.cumsum(totals, exclusive=True) + places, -1)
        inputs = Inputs(
            rows=joined(of_records(blocks.rows)),
            singles=joined(of_samples(blocks.singles) + offsets[:, None]),
            list_items=tf.math.unsorted_segment_sum(items, targets, records * items.shape[1]),
            list_lengths=joined(lengths),
            numbers=joined(of_samples(blocks.numbers)),
            sequences=joined(of_samples(blocks.sequences) + offsets[:, None]),
        )
        kept = joined(of_samples(kept))
        labels, weights = (joined(of_samples(column)) for column in (blocks.labels, blocks.weights))
        return TrainingBatch(inputs, labels, weights * kept, tf.reduce_sum(kept))

    def _take(self, batch: TrainingBatch, table_rows: int) -> tf.Tensor:
        """Additions to one address wait for each other, so a row's gradients are first summed record by record."""
        if self._records_a_step == 1:
            return self.step.take(batch)
        rows, optimizer = batch.inputs.rows, self.step.optimizer
        values, copies = tf.gather(self.step.ranker.table.values, rows), tf.range(rows.shape[0])
        gradients = self.step.gradients(batch, values)
        first_copies = tf.where(
            rows == NO_ROW, -1, tf.gather(tf.math.unsorted_segment_min(copies, rows, table_rows), rows)
        )
        summed = tf.math.unsorted_segment_sum(gradients.table, first_copies, rows.shape[0])
        optimizer.update_table(tf.where(first_copies == copies, rows, NO_ROW), values, summed)
        optimizer.update_dense(gradients.dense, batch.samples)
        return gradients.loss


def _search(known: tf.Tensor, fields: int, keys: tf.Tensor) -> tf.Tensor:
    """Find each key's row, or -1, by bisection. XLA's own search compares every key with every known one."""
    at, last = tf.zeros_like(keys, tf.int32), known.shape[0] - 1
    for bit in reversed(range(last.bit_length())):
        ahead = tf.minimum(at + (1 << bit), last)
        at = tf.where(tf.gather(known, ahead) <= keys, ahead, at)
    return tf.where(tf.gather(known, at) == keys, at + fields, -1)
