"""The tf.data pipeline: it reads gzip shards in parallel, decodes them, looks keys up, batches and prefetches.

It also makes random changes to training rows, never to a holdout. Each draw is a hash of the row's id, so it repeats.
"""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Literal, get_args

import numpy as np
import tensorflow as tf

from freshrank.features.kinds import TimePart
from freshrank.labels.kinds import labels_named
from freshrank.records.manifest import Records, Slice
from freshrank.records.packing import RECORD_ROWS
from freshrank.records.schema import Schema
from freshrank.spec.common import length_of
from freshrank_models.embedding.table import KeyMap
from freshrank_models.inputs.records import Block, Breakdowns, decode

# These are constants, so that the order of batches does not depend on the machine.
SHARDS_READ_AT_ONCE, SHARDS_READ_FOR_LARGE_BATCHES = 4, 16
# From this size on, a batch is made of whole records, so that no one thread has to copy all rows.
LARGE_BATCH = 4 * RECORD_ROWS
THREADS = min(os.cpu_count() or 1, 16)
# Starting an iterator takes as long as decoding a small day, so batches of up to so many values are kept for reuse.
MOST_KEPT_VALUES = 1 << 23
Batching = Literal["by_record", "exact", "large"]
HIDE_ONE_IN, HIDE_TIMES_ONE_IN = 100, 4
HIDDEN_PERCENT_OF_NEW = 90
_THINNING_SEED, _HIDING_SEED, _NOVELTY_SEED, _TIMES_SEED = 0x5EED1, 0x5EED2, 0x5EED3, 0x5EED4


