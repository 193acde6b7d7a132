"""Divides the keys among the workers. Each owns one range, so their shares in order of rank are the whole table.

Keys are hashes, so equal ranges hold about equally many. The fallback rows belong to the first worker. The others'
tables begin with such rows too, which are never used.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freshrank.features.keys import Keys
from freshrank.records.cache import key_counts
from freshrank.records.key_counts import KeyCounts
from freshrank.records.manifest import Records, Slice, by_shard
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.embedding.disk_table import CHUNK_ROWS, DiskTable, Rows
from freshrank_models.embedding.key_map import KeyMap


def key_range(rank: int, workers: int) -> tuple[int, int]:
    """Return the least and the greatest key that a worker owns."""
    least, beyond = ((at << 64) // workers - (1 << 63) for at in (rank, rank + 1))
    return least, beyond - 1


def by_owner(keys: Keys, workers: int) -> list[slice]:
    """Return the stretch of the sorted keys that each worker owns."""
    starts = np.searchsorted(keys, [key_range(rank, workers)[0] for rank in range(workers)])
    return [slice(*ends) for ends in pairwise([*starts.tolist(), len(keys)])]


def own_counts(records: Records, slices: Sequence[Slice], workers: WorkerGroup) -> Iterator[KeyCounts]:
    """Yield each shard's counts of this worker's keys. One worker reads a shard's counts, and deals them out."""
    shards = by_shard(slices)
    read = key_counts(records, shards[workers.rank :: workers.size])
    if workers.size == 1:
        yield from read
        return
    for _ in range(0, len(shards), workers.size):
        counts = next(read, KeyCounts.none())
        table = counts.as_array()
        yield from map(
            KeyCounts.of_array, workers.exchange([table[own] for own in by_owner(counts.keys, workers.size)])
        )


def copy_share(whole: DiskTable, folder: Path, workers: WorkerGroup) -> DiskTable:
    """Write this worker's share of a whole table into `folder`."""
    fields, own = whole.key_map.fields, by_owner(whole.key_map.keys, workers.size)[workers.rank]
    key_map = KeyMap(fields, whole.key_map.keys[own].copy())
    return DiskTable.create(
        folder, key_map, whole.width, lambda rows: whole.read(np.where(rows < fields, rows, rows + own.start))
    )


def all_rows(share: DiskTable, workers: WorkerGroup) -> Iterator[Rows]:
    """Yield the whole table's rows in order, a chunk at a time. On all workers but the first, the chunks are empty."""
    own = np.arange(share.key_map.fields if workers.rank else 0, share.key_map.rows)
    for chunk in _in_turn(len(own), lambda at: np.stack(share.read(own[at]), 1), workers):
        yield Rows(chunk[:, 0], chunk[:, 1])


def all_counts(own: KeyCounts, workers: WorkerGroup) -> Iterator[KeyCounts]:
    """Yield all workers' counts in the order of their keys, as `all_rows` does."""
    return map(KeyCounts.of_array, _in_turn(len(own.keys), lambda at: own.only(at).as_array(), workers))


def _in_turn(length: int, read: Callable[[slice], NDArray[Any]], workers: WorkerGroup) -> Iterator[NDArray[Any]]:
    for rank, (theirs,) in enumerate(workers.each([length])):
        for start in range(0, theirs, CHUNK_ROWS):
            yield workers.collect(read(slice(start, start + CHUNK_ROWS) if rank == workers.rank else slice(0)))
