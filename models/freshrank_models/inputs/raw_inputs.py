"""Turns a request's raw values into a model's inputs, as `freshrank.records.packing` does for logged rows."""

from collections.abc import Mapping, Sequence
from itertools import chain, groupby
from typing import Any

import tensorflow as tf

from freshrank.features.base import Feature
from freshrank.records.schema import Schema
from freshrank_models.embedding.key_map import SortedKeys
from freshrank_models.inputs.batch import Inputs
from freshrank_models.inputs.twins import TWINS, RawRequest


def signature(schema: Schema) -> dict[str, tf.TensorSpec]:
    types = {name: schema.logged[column].request_type for column, name in schema.served_inputs.items()}
    return {name: tf.TensorSpec([None, *shape], tf.as_dtype(dtype), name) for name, (dtype, shape) in types.items()}


def encode(raw: Mapping[str, tf.Tensor], schema: Schema, keys: SortedKeys) -> Inputs:
    # Servers do not check shapes, and [N, 1] must not broadcast into something else.
    columns = {
        column: tf.reshape(raw[name], [-1, *schema.logged[column].request_type[1]])
        for column, name in schema.served_inputs.items()
    }
    count = tf.shape(next(iter(columns.values())))[0]
    # These only stand in for the training-only features. The ranker puts the constants in their place.
    columns |= {
        column: tf.zeros([count], schema.logged[column].request_type[0]) for column in schema.features.training_only
    }
    request = RawRequest(count, columns)

    def by_kind(features: Sequence[Feature]) -> list[Any]:
        return [TWINS[kind](list(own), request) for kind, own in groupby(features, type)]

    def side_by_side(tensors: list[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
        return tf.concat(tensors, 1) if tensors else tf.ensure_shape(tf.zeros([count, 0], dtype), [None, 0])

    singles = keys.rows(side_by_side(by_kind(schema.singles), tf.int64), tf.range(schema.single_fields))
    items, owners, lengths = [tf.zeros([0], tf.int32)], [tf.zeros([0], tf.int32)], []
    for field, (item_keys, rows) in enumerate(chain(*by_kind(schema.lists)), schema.single_fields):
        items.append(keys.rows(item_keys, tf.constant(field)))
        owners.append(rows)
        lengths.append(tf.math.unsorted_segment_sum(tf.ones_like(rows), rows, count)[:, None])
    by_sample = tf.gather(tf.concat(items, 0), tf.argsort(tf.concat(owners, 0), stable=True)) if lengths else items[0]
    numbers = side_by_side(by_kind(schema.dense), tf.float32)
    return Inputs.from_table_rows(singles, by_sample, side_by_side(lengths, tf.int32), numbers)