class InputPipeline:
    """A traced pipeline for any slices and key map. Tracing takes a second, so `input_pipeline` caches it."""

    def __init__(self, schema: Schema, keep_negatives: float | None, breakdowns: Breakdowns | None) -> None:
        self._schema, self._keep_negatives, self._breakdowns = schema, keep_negatives, breakdowns
        files = tf.RaggedTensorSpec([None, None], tf.string)
        arguments = [files, tf.TensorSpec([], tf.int64), tf.TensorSpec([], tf.resource), tf.TensorSpec([], tf.int32)]
        self._from_files = {
            batching: tf.function(partial(self._read, batching), arguments, autograph=False)
            for batching in get_args(Batching)
        }

    def batches(
        self, records: Records, slices: Sequence[Slice], key_map: KeyMap, size: int = 0, eager: bool = False
    ) -> tf.data.Dataset:
        """Yield each row of `slices` once, oldest first. `records` must be on this disk.

        A batch has `size` rows, or up to an eighth fewer if that is large. With no size, each record is a batch.
        An `eager` dataset makes its first batches before they are asked for, but takes half as long again to open.
        """
        names = [str(part.path(records, shard.records)) for part in slices for shard in part.shards]
        count = sum(math.ceil(shard.rows / RECORD_ROWS) for part in slices for shard in part.shards)
        read = self._from_files["large" if size >= LARGE_BATCH else "exact" if size else "by_record"]
        with tf.device("CPU"):
            lengths = tf.constant([len(part.shards) for part in slices], tf.int64)
            files = tf.RaggedTensor.from_row_lengths(tf.constant(names, tf.string), lengths, validate=False)
            return _untuned(read(files, count, key_map.hash_table().resource_handle, size), eager)

    def batches_of(self, serialised: tf.data.Dataset, count: int, key_map: KeyMap, size: int) -> tf.data.Dataset:
        """Make the same batches from a dataset of `count` serialised records."""
        table = key_map.hash_table().resource_handle
        return _untuned(self._decode("exact", serialised, tf.constant(count, tf.int64), table, tf.constant(size)))

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def _read(
        self, batching: Batching, files: tf.RaggedTensor, count: tf.Tensor, table: tf.Tensor, size: tf.Tensor
    ) -> tf.data.Dataset:
        at_once = SHARDS_READ_FOR_LARGE_BATCHES if batching == "large" else SHARDS_READ_AT_ONCE
        serialised = tf.data.Dataset.from_tensor_slices(files).flat_map(lambda of_slice: _read_slice(of_slice, at_once))
        return self._decode(batching, serialised, count, table, size)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def _decode(
        self, batching: Batching, serialised: tf.data.Dataset, count: tf.Tensor, table: tf.Tensor, size: tf.Tensor
    ) -> tf.data.Dataset:
        # A shard cut short between two records reads without an error.
        whole = serialised.apply(tf.data.experimental.assert_cardinality(count)).prefetch(2)
        blocks = whole.map(lambda record: self._sample(decode(record, self._schema, table, self._breakdowns)), THREADS)
        if batching == "exact":
            blocks = _resize(blocks, size, size, count)
        elif batching == "large":
            records = tf.cast(size // RECORD_ROWS, tf.int64)
            groups = blocks.ragged_batch(records, row_splits_dtype=tf.int32).map(Block.joined, THREADS)
            blocks = _resize(groups, size, size - size // 8, -(-count // records))
        return blocks.map(Block.as_batch, THREADS).prefetch(4)

    def _sample(self, block: Block) -> Block:
        if self._keep_negatives is None:
            return block
        block = hide_some_keys(thin_negatives(block, self._schema, self._keep_negatives))
        return hide_new_keys(hide_some_times(block, self._schema), self._schema)


def input_pipeline(
    schema: Schema, keep_negatives: float | None = None, breakdowns: Breakdowns | None = None
) -> InputPipeline:
    """Return a cached pipeline. With `keep_negatives` it samples rows for training; without, it keeps them all."""
    return _cached(schema.model_dump_json(), keep_negatives, breakdowns)


@lru_cache(8)
def _cached(schema: str, keep_negatives: float | None, breakdowns: Breakdowns | None) -> InputPipeline:
    return InputPipeline(Schema.model_validate_json(schema), keep_negatives, breakdowns)


def are_worth_keeping(schema: Schema, slices: Sequence[Slice]) -> bool:
    """Tell whether the slices are so small that their batches may stay in memory."""
    shards = (shard for part in slices for shard in part.shards)
    width = schema.numbers + schema.sequence_items + len(Block._fields)
    return sum(shard.lookups + shard.rows * width for shard in shards) <= MOST_KEPT_VALUES


@contextmanager
def naming_damage(records: Records, slices: Sequence[Slice]) -> Iterator[None]:
    """Name the damaged shard if reading fails, because TensorFlow reports a corrupt record without its file."""
    try:
        yield
    except tf.errors.OpError:
        for part in slices:
            part.verify(records)
        raise


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def _read_slice(files: tf.Tensor, at_once: int) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(files).interleave(
        lambda file: tf.data.TFRecordDataset(file, compression_type="GZIP"),
        cycle_length=at_once,
        num_parallel_calls=at_once,
    )


def _untuned(dataset: tf.data.Dataset, eager: bool = False) -> tf.data.Dataset:
    """Turn autotuning off. The tuner sleeps for up to a minute, and the end of a pass can wait for it to wake."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_warm_start = eager
    options.threading.max_intra_op_parallelism = 1
    return dataset.with_options(options)


def _resize(blocks: tf.data.Dataset, size: tf.Tensor, least: tf.Tensor, total: tf.Tensor) -> tf.data.Dataset:
    """Regroup `total` blocks into blocks of `size` rows, like `Dataset.rebatch`, which cannot handle lists.

    The rows left over from one block are carried to the next. A block of `least` to `size` rows passes ahead of them.
    """

    def gather(state: tuple[Block, tf.Tensor], block: Block) -> tuple[tuple[Block, tf.Tensor], Block]:
        rest, seen = state
        last = seen + 1 == total

        def carry() -> tuple[Block, Block]:
            held = Block(*(tf.concat(pair, 0) for pair in zip(rest, block.resolved(), strict=True)))
            count = tf.size(held.row_ids)
            ready = tf.where(last, count, count - count % size)
            return held.cut(ready, count), held.cut(0, ready)

        fits = (least <= tf.size(block.row_ids)) & (tf.size(block.row_ids) <= size)
        left, ready = tf.cond(fits & ~last, lambda: (rest, block), carry)
        return (left, seen + 1), ready

    def split(block: Block) -> tf.data.Dataset:
        starts = tf.data.Dataset.range(
            0, tf.size(block.row_ids, tf.int64), tf.cast(size, tf.int64), output_type=tf.int32
        )
        return starts.map(lambda start: block.cut(start, start + size))

    nothing = Block(*(tf.zeros([0, *spec.shape[1:]], spec.dtype) for spec in blocks.element_spec))
    return blocks.scan((nothing, tf.constant(0, tf.int64)), gather).flat_map(split)


def thin_negatives(block: Block, schema: Schema, share: float) -> Block:
    """Keep this share of the rows that have no positive label, and scale their weights up to make up for the rest.

    Unlike an offset on the logit, that keeps every label calibrated, and leaves nothing for serving to correct.
    """
    if share == 1:
        return block
    columns = zip(labels_named(schema.labels), tf.unstack(block.labels, axis=1), strict=True)
    negative = ~tf.reduce_any([label.is_positive(values) for label, values in columns], 0)
    drawn = _draw(block.row_ids, _THINNING_SEED, 1_000_000) < round(share * 1_000_000)
    return block._replace(weights=tf.where(negative, block.weights / share, block.weights)).only(~negative | drawn)


def hide_some_keys(block: Block) -> Block:
    """Replace a few ids by their field's fallback row. Otherwise a feature with no rare ids would never train it."""
    singles, lists = block.singles.shape[1], block.list_lengths.shape[1]
    hidden = _draw(block.row_ids, _HIDING_SEED, max(HIDE_ONE_IN, 4 * (singles + lists)))[:, None]
    samples = tf.cast(tf.where(hidden[:, 0] < singles), tf.int32)
    fields = tf.gather(hidden, samples[:, 0])
    changed = tf.tensor_scatter_nd_update(block.singles, tf.concat([samples, fields], 1), fields[:, 0])
    block = block._replace(singles=changed)
    if not lists:
        return block
    fallbacks = tf.where(hidden == tf.range(singles, singles + lists), hidden, -1)
    by_item = tf.repeat(tf.reshape(fallbacks, [-1]), tf.reshape(block.list_lengths, [-1]))
    return block._replace(list_items=tf.where(by_item >= 0, by_item, block.list_items))


def hide_some_times(block: Block, schema: Schema) -> Block:
    """Hide the hour and the weekday in many rows, so that their fallback rows come to stand for an average time.

    A young model meets hours and weekdays that it has never learnt, and then all of its traffic gets those rows.
    """
    times = [isinstance(feature, TimePart) for feature in schema.singles]
    if not any(times):
        return block
    draws = _draw(block.row_ids, _TIMES_SEED, HIDE_TIMES_ONE_IN ** sum(times))[:, None]
    is_hidden = draws // (HIDE_TIMES_ONE_IN ** (np.cumsum(times) - times)).astype(np.int32) % HIDE_TIMES_ONE_IN == 0
    return block._replace(singles=tf.where(is_hidden & times, tf.range(schema.single_fields), block.singles))


def hide_new_keys(block: Block, schema: Schema) -> Block:
    """Hide most of the ids that the live model would not have known when the row was shown, as a counter tells.

    Training has a row for each of the day's new items, and serving has none for tomorrow's. A model that leant on
    those rows would not learn to use the counters, which are all that it will have.
    """
    ages = _ages_of_fields(schema)
    if not ages:
        return block
    # Between runs, a refreshed snapshot comes to know keys for up to a period before the model does.
    head_start = (1 if schema.hourly else 24) * bool(schema.features.refresh)
    drawn = tf.cast(_draw(block.row_ids, _NOVELTY_SEED, 10_000)[:, None], tf.float32)
    age = tf.gather(block.numbers, [ages.get(field, 0) for field in range(schema.single_fields)], axis=1)
    is_new = (tf.math.is_nan(age) | (age < head_start * (drawn // 100) / 100)) & (drawn % 100 < HIDDEN_PERCENT_OF_NEW)
    # Where there is no history yet, the ids are all that there is to learn from.
    applies = tf.reduce_any(age >= 0, 0) & [field in ages for field in range(schema.single_fields)]
    return block._replace(singles=tf.where(is_new & applies, tf.range(schema.single_fields), block.singles))


def _ages_of_fields(schema: Schema) -> dict[int, int]:
    """Map each field that has a counter of its own, reaching back a day or more, to the position of its keys' age."""
    reaches = {counter: max(map(length_of, counter.windows)) for counter in schema.counters if len(counter.by) == 1}
    return {
        schema.field_of[counter.by[0]]: schema.number_starts[counter.name]
        for counter in sorted(reaches, key=reaches.__getitem__)
        if counter.by[0] in schema.field_of and reaches[counter].days
    }


def _draw(row_ids: tf.Tensor, seed: int, choices: int) -> tf.Tensor:
    hashes = tf.bitcast(tf.fingerprint(tf.stack([row_ids, tf.ones_like(row_ids) * seed], 1)), tf.int64)
    return tf.ensure_shape(tf.cast(hashes % choices, tf.int32), [None])
