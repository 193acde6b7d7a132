"""The TensorFlow twin of each kind of feature. From a request, it computes what the kind's `encode` puts in a record.

A twin is given all features of its kind at once, so that a request takes few ops. It returns, by the way that its kind
is stored: keys of shape [N, features]; numbers of shape [N, total width]; or each list's keys with their rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from freshrank.features.base import Feature
from freshrank.features.categorical import Categorical
from freshrank.features.crosses import Cross
from freshrank.features.keys import CROSS_MULTIPLIER, salt
from freshrank.features.multi import IdList
from freshrank.features.numeric import Numeric
from freshrank.features.vectors import Vector
from freshrank.logs.ids import EXACT, WHOLE_FLOAT, WITH_EXPONENT


@dataclass
class RawRequest:
    count: tf.Tensor  # N, the number of rows
    columns: dict[str, tf.Tensor]
    keys: dict[str, Callable[[], tf.Tensor]] = field(default_factory=dict)  # of the features encoded so far


def _categorical(features: Sequence[Categorical], request: RawRequest) -> tf.Tensor:
    texts = tf.stack([request.columns[feature.name] for feature in features], 1)
    keys = _keys(texts, [salt(feature.name) for feature in features])
    request.keys |= {feature.name: partial(tf.gather, keys, at, axis=1) for at, feature in enumerate(features)}
    return keys


def _crosses(features: Sequence[Cross], request: RawRequest) -> tf.Tensor:
    def crossed(columns: Sequence[str]) -> tf.Tensor:
        mixed, *others = (tf.bitcast(request.keys[column](), tf.uint64) for column in columns)
        for part in others:
            mixed = mixed * tf.constant(np.uint64(CROSS_MULTIPLIER)) + part
        return tf.bitwise.bitwise_xor(tf.bitcast(mixed, tf.int64), tf.constant(salt(*columns), tf.int64))

    return tf.stack([crossed(feature.columns) for feature in features], 1)


def _id_lists(features: Sequence[IdList], request: RawRequest) -> list[tuple[tf.Tensor, tf.Tensor]]:
    def split(feature: IdList) -> tuple[tf.Tensor, tf.Tensor]:
        parts = tf.raw_ops.StringSplitV2(input=request.columns[feature.name], sep=feature.separator)
        present = tf.not_equal(parts.values, "")
        values, rows = parts.values[present], tf.cast(parts.indices[:, 0][present], tf.int32)
        if feature.max_length:
            sizes = tf.math.unsorted_segment_sum(tf.ones_like(rows), rows, request.count)
            early = tf.range(tf.size(rows)) - tf.gather(tf.cumsum(sizes, exclusive=True), rows) < feature.max_length
            values, rows = values[early], rows[early]
        return _keys(values, salt(feature.name)), rows

    return [split(feature) for feature in features]


def _numeric(features: Sequence[Numeric], request: RawRequest) -> tf.Tensor:
    return tf.stack([request.columns[feature.name] for feature in features], 1)


def _vectors(features: Sequence[Vector], request: RawRequest) -> tf.Tensor:
    return tf.concat([request.columns[feature.name] for feature in features], 1)


def _as_ids(texts: tf.Tensor) -> tf.Tensor:
    """Write 42.0 and 4.2E1 as 42. Few ids are like that, so one pattern finds them and the rest is done on those."""
    where = tf.where(tf.strings.regex_full_match(texts, f"{WHOLE_FLOAT}|{WITH_EXPONENT}"))
    own = tf.gather_nd(texts, where)
    numbers = tf.strings.to_number(own, tf.float64)
    exact = tf.equal(numbers, tf.floor(numbers)) & (tf.abs(numbers) <= EXACT[64])
    digits = tf.strings.as_string(tf.cast(tf.where(exact, numbers, tf.zeros_like(numbers)), tf.int64))
    raised = exact & tf.strings.regex_full_match(own, WITH_EXPONENT)
    plain = tf.where(raised, digits, tf.strings.regex_replace(own, WHOLE_FLOAT, r"\1"))
    return tf.tensor_scatter_nd_update(texts, where, plain)


def _keys(texts: tf.Tensor, salts: int | list[int]) -> tf.Tensor:
    hashes = tf.bitcast(tf.fingerprint(_as_ids(tf.reshape(texts, [-1]))), tf.int64)
    return tf.bitwise.bitwise_xor(tf.reshape(hashes, tf.shape(texts)), tf.constant(salts, tf.int64))


TWINS: dict[type[Feature], Callable[[Any, RawRequest], Any]] = {
    Categorical: _categorical,
    Cross: _crosses,
    IdList: _id_lists,
    Numeric: _numeric,
    Vector: _vectors,
}
