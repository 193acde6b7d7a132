"""From raw values to a model's inputs, in TensorFlow ops. The twin of `freshrank.records.packing`."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from freshrank.records.keys import CROSS_MULTIPLIER, WHOLE_FLOAT, salt
from freshrank.records.schema import Schema
from freshrank_models.batch import Inputs
from freshrank_models.key_map import SortedKeys


def signature(schema: Schema) -> dict[str, tf.TensorSpec]:
    features = schema.features
    return {
        name: tf.TensorSpec(
            [None, features.vectors[column]] if column in features.vectors else [None],
            tf.float32 if column in (*features.numeric, *features.vectors) else tf.string,
            name,
        )
        for column, name in schema.served_inputs.items()
    }


def encode(raw: Mapping[str, tf.Tensor], schema: Schema, keys: SortedKeys) -> Inputs:
    features = schema.features
    # Servers do not check shapes, and [N, 1] must not broadcast into something else.
    columns = {
        column: tf.reshape(raw[name], [-1, features.vectors[column]] if column in features.vectors else [-1])
        for column, name in schema.served_inputs.items()
    }
    count = tf.shape(next(iter(columns.values())))[0]
    # Stand-ins only: the ranker puts the constants in their place.
    columns |= {
        column: tf.fill([count], 0.0 if column in features.numeric else "") for column in features.training_only
    }

    def side_by_side(tensors: list[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
        return tf.stack(tensors, 1) if tensors else tf.ensure_shape(tf.zeros([count, 0], dtype), [None, 0])

    texts = side_by_side([columns[column] for column in features.categorical], tf.string)
    categories = _keys(texts, [salt(column) for column in features.categorical])
    crosses = [
        _cross_keys([categories[:, features.categorical.index(column)] for column in cross], salt(*cross))
        for cross in features.crosses
    ]
    singles = keys.rows(tf.concat([categories, side_by_side(crosses, tf.int64)], 1), tf.range(schema.single_fields))

    items, owners, lengths = [tf.zeros([0], tf.int32)], [tf.zeros([0], tf.int32)], []
    for field, (column, multi) in enumerate(features.multi.items(), schema.single_fields):
        parts = tf.raw_ops.StringSplitV2(input=columns[column], sep=multi.separator)
        present = tf.not_equal(parts.values, "")
        values, owner = parts.values[present], tf.cast(parts.indices[:, 0][present], tf.int32)
        if multi.max_length:
            sizes = tf.math.unsorted_segment_sum(tf.ones_like(owner), owner, count)
            early = tf.range(tf.size(owner)) - tf.gather(tf.cumsum(sizes, exclusive=True), owner) < multi.max_length
            values, owner = values[early], owner[early]
        items.append(keys.rows(_keys(values, salt(column)), tf.constant(field)))
        owners.append(owner)
        lengths.append(tf.math.unsorted_segment_sum(tf.ones_like(owners[-1]), owners[-1], count))
    by_sample = tf.gather(tf.concat(items, 0), tf.argsort(tf.concat(owners, 0), stable=True)) if lengths else items[0]

    numbers = side_by_side([columns[column] for column in features.numeric], tf.float32)
    numbers = tf.concat([numbers, *(columns[column] for column in features.vectors)], 1)
    return Inputs.from_table_rows(singles, by_sample, side_by_side(lengths, tf.int32), numbers)


def _keys(texts: tf.Tensor, salts: int | list[int]) -> tf.Tensor:
    hashes = tf.bitcast(tf.fingerprint(tf.strings.regex_replace(tf.reshape(texts, [-1]), WHOLE_FLOAT, r"\1")), tf.int64)
    return tf.bitwise.bitwise_xor(tf.reshape(hashes, tf.shape(texts)), tf.constant(salts, tf.int64))


def _cross_keys(parts: list[tf.Tensor], cross_salt: int) -> tf.Tensor:
    mixed = tf.bitcast(parts[0], tf.uint64)
    for part in parts[1:]:
        mixed = mixed * tf.constant(np.uint64(CROSS_MULTIPLIER)) + tf.bitcast(part, tf.uint64)
    return tf.bitwise.bitwise_xor(tf.bitcast(mixed, tf.int64), tf.constant(cross_salt, tf.int64))
