"""Turns a request's raw values into a model's inputs, as `freshrank.records.packing` does for logged rows."""

from collections.abc import Sequence
from itertools import chain, groupby
from typing import Any

import tensorflow as tf

from freshrank.features.base import Feature, ListFeature
from freshrank.records.schema import Schema
from freshrank.records.signatures import MOST_LIST_ITEMS
from freshrank_models.embedding.key_map import SortedKeys
from freshrank_models.inputs.batch import Inputs
from freshrank_models.inputs.raw_request import Lists, RawRequest, at_most, ranges
from freshrank_models.inputs.twins import TWINS


def encode(request: RawRequest, schema: Schema, keys: SortedKeys) -> Inputs:
    """What all rows have in common is hashed and looked up once."""
    numbers = _concatenated(_by_kind(schema.dense, request), tf.float32, request)
    lists = _all_lists(request, schema, keys)
    return Inputs.from_table_rows(_singles(request, schema, keys), *lists, numbers, _sequences(request, schema, keys))


def _by_kind(features: Sequence[Feature], request: RawRequest) -> list[Any]:
    return [TWINS[kind](list(own), request) for kind, own in groupby(features, type)]


def _concatenated(tensors: list[tf.Tensor], dtype: tf.DType, request: RawRequest) -> tf.Tensor:
    return tf.concat(tensors, 1) if tensors else tf.ensure_shape(tf.zeros([request.count, 0], dtype), [None, 0])


def _singles(request: RawRequest, schema: Schema, keys: SortedKeys) -> tf.Tensor:
    if not schema.singles:
        return _concatenated([], tf.int32, request)
    rows = dict(request.embedding_rows)
    if unknown := [feature for feature in schema.singles if feature.name not in rows]:
        own = list(chain(*_by_kind(unknown, request)))
        sizes = tf.concat(tf.shape_n(own), 0)
        fields = tf.repeat([schema.field_of[feature.name] for feature in unknown], sizes)
        found = tf.split(keys.rows(tf.concat(own, 0), fields), sizes, num=len(own))
        rows |= {feature.name: each for feature, each in zip(unknown, found, strict=True)}
    return request.side_by_side([rows[feature.name] for feature in schema.singles])


def _all_lists(request: RawRequest, schema: Schema, keys: SortedKeys) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the items, sample after sample, and the lengths as [N, lists]."""
    if not (lists := [_lists(each, schema.field_of[each.name], request, keys) for each in schema.lists]):
        return tf.zeros([0], tf.int32), _concatenated([], tf.int32, request)
    items = [own.items for own in lists]
    offsets = tf.cumsum(tf.concat(tf.shape_n(items), 0), exclusive=True)
    starts = request.side_by_side([own.starts for own in lists]) + offsets
    lengths = request.side_by_side([own.lengths for own in lists])
    with at_most(tf.reduce_sum(tf.cast(lengths, tf.int64)), MOST_LIST_ITEMS, "list items over all of its candidates"):
        places = ranges(tf.reshape(starts, [-1]), tf.reshape(starts + lengths, [-1]))
    return tf.gather(tf.concat(items, 0), places), lengths


def _lists(feature: ListFeature, field: int, request: RawRequest, keys: SortedKeys) -> Lists:
    if (texts := request.columns.get(feature.name)) is None:
        return request.lists[feature.name]
    ((item_keys, owners, given),) = TWINS[type(feature)]([feature], request)
    lengths = tf.math.unsorted_segment_sum(tf.ones_like(owners), owners, given)
    sent = Lists(keys.rows(item_keys, tf.constant(field)), tf.cumsum(lengths, exclusive=True), lengths)
    return sent.unless(tf.equal(texts, ""), request.lists[feature.name]) if feature.name in request.lists else sent


def _sequences(request: RawRequest, schema: Schema, keys: SortedKeys) -> tf.Tensor:
    places = [
        keys.rows(request.sequences[each.name].keys, tf.constant(schema.field_of[each.of])) for each in schema.sequences
    ]
    if len(places) > 1:
        most = tf.reduce_max([tf.shape(own)[0] for own in places]) * tf.minimum(request.count, 1)
        places = [tf.broadcast_to(own, [most, own.shape[1]]) for own in places]
    return _concatenated(places, tf.int32, request)
