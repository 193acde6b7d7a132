"""Maps keys to rows of the embedding table. The map does not change during a pass."""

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
        """Return each key's row, or its field's fallback row if the key has none."""
        at = np.searchsorted(self.keys, keys)
        found = at < len(self.keys)
        found[found] = self.keys[at[found]] == keys[found]
        return np.where(found, at + self.fields, fields).astype(np.int64)

    def hash_table(self) -> tf.lookup.StaticHashTable:
        """Build a lookup from key to row, or to -1. It beats a binary search, but each process must rebuild it."""
        rows = np.arange(self.fields, self.rows, dtype=np.int32)
        # TensorFlow refuses an empty table.
        entries = (self.keys, rows) if len(rows) else ([0], [-1])
        content = tf.lookup.KeyValueTensorInitializer(*entries, tf.int64, tf.int32)
        return tf.lookup.StaticHashTable(content, -1, experimental_is_anonymous=True)


class SortedKeys(tf.Module):  # type: ignore[misc]
    """The key map inside an export. It is a variable, so a server loads it without building a hash table."""

    def __init__(self, key_map: KeyMap) -> None:
        super().__init__()
        self._fields, self._count = key_map.fields, len(key_map.keys)
        # A sentinel at the end keeps a search for a very large key within bounds.
        self._keys = tf.Variable(np.append(key_map.keys, np.iinfo(np.int64).max), trainable=False, name="keys")

    def rows(self, keys: tf.Tensor, fields: tf.Tensor) -> tf.Tensor:
        # `tf.searchsorted` fails on empty input, as when every list in a request is empty. The raw op does not.
        at = tf.raw_ops.LowerBound(sorted_inputs=tf.reshape(self._keys, [1, -1]), values=tf.reshape(keys, [1, -1]))
        at = tf.reshape(at, tf.shape(keys))
        found = tf.equal(tf.gather(self._keys, at), keys) & (at < self._count)
        return tf.where(found, at + self._fields, fields)
