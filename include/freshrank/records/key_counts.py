"""Counts how often each key has occurred, and when it last did. Counts merge over records, shards and days."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from freshrank.features.keys import Keys
from freshrank.storage.location import Location


@dataclass(frozen=True)
class KeyCounts:
    keys: Keys
    fields: NDArray[np.int32]
    counts: NDArray[np.int64]
    last_seen: NDArray[np.int32]  # days since 1970

    @classmethod
    def none(cls) -> "KeyCounts":
        return cls(np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.int64), np.empty(0, np.int32))

    def only(self, which: NDArray[np.bool_] | NDArray[np.intp] | slice) -> "KeyCounts":
        return KeyCounts(*(values[which] for values in vars(self).values()))

    def as_array(self) -> NDArray[np.int64]:
        """Return one row of four numbers for each key."""
        return np.column_stack(list(vars(self).values()))

    @classmethod
    def of_array(cls, rows: NDArray[np.int64]) -> "KeyCounts":
        return cls(*(rows[:, at].astype(empty.dtype) for at, empty in enumerate(vars(cls.none()).values())))

    def write(self, path: Path) -> None:
        write_counts([self], path)

    @classmethod
    def read(cls, path: Location) -> "KeyCounts":
        table = pq.ParquetFile(pa.BufferReader(path.read_bytes())).read()
        return cls(**{name: table[name].to_numpy() for name in table.column_names})

    @classmethod
    def read_range(cls, path: Path, least: int, greatest: int) -> "KeyCounts":
        """Read the counts of the keys in a range, without holding the others."""
        parts = [cls.none()]
        for batch in pq.ParquetFile(path).iter_batches():
            counts = cls(**{name: batch[name].to_numpy() for name in batch.column_names})
            parts.append(counts.only((least <= counts.keys) & (counts.keys <= greatest)))
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def write_counts(parts: Iterable[KeyCounts], path: Path) -> None:
    """Write one file from parts whose keys follow each other in order."""
    schema = pa.table(vars(KeyCounts.none())).schema
    packed = dict.fromkeys(["fields", "counts", "last_seen"], "DELTA_BINARY_PACKED")
    with pq.ParquetWriter(
        path, schema, compression="none", use_dictionary=False, column_encoding=packed, write_statistics=False
    ) as writer:
        for part in parts:
            writer.write_table(pa.table(vars(part), schema))


def merge_counts(parts: Iterable[KeyCounts]) -> KeyCounts:
    """Sum the counts and sort them by key. Parts are merged as they come, so memory follows the distinct keys."""
    held = [KeyCounts.none()]
    waiting = 0
    for part in parts:
        held.append(part)
        waiting += len(part.keys)
        if waiting > max(len(held[0].keys), 4_000_000):
            held, waiting = [_fold(held)], 0
    return _fold(held)


def _fold(parts: list[KeyCounts]) -> KeyCounts:
    keys, at = np.unique(np.concatenate([part.keys for part in parts]), return_inverse=True)
    fields = np.empty(len(keys), np.int32)
    fields[at] = np.concatenate([part.fields for part in parts])
    counts = np.bincount(at, np.concatenate([part.counts for part in parts]), len(keys))
    last_seen = np.full(len(keys), np.iinfo(np.int32).min, np.int32)
    np.maximum.at(last_seen, at, np.concatenate([part.last_seen for part in parts]))
    return KeyCounts(keys, fields, counts.astype(np.int64), last_seen)
