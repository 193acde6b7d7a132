"""The feature snapshot and the joined tables inside an export. They are plain variables, which any server can load."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from freshrank.features.base import Feature, ListFeature
from freshrank.features.keys import NOBODY, Keys, encode_values
from freshrank.features.kinds import Categorical, Counter, KeyColumn
from freshrank.features.lists import ItemSequence
from freshrank.history.aggregators import FIRST_SEEN, ITEM_KEY, CounterAggregator
from freshrank.history.bundle import Bundle, value_column
from freshrank.history.clock import HOUR
from freshrank.history.events import KEY
from freshrank.logs.arrays import integers, starts_of_runs, whole
from freshrank.records.interface import JoinedTable
from freshrank_models.embedding.table import KeyMap, search, searchable
from freshrank_models.serving.request import Items, Lists, RawRequest, ranges


class _Lookup(tf.Module):  # type: ignore[misc]
    """Its values have a row for each key, and one more at the end for all other keys."""

    def __init__(self, keys: Keys) -> None:
        super().__init__()
        self._keys, self._count = searchable(keys), len(keys)

    def _find(self, keys: tf.Tensor) -> tf.Tensor:
        at, is_known = search(self._keys, keys)
        return tf.where(is_known, at, self._count)


class CounterLookup(_Lookup):
    def __init__(self, bundle: Bundle, feature: Counter) -> None:
        assert bundle.snapshot
        totals, keys, values = CounterAggregator(feature, grain=1).totals, [], []
        for rows in bundle.snapshot_parts(feature.name, [KEY, FIRST_SEEN, *totals]):
            age = (bundle.snapshot.contents.until - integers(rows, FIRST_SEEN)) / HOUR
            values.append(np.column_stack([age, *(integers(rows, name) for name in totals)]).astype(np.float32))
            keys.append(integers(rows, KEY))
        super().__init__(np.concatenate(keys))
        self._values = _constant(np.concatenate([*values, np.array([[np.nan] + [0] * len(totals)], np.float32)]))

    def numbers(self, keys: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._values, self._find(keys))


class SequenceLookup(_Lookup):
    def __init__(self, bundle: Bundle, feature: ItemSequence) -> None:
        rows = pa.concat_tables(bundle.snapshot_parts(feature.name, [KEY, ITEM_KEY]))
        keys = integers(rows, KEY)
        starts = np.flatnonzero(starts_of_runs(keys))
        super().__init__(keys[starts])
        # Each item is stored as an index into the distinct ones. The last stands for an unfilled place.
        items = pc.dictionary_encode(np.append(integers(rows, ITEM_KEY), NOBODY))
        self._items, self._item_keys = _constant(items.indices.to_numpy()), _constant(items.dictionary.to_numpy())
        ends = np.append(starts, [len(keys)] * 2)
        self._spans = _constant(np.column_stack([ends[:-1], ends[1:]]).astype(np.int32))
        self._length, self._unfilled = feature.length, len(keys)

    def items(self, keys: tf.Tensor) -> Items:
        start, stop = tf.unstack(tf.gather(self._spans, self._find(keys)), axis=1)
        places = stop[:, None] - 1 - tf.range(self._length)
        at = tf.where(places >= start[:, None], places, self._unfilled)
        return Items(tf.gather(self._item_keys, tf.gather(self._items, at)), stop - start)


class TableLookup(_Lookup):
    """Its ids, lists and texts are hashed and looked up when the export is made, so a request only gathers them."""

    def __init__(self, bundle: Bundle, table: JoinedTable, key_map: KeyMap) -> None:
        rows, fields = bundle.rows_of(table), bundle.schema.field_of
        keys = integers(rows, KEY)
        rows = rows.take(np.argsort(keys == NOBODY, kind="stable"))
        super().__init__(keys[keys != NOBODY])
        ids, lists, others = dict[str, list[np.ndarray]](), dict[str, list[np.ndarray]](), dict[str, np.ndarray]()
        for name in table.columns:
            feature, values = bundle.signatures.features[name], whole(rows[value_column(name)])
            if isinstance(feature, Categorical | KeyColumn):
                distinct, at = encode_values(name, values)
                ids[name] = [distinct[at], _embedding_rows(key_map, distinct, fields.get(name, 0))[at]]
            elif isinstance(feature, ListFeature):
                encoded = feature.encode_texts(values.cast(pa.string()).fill_null(""))
                assert encoded.rows is not None
                starts = np.searchsorted(encoded.rows, np.arange(len(values) + 1)).astype(np.int32)
                lists[name] = [_embedding_rows(key_map, encoded.keys, fields[name])[encoded.indices], starts]
            else:
                others[name] = _as_sent(feature, values)
        self._by, self._names = tuple(table.keys), (tuple(ids), tuple(lists), tuple(others))
        self._ids = [_constant(np.column_stack(part)) for part in zip(*ids.values(), strict=True)]
        self._lists = [[_constant(part) for part in encoded] for encoded in lists.values()]
        self._others = [_constant(values) for values in others.values()]

    def join(self, request: RawRequest) -> None:
        at, (ids, lists, others) = self._find(request.crossed(self._by)), self._names
        for name, *joined in zip(ids, *(tf.unstack(tf.gather(part, at), axis=1) for part in self._ids), strict=True):
            request.join_ids(name, *joined)
        for name, (items, starts) in zip(lists, self._lists, strict=True):
            first, last = tf.gather(starts, at), tf.gather(starts, at + 1)
            lengths = last - first
            joined = tf.gather(items, ranges(first, last))
            request.lists[name] = Lists(joined, tf.cumsum(lengths, exclusive=True), lengths)
        for name, values in zip(others, self._others, strict=True):
            request.join_values(name, tf.gather(values, at))


def _embedding_rows(key_map: KeyMap, keys: Keys, field: int) -> np.ndarray:
    return key_map.find(keys, np.array(field)).astype(np.int32)


def _as_sent(feature: Feature, values: pa.Array) -> np.ndarray:
    kind, shape = feature.request_type
    if kind == "string":
        return np.asarray(values.cast(pa.string()).fill_null("").cast(pa.binary()).to_numpy(zero_copy_only=False))
    numbers = np.full((len(values), *shape), np.nan, np.float32)
    present = (values.drop_null().flatten() if shape else values.drop_null()).to_numpy(zero_copy_only=False)
    numbers[values.is_valid().to_numpy(zero_copy_only=False)] = present.reshape(-1, *shape)
    return numbers


def _constant(values: np.ndarray) -> tf.Variable:
    return tf.Variable(values, trainable=False)
