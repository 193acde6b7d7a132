"""Turns a request's raw values into a model's inputs, as `freshrank.records.packing` does for logged rows."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain, groupby
from typing import Any

import numpy as np
import tensorflow as tf

from freshrank.features.base import Feature, ListFeature
from freshrank.features.kinds import Categorical, Counter, KeyColumn
from freshrank.history.bundle import Bundle
from freshrank.logs.values import STANDS_FOR_MISSING
from freshrank.records.interface import DEFAULT, MOST_CANDIDATES, MOST_LIST_ITEMS
from freshrank.records.schema import Schema
from freshrank_models.embedding.table import KeyMap, SortedKeys
from freshrank_models.inputs.batch import Inputs
from freshrank_models.serving.lookups import CounterLookup, SequenceLookup, TableLookup
from freshrank_models.serving.request import (
    Items,
    Lists,
    RawRequest,
    at_most,
    ranges,
)
from freshrank_models.serving.twins import TWINS, sent_items


class RequestEncoder:
    """The part of an export that comes before the model: its key map, its joined tables and its feature snapshot."""

    def __init__(self, schema: Schema, key_map: KeyMap, bundle: Bundle) -> None:
        self._schema, self._bundle, self._signatures = schema, bundle, bundle.signatures
        self.keys = SortedKeys(key_map)
        self._tables = [TableLookup(bundle, table, key_map) for table in bundle.joined.tables]
        self._history = [
            CounterLookup(bundle, feature) if isinstance(feature, Counter) else SequenceLookup(bundle, feature)
            for feature in bundle.from_history
        ]

    @property
    def lookups(self) -> list[tf.Module]:
        return [*self._tables, *self._history]

    def input_specs(self) -> dict[str, dict[str, tf.TensorSpec]]:
        """Describe the inputs of each signature."""

        def spec_of(signature: str, column: str, name: str) -> tf.TensorSpec:
            dtype, shape = self._signatures.features[column].request_type
            # A value that all candidates share may come without the first axis.
            return tf.TensorSpec([None, *shape] if signature == DEFAULT else None, tf.as_dtype(dtype), name)

        return {
            signature: {
                name: spec_of(signature, column, name) for column, name in self._signatures.inputs(signature).items()
            }
            for signature in self._signatures.columns
        }

    def encode(self, signature: str, raw: Mapping[str, tf.Tensor]) -> Inputs:
        """What all rows have in common is hashed and looked up once.

        Columns are treated together where they can be, since each op adds to the time to export, load and answer.
        """
        schema, features = self._schema, self._signatures.features
        # Servers do not check shapes, and [N, 1] must not broadcast into something else.
        shape_of = cache(lambda shape: tf.constant([-1, *shape]))
        sent = {
            column: tf.reshape(raw[name], shape_of(features[column].request_type[1]))
            for column, name in self._signatures.inputs(signature).items()
        }
        count = _count(sent, may_share=signature != DEFAULT)
        with tf.control_dependencies([count]):
            checked = tf.identity_n(list(sent.values()))
        request = RawRequest(count, _with_nans(dict(zip(sent, checked, strict=True))))
        # These only stand in for the training-only features. The ranker puts the constants in their place.
        request.columns |= {
            column: tf.zeros([1], features[column].request_type[0]) for column in schema.features.training_only
        }
        request.keys([column for column in request.columns if isinstance(features[column], Categorical | KeyColumn)])
        for table in self._tables if signature != DEFAULT else ():
            table.join(request)
        self._add_history(request)
        numbers = _concatenated(_by_kind(schema.dense, request), tf.float32, request)
        lists, singles = _all_lists(request, schema, self.keys), _singles(request, schema, self.keys)
        return Inputs.from_table_rows(singles, *lists, numbers, _sequences(request, schema, self.keys))

    def _add_history(self, request: RawRequest) -> None:
        for feature, lookup in zip(self._bundle.from_history, self._history, strict=True):
            keys = request.crossed(feature.by)
            if isinstance(feature, Counter):
                request.columns[feature.name] = lookup.numbers(keys)
                continue
            items = lookup.items(keys)
            if feature.name in request.columns:
                sent = sent_items(feature, request.columns[feature.name])
                is_sent = sent.lengths > 0
                items = Items(
                    tf.where(is_sent[:, None], sent.keys, items.keys), tf.where(is_sent, sent.lengths, items.lengths)
                )
            request.sequences[feature.name] = items


def _with_nans(columns: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    def restored(values: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.equal(values, STANDS_FOR_MISSING), np.nan, values)

    numbers = {name: values for name, values in columns.items() if values.dtype != tf.string}
    columns = columns | {name: restored(values) for name, values in numbers.items() if values.shape.rank > 1}
    if singles := {name: values for name, values in numbers.items() if values.shape.rank == 1}:
        sizes = tf.concat(tf.shape_n(values := list(singles.values())), 0)
        columns |= zip(singles, tf.split(restored(tf.concat(values, 0)), sizes, num=len(values)), strict=True)
    return columns


def _count(columns: Mapping[str, tf.Tensor], may_share: bool) -> tf.Tensor:
    """Return the number of rows, or fail if the inputs do not agree on it, or it is over the limit."""
    ranks = [values.shape.rank for values in columns.values()]
    shapes = [
        shape for _, alike in groupby(columns.values(), lambda each: each.dtype) for shape in tf.shape_n([*alike])
    ]
    sizes = tf.gather(tf.concat(shapes, 0), np.cumsum([0, *ranks[:-1]]))
    count = tf.reduce_max(sizes) * tf.minimum(tf.reduce_min(sizes), 1)
    fits = tf.equal(sizes, count) | tf.equal(sizes, 1) if may_share else tf.equal(sizes, count)
    rule = "Each input must have a value for each row" + ", or one for all" * may_share
    facts = [f"{rule}. The lengths of {', '.join(columns)} are", sizes]
    agreed = tf.raw_ops.Assert(condition=tf.reduce_all(fits), data=facts, summarize=len(columns))
    with tf.control_dependencies([agreed]), at_most(count, MOST_CANDIDATES, "candidates"):
        return tf.identity(count)


def _by_kind(features: Sequence[Feature], request: RawRequest) -> list[Any]:
    return [TWINS[kind](list(group), request) for kind, group in groupby(features, type)]


def _concatenated(tensors: list[tf.Tensor], dtype: tf.DType, request: RawRequest) -> tf.Tensor:
    return tf.concat(tensors, 1) if tensors else tf.ensure_shape(tf.zeros([request.count, 0], dtype), [None, 0])


def _singles(request: RawRequest, schema: Schema, keys: SortedKeys) -> tf.Tensor:
    if not schema.singles:
        return _concatenated([], tf.int32, request)
    rows = dict(request.embedding_rows)
    if unknown := [feature for feature in schema.singles if feature.name not in rows]:
        hashed = list(chain(*_by_kind(unknown, request)))
        sizes = tf.concat(tf.shape_n(hashed), 0)
        fields = tf.repeat([schema.field_of[feature.name] for feature in unknown], sizes)
        looked_up = tf.split(keys.rows(tf.concat(hashed, 0), fields), sizes, num=len(hashed))
        rows |= {feature.name: column for feature, column in zip(unknown, looked_up, strict=True)}
    return request.side_by_side([rows[feature.name] for feature in schema.singles])


def _all_lists(request: RawRequest, schema: Schema, keys: SortedKeys) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the items, sample after sample, and the lengths as [N, lists]."""
    if not (lists := [_lists(feature, schema.field_of[feature.name], request, keys) for feature in schema.lists]):
        return tf.zeros([0], tf.int32), _concatenated([], tf.int32, request)
    items = [encoded.items for encoded in lists]
    offsets = tf.cumsum(tf.concat(tf.shape_n(items), 0), exclusive=True)
    starts = request.side_by_side([encoded.starts for encoded in lists]) + offsets
    lengths = request.side_by_side([encoded.lengths for encoded in lists])
    with at_most(tf.reduce_sum(tf.cast(lengths, tf.int64)), MOST_LIST_ITEMS, "list items over all of its candidates"):
        places = ranges(tf.reshape(starts, [-1]), tf.reshape(starts + lengths, [-1]))
    return tf.gather(tf.concat(items, 0), places), lengths


def _lists(feature: ListFeature, field: int, request: RawRequest, keys: SortedKeys) -> Lists:
    if (texts := request.columns.get(feature.name)) is None:
        return request.lists[feature.name]
    ((item_keys, owners, count),) = TWINS[type(feature)]([feature], request)
    lengths = tf.math.unsorted_segment_sum(tf.ones_like(owners), owners, count)
    sent = Lists(keys.rows(item_keys, tf.constant(field)), tf.cumsum(lengths, exclusive=True), lengths)
    return sent.unless(tf.equal(texts, ""), request.lists[feature.name]) if feature.name in request.lists else sent


def _sequences(request: RawRequest, schema: Schema, keys: SortedKeys) -> tf.Tensor:
    places = [
        keys.rows(request.sequences[feature.name].keys, tf.constant(schema.field_of[feature.of]))
        for feature in schema.sequences
    ]
    if len(places) > 1:
        most = tf.reduce_max([tf.shape(rows)[0] for rows in places]) * tf.minimum(request.count, 1)
        places = [tf.broadcast_to(rows, [most, rows.shape[1]]) for rows in places]
    return _concatenated(places, tf.int32, request)
