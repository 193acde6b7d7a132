"""The TensorFlow twin of each kind of feature. From a request, it computes what the kind's `encode` puts in a record.

A twin is given all features of its kind at once, so that a request takes few ops. It returns, by the way that its kind
is stored: each feature's keys; numbers of shape [N, total width]; or each list's keys, their rows, and how many rows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from freshrank.features.base import Feature, ListFeature
from freshrank.features.keys import salt
from freshrank.features.kinds import PARTS, Categorical, Counter, Cross, Numeric, TimePart, Vector
from freshrank.features.lists import AFTER_LOWERING, BEFORE_LOWERING, MOST_WORDS, FreeText, IdList, ItemSequence
from freshrank.spec.common import REQUEST_ITEMS, REQUEST_TEXT_BYTES
from freshrank.spec.features import REQUEST_TIME, End
from freshrank_models.serving.request import (
    Items,
    RawRequest,
    at_most,
    local_seconds,
    padded_items,
    text_keys,
)

ListKeys = tuple[tf.Tensor, tf.Tensor, tf.Tensor]


def _categorical(features: Sequence[Categorical], request: RawRequest) -> list[tf.Tensor]:
    return request.keys([feature.name for feature in features])


def _crosses(features: Sequence[Cross], request: RawRequest) -> list[tf.Tensor]:
    return [request.crossed(feature.columns) for feature in features]


def _time_parts(features: Sequence[TimePart], request: RawRequest) -> list[tf.Tensor]:
    seconds = local_seconds(request.columns[REQUEST_TIME], features[0].timezone)
    parts = (PARTS[feature.part] for feature in features)
    indices = ((seconds // length + first) % count for length, count, first in parts)
    return [tf.gather(feature.keys, at) for feature, at in zip(features, indices, strict=True)]


def _id_lists(features: Sequence[IdList], request: RawRequest) -> list[ListKeys]:
    return [_lists(feature, request.columns[feature.name], feature.max_length, feature.keep) for feature in features]


def _texts(features: Sequence[FreeText], request: RawRequest) -> list[ListKeys]:
    def words(feature: FreeText) -> tf.Tensor:
        size = tf.reduce_sum(tf.strings.length(texts := request.columns[feature.name]))
        with at_most(size, REQUEST_TEXT_BYTES, f"bytes of {feature.name}"):
            texts = tf.identity(texts)
        for pattern, replacement in BEFORE_LOWERING:
            texts = tf.strings.regex_replace(texts, pattern, replacement)
        texts = tf.strings.lower(texts, "utf-8")
        for pattern, replacement in AFTER_LOWERING:
            texts = tf.strings.regex_replace(texts, pattern, replacement)
        return texts

    return [_lists(feature, words(feature), MOST_WORDS, "first") for feature in features]


def _lists(feature: ListFeature, texts: tf.Tensor, most: int | None, keep: End) -> ListKeys:
    values, rows, _ = _split(feature, texts, most, keep)
    return text_keys(values, tf.constant(salt(feature.name), tf.int64)), rows, tf.size(texts)


def _numeric(features: Sequence[Numeric], request: RawRequest) -> tf.Tensor:
    return request.side_by_side([request.columns[feature.name] for feature in features])


def _vectors(features: Sequence[Vector | Counter], request: RawRequest) -> tf.Tensor:
    return tf.concat([request.for_each_row(request.columns[feature.name]) for feature in features], 1)


def _sequences(features: Sequence[ItemSequence], request: RawRequest) -> tf.Tensor:
    """Also leaves the items of each sequence that was sent as text in `request.sequences`."""
    numbers = []
    for feature in features:
        if feature.name not in request.sequences:
            request.sequences[feature.name] = sent_items(feature, request.columns[feature.name])
        items, (candidates,) = request.sequences[feature.name], request.keys([feature.of])
        numbers += [items.lengths, tf.reduce_sum(tf.cast(tf.equal(items.keys, candidates[:, None]), tf.int32), 1)]
    return tf.cast(request.side_by_side(numbers), tf.float32)


def sent_items(feature: ItemSequence, texts: tf.Tensor) -> Items:
    values, rows, places = _split(feature, texts, feature.length, feature.keep)
    keys = text_keys(values, tf.constant(salt(feature.of), tf.int64))
    return padded_items(keys, rows, places, tf.size(texts), feature.length)


def _split(
    feature: ListFeature | ItemSequence, texts: tf.Tensor, most: int | None, keep: End
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return the items that count, the row of each, and how far each is from the end that is kept."""
    parts = tf.raw_ops.StringSplitV2(input=texts, sep=feature.separator, maxsplit=REQUEST_ITEMS)
    with at_most(tf.size(parts.values), REQUEST_ITEMS, f"items of {feature.name}"):
        present = tf.not_equal(parts.values, "")
    values, rows = parts.values[present], tf.cast(parts.indices[:, 0][present], tf.int32)
    sizes, at = tf.math.unsorted_segment_sum(tf.ones_like(rows), rows, tf.size(texts)), tf.range(tf.size(rows))
    ends = tf.gather(tf.cumsum(sizes, exclusive=keep == "first"), rows)
    places = at - ends if keep == "first" else ends - 1 - at
    if most is None:
        return values, rows, places
    return values[places < most], rows[places < most], places[places < most]


TWINS: dict[type[Feature], Callable[[Any, RawRequest], Any]] = {
    Categorical: _categorical,
    Cross: _crosses,
    IdList: _id_lists,
    FreeText: _texts,
    TimePart: _time_parts,
    Numeric: _numeric,
    Vector: _vectors,
    Counter: _vectors,
    ItemSequence: _sequences,
}
