"""Which table row each key uses. Fixed while a pass runs."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.features.keys import Keys


@dataclass(frozen=True)
class KeyMap:
    """Row f is field f's fallback, and row `fields + i` belongs to `keys[i]`. No two keys share a row."""

    fields: int
    keys: Keys  # sorted

    @property
    def rows(self) -> int:
        return self.fields + len(self.keys)

    def find(self, keys: Keys, fields: NDArray[np.integer]) -> Keys:
        """Each key's row, or its field's fallback."""
        at = np.searchsorted(self.keys, keys)
        found = at < len(self.keys)
        found[found] = self.keys[at[found]] == keys[found]
        return np.where(found, at + self.fields, fields).astype(np.int64)

    def hash_table(self) -> tf.lookup.StaticHashTable:
        """Gives a key's row, or -1. Faster than a search, but built anew by each process that loads it."""
        rows = np.arange(self.fields, self.rows, dtype=np.int32)
        # TensorFlow refuses an empty table.
        entries = (self.keys, rows) if len(rows) else ([0], [-1])
        content = tf.lookup.KeyValueTensorInitializer(*entries, tf.int64, tf.int32)
        return tf.lookup.StaticHashTable(content, -1, experimental_is_anonymous=True)


class SortedKeys(tf.Module):  # type: ignore[misc]
    """The map as an export holds it: a variable, which a server loads as fast as it can read it."""

    def __init__(self, key_map: KeyMap) -> None:
        super().__init__()
        self._fields, self._count = key_map.fields, len(key_map.keys)
        # One more entry, so that a search that runs off the end still lands on something.
        self._keys = tf.Variable(np.append(key_map.keys, np.iinfo(np.int64).max), trainable=False, name="keys")

    def rows(self, keys: tf.Tensor, fields: tf.Tensor) -> tf.Tensor:
        # The raw op, because `tf.searchsorted` fails on no keys at all, as when every list in a request is empty.
        at = tf.raw_ops.LowerBound(sorted_inputs=tf.reshape(self._keys, [1, -1]), values=tf.reshape(keys, [1, -1]))
        at = tf.reshape(at, tf.shape(keys))
        found = tf.equal(tf.gather(self._keys, at), keys) & (at < self._count)
        return tf.where(found, at + self._fields, fields)
