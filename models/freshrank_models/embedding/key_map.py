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
        self._fields, self._keys = key_map.fields, searchable(key_map.keys)

    def rows(self, keys: tf.Tensor, fields: tf.Tensor) -> tf.Tensor:
        at, found = search(self._keys, keys)
        return tf.where(found, at + self._fields, fields)


def searchable(keys: Keys) -> tf.Variable:
    """Hold sorted keys. A sentinel at the end keeps a search for a very large key within bounds."""
    return tf.Variable(np.append(keys, np.iinfo(np.int64).max), trainable=False, name="keys")


def search(among: tf.Variable, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return each key's position, and whether it is there."""
    # Once a variable has been gathered from, each read of it is a copy. So the gathering is from what was read.
    known = among.value()
    # `tf.searchsorted` fails on empty input, as when every list in a request is empty. The raw op does not.
    at = tf.raw_ops.LowerBound(sorted_inputs=tf.reshape(known, [1, -1]), values=tf.reshape(keys, [1, -1]))
    at = tf.ensure_shape(tf.reshape(at, tf.shape(keys)), keys.shape)
    return at, tf.equal(tf.gather(known, at), keys) & (at < known.shape[0] - 1)
