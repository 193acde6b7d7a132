"""The snapshot and the joined tables inside an export. They are plain variables, which any server can load."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from freshrank.features.base import Feature
from freshrank.features.counters import Counter
from freshrank.features.keys import Keys
from freshrank.features.remembered import NOBODY
from freshrank.features.sequences import ItemSequence
from freshrank.history.bundle import Bundle, value_column
from freshrank.history.clock import HOUR
from freshrank.history.counting import FIRST_SEEN, Counting
from freshrank.history.events import KEY, integers, starts_of_runs
from freshrank.history.recalling import ITEM_KEY
from freshrank.logs.faults import whole
from freshrank.records.signatures import JoinedTable
from freshrank_models.embedding.key_map import search, searchable
from freshrank_models.inputs.raw_request import Items


class _Lookup(tf.Module):  # type: ignore[misc]
    """Its values have a row for each key, and one more at the end for all other keys."""

    def __init__(self, keys: Keys) -> None:
        super().__init__()
        self._keys, self._count = searchable(keys), len(keys)

    def _find(self, keys: tf.Tensor) -> tf.Tensor:
        at, found = search(self._keys, keys)
        return tf.where(found, at, self._count)


class CounterLookup(_Lookup):
    def __init__(self, bundle: Bundle, feature: Counter) -> None:
        assert bundle.snapshot
        totals, keys, values = Counting(feature, grain=1).totals, [], []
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
    """Holds each column as a caller would send it, so that both ways of getting a value are encoded alike."""

    def __init__(self, bundle: Bundle, table: JoinedTable) -> None:
        rows, signatures = bundle.rows_of(table), bundle.signatures
        keys = integers(rows, KEY)
        rows = rows.take(np.argsort(keys == NOBODY, kind="stable"))
        super().__init__(keys[keys != NOBODY])
        self._names = tuple(table.columns)
        self._columns = [
            _constant(_as_sent(signatures.features[name], whole(rows[value_column(name)]))) for name in table.columns
        ]

    def columns(self, keys: tf.Tensor) -> Mapping[str, tf.Tensor]:
        at = self._find(keys)
        return {name: tf.gather(values, at) for name, values in zip(self._names, self._columns, strict=True)}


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
