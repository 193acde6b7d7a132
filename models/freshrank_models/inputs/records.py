"""Decodes a record into a block of samples. `docs/records.md` describes the layout.

`parse` runs on the host. `decode` runs there for a CPU, and inside the compiled step for an accelerator.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from freshrank.records.packing import FLOAT_WIDTH, NARROW_KEYS
from freshrank.records.schema import ANONYMOUS, Schema
from freshrank_models.embedding.lookup import owners_of_items
from freshrank_models.inputs.batch import NO_ROW, Batch, Inputs

ID_COLUMNS = 4
UNSOUND = "A record holds an index beyond its field's keys."
Features = dict[str, tf.Tensor]


class Stored(NamedTuple):
    """A record's arrays. Any axis may be padded with zeros."""

    count: tf.Tensor  # N, less the padding
    keys: tf.Tensor
    keys_per_field: tf.Tensor
    widths: tf.Tensor
    planes: tf.Tensor  # [planes, N]
    bases: tf.Tensor
    floats: tf.Tensor  # [numbers of width 4, N]
    items: tf.Tensor
    sequence_lengths: tf.Tensor
    weights: tf.Tensor  # [N]
    groups: tf.Tensor
    requests: tf.Tensor
    keys_per_segment: tf.Tensor
    segment_keys: tf.Tensor


_OF_FORMAT_1 = ("indices", "list_lengths", "list_indices", "sequences", "numbers", "labels", "row_ids", "segments")
_FEATURES = dict.fromkeys(("shape", *Stored._fields[1:], *_OF_FORMAT_1), tf.io.FixedLenFeature([], tf.string, ""))


def parse(record: tf.Tensor, schema: Schema) -> Stored:
    features = tf.io.parse_single_example(record, _FEATURES)
    stored: Stored = tf.cond(
        tf.strings.length(features["shape"]) > 0, lambda: _stored(features), lambda: _of_format_1(features, schema)
    )
    return stored._replace(
        keys_per_field=tf.reshape(stored.keys_per_field, [schema.fields]),
        bases=tf.reshape(stored.bases, [schema.numbers]),
    )


def _stored(features: Features) -> Stored:
    def array(name: str, kind: tf.DType) -> tf.Tensor:
        return tf.io.decode_raw(features[name], kind)

    def whole_numbers(name: str, kind: tf.DType) -> tf.Tensor:
        return tf.cast(array(name, kind), tf.int32)

    count, keys = array("shape", tf.int32)[0], array("keys", tf.int64)
    return Stored(
        count=count,
        keys=keys,
        keys_per_field=array("keys_per_field", tf.int32),
        widths=whole_numbers("widths", tf.uint8),
        planes=tf.reshape(array("planes", tf.uint8), [-1, count]),
        bases=array("bases", tf.float32),
        floats=tf.reshape(array("floats", tf.float32), [-1, count]),
        items=tf.cond(
            tf.size(keys) <= NARROW_KEYS, lambda: whole_numbers("items", tf.uint16), lambda: array("items", tf.int32)
        ),
        sequence_lengths=whole_numbers("sequence_lengths", tf.uint16),
        weights=tf.broadcast_to(array("weights", tf.float32), [count]),
        groups=array("groups", tf.int64),
        requests=array("requests", tf.int64),
        keys_per_segment=array("keys_per_segment", tf.int32),
        segment_keys=array("segment_keys", tf.int64),
    )


