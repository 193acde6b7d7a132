"""The tf.data pipeline: it reads gzip shards in parallel, decodes them, looks keys up, batches and prefetches.

For an accelerator it only reads and parses, and the compiled step does the rest.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Literal, NamedTuple, get_args

import tensorflow as tf

from freshrank.records.manifest import Records, Slice
from freshrank.records.packing import RECORD_ROWS, read_records
from freshrank.records.schema import Schema
from freshrank.startup import keep_freed_memory
from freshrank_models.distributed.devices import cores
from freshrank_models.embedding.table import KeyMap
from freshrank_models.inputs.batch import LEAST_LANE_ROWS, MOST_LANES
from freshrank_models.inputs.records import UNSOUND, Block, Breakdowns, Stored, decode, parse
from freshrank_models.inputs.sampling import sample

# These are constants, so that the order of batches does not depend on the machine.
SHARDS_READ_AT_ONCE, SHARDS_READ_FOR_LARGE_BATCHES = 4, 16
# From this size on, a batch is made of whole records, so that no one thread has to copy all rows.
LARGE_BATCH = 4 * RECORD_ROWS
MOST_THREADS = 16
# Starting an iterator takes as long as decoding a small day, so batches of up to so many values are kept for reuse.
MOST_KEPT_VALUES = 1 << 23
VALUES_A_TURN = 1 << 22
Batching = Literal["by_record", "exact", "large"]


class _Files(NamedTuple):
    names: tf.RaggedTensor  # of each slice's shards
    most: tf.Tensor  # how many records are read from a shard, or -1 for all
    total: tf.Tensor  # of the records that are read in all


class InputPipeline:
    """A traced pipeline for any slices and key map. Tracing takes a second, so `input_pipeline` caches it."""

    def __init__(self, schema: Schema, keep_negatives: float | None, breakdowns: Breakdowns | None) -> None:
        self._schema, self._keep_negatives, self._breakdowns = schema, keep_negatives, breakdowns
        self._threads = min(cores(), MOST_THREADS)
        files = _Files(tf.RaggedTensorSpec([None, None], tf.string), *[tf.TensorSpec([], tf.int64)] * 2)
        arguments = [files, tf.TensorSpec([], tf.resource), tf.TensorSpec([], tf.int32)]
        self._batched = {
            batching: tf.function(partial(self._batches, batching), arguments, autograph=False)
            for batching in get_args(Batching)
        }
        self._stacked = tf.function(self._stacks, autograph=False)

    def batches(
        self, records: Records, slices: Sequence[Slice], key_map: KeyMap, size: int = 0, eager: bool = False
    ) -> tf.data.Dataset:
        """Yield each row of `slices` once, oldest first. `records` must be on this disk.

        A batch has `size` rows, or up to an eighth fewer if that is large. With no size, each record is a batch.
        An `eager` dataset makes its first batches before they are asked for, but takes half as long again to open.
        """
        read = self._batched["large" if size >= LARGE_BATCH else "exact" if size else "by_record"]
        with tf.device("CPU"):
            return _untuned(read(_files(records, slices), key_map.hash_table().resource_handle, size), eager)

    def firsts(self, records: Records, slices: Sequence[Slice], key_map: KeyMap) -> tf.data.Dataset:
        """Yield only the first record of each shard, as a batch."""
        with tf.device("CPU"):
            files = _files(records, slices, only_first=True)
            return _untuned(self._batched["by_record"](files, key_map.hash_table().resource_handle, 0))

    def stacks(self, records: Records, slices: Sequence[Slice], height: int, eager: bool = False) -> tf.data.Dataset:
        """Yield the records only parsed, in stacks of up to `height`, each padded to the largest of its stack."""
        with tf.device("CPU"):
            return _untuned(self._stacked(_files(records, slices), height), eager)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def _stacks(self, files: _Files, height: int) -> tf.data.Dataset:
        def parsed(record: tf.Tensor) -> Stored:
            stored = parse(record, self._schema)
            unused = ("groups", "requests", "segment_keys")  # Their lengths would be part of the compiled shapes.
            return stored._replace(**{name: getattr(stored, name)[:0] for name in unused})

        return _read(files, SHARDS_READ_FOR_LARGE_BATCHES).map(parsed, self._threads).padded_batch(height).prefetch(2)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def _batches(self, batching: Batching, files: _Files, table: tf.Tensor, size: tf.Tensor) -> tf.data.Dataset:
        serialised = _read(files, SHARDS_READ_FOR_LARGE_BATCHES if batching == "large" else SHARDS_READ_AT_ONCE)
        blocks = serialised.map(lambda record: self._block(record, table), self._threads)
        if batching == "exact":
            blocks = _resize(blocks, size, size, files.total)
        elif batching == "large":
            records = tf.cast(size // RECORD_ROWS, tf.int64)
            groups = blocks.ragged_batch(records, row_splits_dtype=tf.int32).map(Block.joined, self._threads)
            blocks = _resize(groups, size, size - size // 8, -(-files.total // records))
        batches = blocks.map(Block.as_batch, self._threads)
        if self._keep_negatives is None or self._threads > MOST_LANES:
            return batches.prefetch(4)
        # Training's lanes take every core, and one that is interrupted holds up all. So they take turns with decoding.
        width = self._schema.fields + self._schema.numbers + self._schema.sequence_items
        in_a_turn = tf.cast(VALUES_A_TURN // width // tf.maximum(size, LEAST_LANE_ROWS) + 1, tf.int64)
        return batches.window(in_a_turn).flat_map(lambda turn: tf.data.Dataset.zip(turn))

    def _block(self, record: tf.Tensor, table: tf.Tensor) -> Block:
        def find(keys: tf.Tensor) -> tf.Tensor:
            rows = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=keys, default_value=-1)
            return tf.ensure_shape(rows, [None])

        block, is_sound = decode(parse(record, self._schema), self._schema, find, self._breakdowns)
        with tf.control_dependencies([tf.Assert(is_sound, [UNSOUND])]):
            block = block._replace(singles=tf.identity(block.singles))
        if self._keep_negatives is None:
            return block
        block, kept = sample(block, self._schema, self._keep_negatives)
        return block if self._keep_negatives == 1 else block.only(kept)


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


def _files(records: Records, slices: Sequence[Slice], only_first: bool = False) -> _Files:
    names = [str(part.path(records, shard.records)) for part in slices for shard in part.shards]
    count = sum(1 if only_first else math.ceil(shard.rows / RECORD_ROWS) for part in slices for shard in part.shards)
    lengths = tf.constant([len(part.shards) for part in slices], tf.int64)
    files = tf.RaggedTensor.from_row_lengths(tf.constant(names, tf.string), lengths, validate=False)
    return _Files(files, tf.constant(1 if only_first else -1, tf.int64), tf.constant(count, tf.int64))


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def _read(files: _Files, at_once: int) -> tf.data.Dataset:
    """Read slice after slice, and the shards of one in turns. `TFRecordDataset` inflates at a quarter of the speed."""

    def records_of(name: bytes) -> Iterator[bytes]:
        keep_freed_memory()  # TensorFlow's first generator undoes that, for the whole process.
        return read_records(name)

    def of_shard(name: tf.Tensor) -> tf.data.Dataset:
        record = tf.TensorSpec([], tf.string)
        return tf.data.Dataset.from_generator(records_of, args=[name], output_signature=record).take(files.most)

    def of_slice(names: tf.Tensor) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensor_slices(names).interleave(of_shard, at_once, num_parallel_calls=at_once)

    serialised = tf.data.Dataset.from_tensor_slices(files.names).flat_map(of_slice)
    # A shard cut short between two records reads without an error.
    return serialised.apply(tf.data.experimental.assert_cardinality(files.total)).prefetch(2)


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
