"""Turns a request's raw values into a model's inputs, as `freshrank.records.packing` does for logged rows."""

from collections.abc import Sequence
from itertools import chain, groupby
from typing import Any

import tensorflow as tf

from freshrank.features.base import Feature
from freshrank.records.schema import Schema
from freshrank_models.embedding.key_map import SortedKeys
from freshrank_models.inputs.batch import Inputs
from freshrank_models.inputs.raw_request import RawRequest
from freshrank_models.inputs.twins import TWINS


def encode(request: RawRequest, schema: Schema, keys: SortedKeys) -> Inputs:
    """What all rows have in common is hashed and looked up once."""
    count = request.count

    def by_kind(features: Sequence[Feature]) -> list[Any]:
        return [TWINS[kind](list(own), request) for kind, own in groupby(features, type)]

    def side_by_side(tensors: list[tf.Tensor], dtype: tf.DType, rows: tf.Tensor | int = count) -> tf.Tensor:
        return tf.concat(tensors, 1) if tensors else tf.ensure_shape(tf.zeros([rows, 0], dtype), [None, 0])

    singles = side_by_side([], tf.int32)
    if single_keys := list(chain(*by_kind(schema.singles))):
        sizes = tf.concat(tf.shape_n(single_keys), 0)
        fields = tf.repeat(tf.range(schema.single_fields), sizes)
        singles = request.spread(keys.rows(tf.concat(single_keys, 0), fields), sizes)
    items, owners, lengths = [tf.zeros([0], tf.int32)], [tf.zeros([0], tf.int32)], []
    for field, (item_keys, rows, given) in enumerate(chain(*by_kind(schema.lists)), schema.single_fields):
        copies = count // tf.maximum(given, 1)
        items.append(tf.tile(keys.rows(item_keys, tf.constant(field)), [copies]))
        owners.append(tf.reshape(tf.range(copies)[:, None] + rows, [-1]))
        lengths.append(tf.math.unsorted_segment_sum(tf.ones_like(owners[-1]), owners[-1], count)[:, None])
    by_sample = tf.gather(tf.concat(items, 0), tf.argsort(tf.concat(owners, 0), stable=True)) if lengths else items[0]
    numbers = side_by_side(by_kind(schema.dense), tf.float32)
    places = [
        keys.rows(request.sequences[each.name].keys, tf.constant(schema.field_of[each.of])) for each in schema.sequences
    ]
    if len(places) > 1:
        most = tf.reduce_max([tf.shape(own)[0] for own in places]) * tf.minimum(count, 1)
        places = [tf.broadcast_to(own, [most, own.shape[1]]) for own in places]
    sequences = side_by_side(places, tf.int32)
    return Inputs.from_table_rows(singles, by_sample, side_by_side(lengths, tf.int32), numbers, sequences)
