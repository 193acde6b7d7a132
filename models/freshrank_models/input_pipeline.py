"""From gzip shards to batches: read in parallel, decode, look keys up, cut to size, prefetch."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tensorflow as tf

from freshrank.records.manifest import Slice
from freshrank.records.schema import Schema
from freshrank_models.batch import Batch, Inputs
from freshrank_models.key_map import KeyMap

# Fixed, so that the order of batches does not depend on the machine.
SHARDS_READ_AT_ONCE = 4

_STORED_AS = {
    "keys": tf.int64,
    "keys_per_field": tf.int32,
    "indices": tf.uint16,
    "list_lengths": tf.int32,
    "list_indices": tf.int32,
    "numbers": tf.float32,
    "labels": tf.uint8,
    "weights": tf.float32,
    "row_ids": tf.int64,
}


class _Block(NamedTuple):
    """Any number of samples, with table rows in place of keys. All but `list_items` have one entry a sample."""

    list_items: tf.Tensor
    list_lengths: tf.Tensor
    singles: tf.Tensor
    numbers: tf.Tensor
    labels: tf.Tensor
    weights: tf.Tensor
    row_ids: tf.Tensor

    def cut(self, start: tf.Tensor, stop: tf.Tensor) -> "_Block":
        first, last = (tf.reduce_sum(self.list_lengths[:at]) for at in (start, stop))
        return _Block(self.list_items[first:last], *(column[start:stop] for column in self[1:]))


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def batches(records: Path, slices: Sequence[Slice], schema: Schema, key_map: KeyMap, size: int) -> tf.data.Dataset:
    """Each row of `slices` once, oldest slice first, in batches of `size` and one smaller batch at the end."""
    files = [[str(part.path(records, shard.records)) for shard in part.shards] for part in slices]
    table = key_map.hash_table()
    blocks = (
        tf.data.Dataset.from_tensor_slices(tf.ragged.constant(files))
        .flat_map(_read_slice)
        .prefetch(2)
        .map(lambda record: _decode(record, schema, table), num_parallel_calls=tf.data.AUTOTUNE)
    )
    resized = _resize(blocks, size, sum(part.rows for part in slices))
    return resized.map(_to_batch, num_parallel_calls=tf.data.AUTOTUNE).prefetch(4)


def _read_slice(files: tf.Tensor) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(files).interleave(
        lambda file: tf.data.TFRecordDataset(file, compression_type="GZIP"),
        cycle_length=SHARDS_READ_AT_ONCE,
        num_parallel_calls=tf.data.AUTOTUNE,
    )


def _decode(record: tf.Tensor, schema: Schema, table: tf.lookup.StaticHashTable) -> _Block:
    parsed = tf.io.parse_single_example(record, dict.fromkeys(_STORED_AS, tf.io.FixedLenFeature([], tf.string)))
    stored = {name: tf.io.decode_raw(parsed[name], dtype) for name, dtype in _STORED_AS.items()}
    count, lists = tf.size(stored["row_ids"]), len(schema.features.multi)

    def by_sample(name: str, width: int) -> tf.Tensor:
        return tf.ensure_shape(tf.transpose(tf.reshape(stored[name], [width, count])), [None, width])

    keys_per_field = tf.reshape(stored["keys_per_field"], [schema.fields])
    starts = tf.cumsum(keys_per_field, exclusive=True)
    found = table.lookup(stored["keys"])
    # An admitted key's row lies past all the fallback rows, and a miss is -1.
    rows = tf.maximum(found, tf.repeat(tf.range(schema.fields), keys_per_field))
    singles = tf.cast(by_sample("indices", schema.single_fields), tf.int32) + starts[: schema.single_fields]
    return _Block(
        list_items=tf.gather(rows, stored["list_indices"]),
        list_lengths=tf.ensure_shape(tf.reshape(stored["list_lengths"], [count, lists]), [None, lists]),
        singles=tf.gather(rows, singles),
        numbers=by_sample("numbers", len(schema.features.numeric)),
        labels=tf.cast(by_sample("labels", len(schema.labels)), tf.float32),
        weights=stored["weights"],
        row_ids=stored["row_ids"],
    )


def _resize(blocks: tf.data.Dataset, size: int, total: int) -> tf.data.Dataset:
    """`Dataset.rebatch` for blocks that hold lists: what is left of one block is carried to the next."""

    def gather(state: tuple[_Block, tf.Tensor], block: _Block) -> tuple[tuple[_Block, tf.Tensor], _Block]:
        rest, seen = state
        seen += tf.size(block.row_ids, tf.int64)
        held = _Block(*(tf.concat(pair, 0) for pair in zip(rest, block, strict=True)))
        count = tf.size(held.row_ids)
        ready = tf.where(seen >= total, count, count - count % size)
        return (held.cut(ready, count), seen), held.cut(0, ready)

    def split(block: _Block) -> tf.data.Dataset:
        starts = tf.data.Dataset.range(0, tf.size(block.row_ids, tf.int64), size, output_type=tf.int32)
        return starts.map(lambda start: block.cut(start, start + size))

    nothing = _Block(*(tf.zeros([0, *spec.shape[1:]], spec.dtype) for spec in blocks.element_spec))
    return blocks.scan((nothing, tf.constant(0, tf.int64)), gather).flat_map(split)


def _to_batch(block: _Block) -> Batch:
    inputs = Inputs.from_table_rows(block.singles, block.list_items, block.list_lengths, block.numbers)
    return Batch(inputs, block.labels, block.weights, block.row_ids)
