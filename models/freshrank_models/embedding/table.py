"""The embedding table: the map from keys to rows, and the rows on disk and in a model's memory.

A row is a key's vector followed by its wide weight for each label. The map does not change during a pass.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf
from numpy.lib.format import open_memmap
from numpy.typing import NDArray

from freshrank.features.keys import Keys

KEYS, VALUES, ACCUMULATORS = "keys.npy", "table.npy", "accumulators.npy"
CHUNK_ROWS = 1 << 16

RowNumbers = NDArray[np.int64]
INT8_LIMIT = 127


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
        is_known = at < len(self.keys)
        is_known[is_known] = self.keys[at[is_known]] == keys[is_known]
        return np.where(is_known, at + self.fields, fields).astype(np.int64)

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
        at, is_known = search(self._keys, keys)
        return tf.where(is_known, at + self._fields, fields)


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


class Rows(NamedTuple):
    """Some of the table's rows, with Adagrad's state for each entry."""

    values: NDArray[np.float32]
    accumulators: NDArray[np.float32]


@dataclass(frozen=True)
class DiskTable:
    """The table, or a worker's share of it, on disk. Its files are mapped only while rows are copied."""

    folder: Path
    key_map: KeyMap

    @classmethod
    def open(cls, folder: Path, fields: int) -> Self:
        return cls(folder, KeyMap(fields, np.load(folder / KEYS)))

    @classmethod
    def create(cls, folder: Path, key_map: KeyMap, width: int, fill: Callable[[RowNumbers], Rows]) -> Self:
        """Write a new table. `fill` gives the content of the rows, and is called for one chunk after another."""
        starts = range(0, key_map.rows, CHUNK_ROWS)
        chunks = (fill(np.arange(start, min(start + CHUNK_ROWS, key_map.rows))) for start in starts)
        return cls.from_chunks(folder, key_map, width, chunks)

    @classmethod
    def from_chunks(cls, folder: Path, key_map: KeyMap, width: int, chunks: Iterable[Rows]) -> Self:
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / KEYS, key_map.keys)
        header = {"descr": "<f4", "fortran_order": False, "shape": (key_map.rows, width)}
        # The files are written, not mapped, so that a full disk is an error here and not a bus error in training.
        with (folder / VALUES).open("wb") as values, (folder / ACCUMULATORS).open("wb") as accumulators:
            for file in (values, accumulators):
                np.lib.format.write_array_header_1_0(file, header)
            for chunk in chunks:
                values.write(chunk.values.tobytes())
                accumulators.write(chunk.accumulators.tobytes())
        return cls(folder, key_map)

    @cached_property
    def width(self) -> int:
        return int(self.values().shape[1])

    @property
    def row_bytes(self) -> int:
        """The memory that one row takes in training, with its accumulators."""
        return 2 * np.float32().itemsize * self.width

    def values(self) -> NDArray[np.float32]:
        """Map the values of all rows into memory, read-only."""
        return self._mapped(VALUES)

    def read(self, rows: RowNumbers) -> Rows:
        return Rows(*(np.asarray(self._mapped(name).take(rows, 0)) for name in (VALUES, ACCUMULATORS)))

    def write(self, rows: RowNumbers, content: Rows) -> None:
        for name, entries in zip((VALUES, ACCUMULATORS), content, strict=True):
            open_memmap(self.folder / name, "r+")[rows] = entries

    def _mapped(self, name: str) -> NDArray[np.float32]:
        return open_memmap(self.folder / name, "r")


class FloatTable(tf.Module):  # type: ignore[misc]
    def __init__(self, values: NDArray[np.float32], vector_width: int) -> None:
        super().__init__()
        self._vector_width = vector_width
        # The length is left open, because each pass loads other rows.
        self.values = tf.Variable(values, shape=[None, values.shape[1]], name="table")

    def look_up(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the vectors and the wide weights of these rows."""
        values = tf.gather(self.values, rows)
        return values[:, : self._vector_width], values[:, self._vector_width :]


class Int8Table(tf.Module):  # type: ignore[misc]
    """A quantised table. Each vector is kept in steps of 1/127 of its largest entry; wide weights stay float32."""

    def __init__(self, values: NDArray[np.float32], vector_width: int) -> None:
        super().__init__()
        codes = np.empty((len(values), vector_width), np.int8)
        floats = np.empty((len(values), 1 + values.shape[1] - vector_width), np.float32)
        for start in range(0, len(values), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            vectors, wide = np.split(values[chunk], [vector_width], 1)
            step = np.abs(vectors).max(1, keepdims=True, initial=1e-30) / INT8_LIMIT
            codes[chunk], floats[chunk] = np.rint(vectors / step), np.hstack([step, wide])
        self.codes = tf.Variable(codes, trainable=False, name="codes")
        self.floats = tf.Variable(floats, trainable=False, name="steps_and_wide")

    def look_up(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        floats = tf.gather(self.floats, rows)
        return tf.cast(tf.gather(self.codes, rows), tf.float32) * floats[:, :1], floats[:, 1:]