def _of_format_1(features: Features, schema: Schema) -> Stored:
    """Convert a record of a manifest of format 1. All its numbers are floats, and each sample has its own sequences."""

    def array(name: str, kind: tf.DType, *shape: int | tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.io.decode_raw(features[name], kind), shape or [-1])

    count = tf.size(weights := array("weights", tf.float32))
    segments = tf.shape(segment_keys := array("segments", tf.int64, -1, count))[0]
    lengths = np.array([sequence.length for sequence in schema.sequences], np.int32)
    places = array("sequences", tf.int32, count, schema.sequence_items)
    columns = [
        array("indices", tf.uint16, schema.single_fields, count),
        tf.transpose(array("list_lengths", tf.int32, count, len(schema.lists))),
        tf.tile(tf.range(count)[None], [len(lengths), 1]),
        array("labels", tf.uint8, len(schema.labels), count),
        tf.transpose(array("row_ids", tf.uint16, count, ID_COLUMNS)),
        tf.tile(tf.range(count)[None], [segments, 1]),
    ]
    columns = tf.concat([tf.cast(column, tf.int32) for column in columns], 0)
    sequences = (
        tf.reshape(places[:, end - length : end], [-1]) for end, length in zip(lengths.cumsum(), lengths, strict=True)
    )
    return Stored(
        count=count,
        keys=array("keys", tf.int64),
        keys_per_field=array("keys_per_field", tf.int32),
        widths=tf.concat([tf.fill([schema.numbers], FLOAT_WIDTH), tf.fill(tf.shape(columns)[:1], 2)], 0),
        planes=tf.cast(tf.concat([columns % 256, columns // 256], 0), tf.uint8),
        bases=tf.zeros([schema.numbers]),
        floats=array("numbers", tf.float32, schema.numbers, count),
        items=tf.concat([array("list_indices", tf.int32), *sequences], 0),
        sequence_lengths=tf.reshape(tf.tile(lengths[:, None], [1, count]), [-1]),
        weights=weights,
        groups=array("groups", tf.int64),
        requests=array("requests", tf.int64),
        keys_per_segment=tf.fill([segments], count),
        segment_keys=tf.reshape(segment_keys, [-1]),
    )


class Block(NamedTuple):
    """Any number of samples. All members but `rows` and `list_items` have one entry for each sample.

    After decoding, the ids are indices into `rows`, which begins with each field's fallback row and has no
    duplicates. After `resolved`, they are row numbers of the table, and `rows` is empty.
    """

    rows: tf.Tensor
    list_items: tf.Tensor
    list_lengths: tf.Tensor
    singles: tf.Tensor
    sequences: tf.Tensor
    numbers: tf.Tensor
    labels: tf.Tensor
    weights: tf.Tensor
    row_ids: tf.Tensor
    breakdowns: tf.Tensor

    def resolved(self) -> "Block":
        singles, items, sequences = (
            tf.gather(self.rows, ids) for ids in (self.singles, self.list_items, self.sequences)
        )
        return self._replace(rows=self.rows[:0], singles=singles, list_items=items, sequences=sequences)

    def cut(self, start: tf.Tensor, stop: tf.Tensor) -> "Block":
        first, last = (tf.reduce_sum(self.list_lengths[:at]) for at in (start, stop))
        return Block(self.rows, self.list_items[first:last], *(column[start:stop] for column in self[2:]))

    def only(self, kept: tf.Tensor) -> "Block":
        items = self.list_items[tf.repeat(kept, tf.reduce_sum(self.list_lengths, 1))]
        at = tf.where(kept)[:, 0]
        return Block(self.rows, items, *(tf.gather(column, at) for column in self[2:]))

    @classmethod
    def joined(cls, blocks: "Block") -> "Block":
        """Join blocks, given as ragged tensors. Only their lists of rows are searched for repeats, not their ids."""
        rows, at = tf.unique(blocks.rows.values)
        starts = blocks.rows.row_starts()
        items = tf.gather(at, (blocks.list_items + starts[:, None]).values)
        sample_starts = tf.gather(starts, blocks.singles.value_rowids())[:, None]
        singles, sequences = (tf.gather(at, ids.values + sample_starts) for ids in (blocks.singles, blocks.sequences))
        whole = cls(*(column.values for column in blocks))
        return whole._replace(rows=rows, list_items=items, singles=singles, sequences=sequences)

    def as_batch(self) -> Batch:
        rest = self.singles, self.list_items, self.list_lengths, self.numbers, self.sequences
        inputs = tf.cond(
            tf.size(self.rows) > 0, lambda: Inputs(self.rows, *rest), lambda: Inputs.from_table_rows(*rest)
        )
        return Batch(inputs, self.labels, self.weights, self.row_ids, self.breakdowns)


class Breakdowns(NamedTuple):
    """Asks for the keys that evaluation needs: the group's, the request's, one field's and then each segment's."""

    segments: int = 0
    field: int | None = None


def decode(
    stored: Stored,
    schema: Schema,
    find: Callable[[tf.Tensor], tf.Tensor],
    breakdowns: Breakdowns | None = None,
    fixed_shapes: bool = False,
) -> tuple[Block, tf.Tensor]:
    """Lay a record out by sample, and tell whether its indices are sound. `find` maps keys to table rows, or to -1.

    With `fixed_shapes`, a key that the table lacks keeps its place in the block's rows, as NO_ROW, and the list items
    are followed by others. No sample uses either.
    """
    sizes = [schema.numbers, schema.single_fields, len(schema.lists), len(schema.sequences), len(schema.labels)]
    sizes += [ID_COLUMNS, breakdowns.segments if breakdowns else 0]
    codes, indices, list_lengths, which_lists, labels, ids, segments = tf.split(_columns(stored, sum(sizes)), sizes)

    table_rows, starts = find(stored.keys), tf.cumsum(stored.keys_per_field, exclusive=True)
    fields = owners_of_items(stored.keys_per_field, keys := tf.size(stored.keys))
    has_row = (table_rows >= 0) & (fields < schema.fields)
    # A record's keys are distinct, so no search for the distinct rows is needed.
    if fixed_shapes:
        table_rows, places = tf.where(has_row, table_rows, NO_ROW), tf.range(keys)
    else:
        table_rows, places = (
            tf.gather(table_rows, tf.where(has_row)[:, 0]),
            tf.cumsum(tf.cast(has_row, tf.int32), exclusive=True),
        )
    at = tf.where(has_row, schema.fields + places, fields)
    positions, items = indices + starts[: schema.single_fields, None], tf.gather(at, stored.items)
    listed = tf.reduce_sum(list_lengths)
    block = Block(
        rows=tf.concat([tf.range(schema.fields), table_rows], 0),
        list_items=(items if schema.lists else items[:0]) if fixed_shapes else items[:listed],
        list_lengths=tf.transpose(list_lengths),
        singles=tf.gather(at, tf.transpose(positions)),
        sequences=_sequences(stored, schema, items, listed, which_lists),
        numbers=tf.transpose(_numbers(stored, codes)),
        labels=tf.transpose(tf.cast(labels, tf.float32)),
        weights=stored.weights,
        row_ids=sum(tf.cast(ids[part], tf.int64) * (1 << 16 * part) for part in range(ID_COLUMNS)),
        breakdowns=_breakdowns(stored, positions, segments, breakdowns),
    )
    # An index past its field's keys would silently land on the next field's.
    is_inside = tf.reduce_all(tf.reduce_max(indices, 1) < tf.maximum(stored.keys_per_field[: schema.single_fields], 1))
    return block, is_inside & (tf.reduce_max(stored.items) < tf.maximum(tf.reduce_sum(stored.keys_per_field), 1))


def _columns(stored: Stored, count: int) -> tf.Tensor:
    """Join the low and the high bytes of the first columns, in the shape [count, N]."""
    has_plane = tf.cast([(stored.widths == 1) | (stored.widths == 2), stored.widths == 2], tf.int32)
    numbered = tf.reshape(tf.cumsum(tf.reshape(has_plane, [-1])), [2, -1]) * has_plane
    planes = tf.pad(stored.planes, [[1, 0], [0, 0]])
    low, high = (tf.cast(tf.gather(planes, numbered[byte, :count]), tf.int32) for byte in (0, 1))
    return low + 256 * high


def _numbers(stored: Stored, codes: tf.Tensor) -> tf.Tensor:
    widths = tf.reshape(stored.widths[: (count := codes.shape[0])], [count])
    numbers = tf.cast(codes, tf.float32) + stored.bases[:, None]
    numbers = tf.where(codes == tf.where(widths == 1, 0xFF, 0xFFFF)[:, None], np.float32("nan"), numbers)
    is_float = widths == FLOAT_WIDTH
    sources = tf.where(is_float, count + tf.cumsum(tf.cast(is_float, tf.int32), exclusive=True), tf.range(count))
    return tf.gather(tf.concat([numbers, stored.floats], 0), sources)


def _sequences(stored: Stored, schema: Schema, items: tf.Tensor, first: tf.Tensor, which_lists: tf.Tensor) -> tf.Tensor:
    """Give each sample its sequences, in the shape [N, places]. Their items begin at `first`."""
    places = [tf.zeros([tf.size(stored.weights), 0], tf.int32)]
    if schema.sequences:
        lengths, steps = stored.sequence_lengths[:, None], tf.range(max(each.length for each in schema.sequences))
        at = tf.where(steps < lengths, 1 + first + tf.cumsum(lengths, exclusive=True) + steps, 0)
        distinct = tf.gather(tf.pad(items, [[1, 0]]), at)
        which_lists += tf.cumsum(tf.reduce_max(which_lists, 1, keepdims=True) + 1, exclusive=True)
        places = [tf.gather(distinct[:, : each.length], which_lists[at]) for at, each in enumerate(schema.sequences)]
    return tf.concat(places, 1)


def _breakdowns(stored: Stored, positions: tf.Tensor, segments: tf.Tensor, wanted: Breakdowns | None) -> tf.Tensor:
    count = tf.size(stored.weights)
    if wanted is None:
        return tf.zeros([count, 0], tf.int64)
    of_field = stored.keys[:0] if wanted.field is None else tf.gather(stored.keys, positions[wanted.field])
    named = (stored.groups, stored.requests, of_field)
    filled = [tf.pad(column, [[0, count - tf.size(column)]], constant_values=ANONYMOUS) for column in named]
    starts = tf.cumsum(stored.keys_per_segment, exclusive=True)[: wanted.segments, None]
    keys = tf.concat([filled, tf.gather(stored.segment_keys, segments + starts)], 0)
    return tf.ensure_shape(tf.transpose(keys), [None, len(named) + wanted.segments])
