"""From gzip shards to batches: read in parallel, decode, look keys up, cut to size, prefetch."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import tensorflow as tf

from freshrank.records.manifest import Slice
from freshrank.records.packing import RECORD_ROWS
from freshrank.records.schema import Schema
from freshrank_models.batch import Batch, Inputs
from freshrank_models.block import Block, decode
from freshrank_models.key_map import KeyMap

# Fixed, so that the order of batches does not depend on the machine.
SHARDS_READ_AT_ONCE = 4


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def batches(
    records: Path,
    slices: Sequence[Slice],
    schema: Schema,
    key_map: KeyMap,
    size: int,
    sample: Callable[[Block], Block] = lambda block: block,
) -> tf.data.Dataset:
    """Each row of `slices` once, oldest slice first, in batches of `size` and one smaller batch at the end."""
    files = [[str(part.path(records, shard.records)) for shard in part.shards] for part in slices]
    expected = sum(math.ceil(shard.rows / RECORD_ROWS) for part in slices for shard in part.shards)
    table = key_map.hash_table()
    blocks = (
        tf.data.Dataset.from_tensor_slices(tf.ragged.constant(files))
        .flat_map(_read_slice)
        # A shard cut short between two records reads without an error.
        .apply(tf.data.experimental.assert_cardinality(expected))
        .prefetch(2)
        .map(lambda record: sample(decode(record, schema, table)), num_parallel_calls=tf.data.AUTOTUNE)
    )
    return _resize(blocks, size, expected).map(_to_batch, num_parallel_calls=tf.data.AUTOTUNE).prefetch(4)


def _read_slice(files: tf.Tensor) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(files).interleave(
        lambda file: tf.data.TFRecordDataset(file, compression_type="GZIP"),
        cycle_length=SHARDS_READ_AT_ONCE,
        num_parallel_calls=tf.data.AUTOTUNE,
    )


def _resize(blocks: tf.data.Dataset, size: int, total: int) -> tf.data.Dataset:
    """`Dataset.rebatch` for `total` blocks that hold lists: what is left of one block is carried to the next."""

    def gather(state: tuple[Block, tf.Tensor], block: Block) -> tuple[tuple[Block, tf.Tensor], Block]:
        rest, seen = state
        held = Block(*(tf.concat(pair, 0) for pair in zip(rest, block, strict=True)))
        count = tf.size(held.row_ids)
        ready = tf.where(seen + 1 == total, count, count - count % size)
        return (held.cut(ready, count), seen + 1), held.cut(0, ready)

    def split(block: Block) -> tf.data.Dataset:
        starts = tf.data.Dataset.range(0, tf.size(block.row_ids, tf.int64), size, output_type=tf.int32)
        return starts.map(lambda start: block.cut(start, start + size))

    nothing = Block(*(tf.zeros([0, *spec.shape[1:]], spec.dtype) for spec in blocks.element_spec))
    return blocks.scan((nothing, 0), gather).flat_map(split)


def _to_batch(block: Block) -> Batch:
    inputs = Inputs.from_table_rows(block.singles, block.list_items, block.list_lengths, block.numbers)
    return Batch(inputs, block.labels, block.weights, block.row_ids)
