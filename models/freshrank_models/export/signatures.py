"""The functions behind an export's signatures."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from freshrank.features.categorical import Categorical
from freshrank.features.counters import Counter
from freshrank.features.remembered import KeyColumn
from freshrank.history.bundle import Bundle
from freshrank.logs.numbers import STANDS_FOR_MISSING
from freshrank.records.signatures import DEFAULT, MOST_CANDIDATES
from freshrank_models.embedding.key_map import SortedKeys
from freshrank_models.export.lookups import CounterLookup, SequenceLookup, TableLookup
from freshrank_models.inputs import raw_inputs
from freshrank_models.inputs.raw_request import Items, RawRequest, at_most
from freshrank_models.inputs.twins import sent_items
from freshrank_models.networks.ranker import Ranker


class Served:
    def __init__(self, ranker: Ranker, bundle: Bundle) -> None:
        self._ranker, self._bundle, self._signatures = ranker, bundle, bundle.signatures
        self.keys = SortedKeys(ranker.key_map)
        self._tables = [TableLookup(bundle, table, ranker.key_map) for table in bundle.joined.tables]
        self._remembered = [
            CounterLookup(bundle, each) if isinstance(each, Counter) else SequenceLookup(bundle, each)
            for each in bundle.remembered
        ]
        self._scores = tf.function(ranker.scores, autograph=False)

    @property
    def lookups(self) -> list[tf.Module]:
        return [*self._tables, *self._remembered]

    def functions(self) -> dict[str, Any]:
        return {
            name: tf.function(partial(self._serve, name), autograph=False).get_concrete_function(self._specs(name))
            for name in self._signatures.columns
        }

    def _specs(self, signature: str) -> dict[str, tf.TensorSpec]:
        specs = {}
        for column, name in self._signatures.inputs(signature).items():
            dtype, shape = self._signatures.features[column].request_type
            # A value that all candidates share may come without the first axis.
            specs[name] = tf.TensorSpec([None, *shape] if signature == DEFAULT else None, tf.as_dtype(dtype), name)
        return specs

    def _serve(self, signature: str, raw: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        schema, features = self._ranker.schema, self._signatures.features
        # Servers do not check shapes, and [N, 1] must not broadcast into something else.
        sent = {
            column: tf.reshape(raw[name], [-1, *features[column].request_type[1]])
            for column, name in self._signatures.inputs(signature).items()
        }
        count = _count(sent, may_share=signature != DEFAULT)
        with tf.control_dependencies([count]):
            checked = tf.identity_n(list(sent.values()))
        request = RawRequest(count, dict(zip(sent, map(_with_nans, checked), strict=True)))
        # These only stand in for the training-only features. The ranker puts the constants in their place.
        request.columns |= {
            column: tf.zeros([1], features[column].request_type[0]) for column in schema.features.training_only
        }
        request.keys([column for column in request.columns if isinstance(features[column], Categorical | KeyColumn)])
        for table in self._tables if signature != DEFAULT else ():
            table.join(request)
        self._remember(request)
        scores = self._scores(raw_inputs.encode(request, schema, self.keys))
        return dict(zip(schema.labels, tf.unstack(scores, axis=1), strict=True))

    def _remember(self, request: RawRequest) -> None:
        for feature, lookup in zip(self._bundle.remembered, self._remembered, strict=True):
            keys = request.crossed(feature.by)
            if isinstance(feature, Counter):
                request.columns[feature.name] = lookup.numbers(keys)
                continue
            items = lookup.items(keys)
            if feature.name in request.columns:
                sent = sent_items(feature, request.columns[feature.name])
                given = sent.lengths > 0
                items = Items(
                    tf.where(given[:, None], sent.keys, items.keys), tf.where(given, sent.lengths, items.lengths)
                )
            request.sequences[feature.name] = items


def _with_nans(values: tf.Tensor) -> tf.Tensor:
    return values if values.dtype == tf.string else tf.where(tf.equal(values, STANDS_FOR_MISSING), np.nan, values)


def _count(columns: Mapping[str, tf.Tensor], may_share: bool) -> tf.Tensor:
    """Return the number of rows, or fail if the inputs do not agree on it, or it is over the limit."""
    sizes = tf.stack([tf.size(own) if own.shape.rank == 1 else tf.shape(own)[0] for own in columns.values()])
    count = tf.reduce_max(sizes) * tf.minimum(tf.reduce_min(sizes), 1)
    fits = tf.equal(sizes, count) | tf.equal(sizes, 1) if may_share else tf.equal(sizes, count)
    rule = "Each input must have a value for each row" + ", or one for all" * may_share
    facts = [f"{rule}. The lengths of {', '.join(columns)} are", sizes]
    agreed = tf.raw_ops.Assert(condition=tf.reduce_all(fits), data=facts, summarize=len(columns))
    with tf.control_dependencies([agreed]), at_most(count, MOST_CANDIDATES, "candidates"):
        return tf.identity(count)
