"""Decides from their counts which keys get a row of the table, and divides those keys among the workers.

Each worker owns one range of keys, so their shares in order of rank are the whole table. Keys are hashes, so equal
ranges hold about equally many. The fallback rows belong to the first worker. The others' tables begin with such rows
too, which are never used.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freshrank.features.keys import Keys
from freshrank.records.key_counts import KeyCounts
from freshrank.records.manifest import Records, Slice, by_shard
from freshrank.records.shards import key_counts
from freshrank.spec import KeyTable, days_in
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.embedding.table import CHUNK_ROWS, DiskTable, KeyMap, Rows

# Under the cap, an occurrence is worth half as much for each week since the key was last seen.
HALF_LIFE_DAYS = 7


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
            KeyCounts.of_array, workers.exchange([table[stretch] for stretch in by_owner(counts.keys, workers.size)])
        )


def copy_share(whole: DiskTable, folder: Path, workers: WorkerGroup) -> DiskTable:
    """Write this worker's share of a whole table into `folder`."""
    fields, stretch = whole.key_map.fields, by_owner(whole.key_map.keys, workers.size)[workers.rank]
    key_map = KeyMap(fields, whole.key_map.keys[stretch].copy())
    return DiskTable.create(
        folder, key_map, whole.width, lambda rows: whole.read(np.where(rows < fields, rows, rows + stretch.start))
    )


def all_rows(share: DiskTable, workers: WorkerGroup) -> Iterator[Rows]:
    """Yield the whole table's rows in order, a chunk at a time. On all workers but the first, the chunks are empty."""
    rows = np.arange(share.key_map.fields if workers.rank else 0, share.key_map.rows)
    for chunk in _in_turn(len(rows), lambda at: np.stack(share.read(rows[at]), 1), workers):
        yield Rows(chunk[:, 0], chunk[:, 1])


def all_counts(counts: KeyCounts, workers: WorkerGroup) -> Iterator[KeyCounts]:
    """Yield all workers' counts in the order of their keys, as `all_rows` does."""
    return map(KeyCounts.of_array, _in_turn(len(counts.keys), lambda at: counts.only(at).as_array(), workers))


def _in_turn(length: int, read: Callable[[slice], NDArray[Any]], workers: WorkerGroup) -> Iterator[NDArray[Any]]:
    for rank, (count,) in enumerate(workers.each([length])):
        for start in range(0, count, CHUNK_ROWS):
            yield workers.collect(read(slice(start, start + CHUNK_ROWS) if rank == workers.rank else slice(0)))


def admit(
    fields: int, counts: KeyCounts, rules: KeyTable, workers: WorkerGroup = WorkerGroup()
) -> tuple[KeyMap, KeyCounts]:
    """Return the key map to train with, and the counts to store for the next run.

    The counts cover the admitted keys, and up to `max_rows` more that may be admitted later. Each worker passes the
    counts of its own keys, and together they admit the very keys that one would.
    """
    age = workers.each([counts.last_seen.max(initial=np.iinfo(np.int32).min)]).max() - counts.last_seen
    worth = np.log2(counts.counts) - age / HALF_LIFE_DAYS
    alive, frequent = age < days_in(rules.expire_after), counts.counts >= rules.min_count
    admitted = _best(alive & frequent, worth, rules.max_rows, workers)
    waiting = _best(alive & ~admitted, worth, rules.max_rows, workers)
    return KeyMap(fields, counts.keys[admitted]), counts.only(admitted | waiting)


def _best(
    candidates: NDArray[np.bool_], worth: NDArray[np.float64], most: int, workers: WorkerGroup
) -> NDArray[np.bool_]:
    """Choose the `most` worthiest of all workers' candidates. Among equals, the lower keys are chosen."""
    if workers.each([int(candidates.sum())]).sum() <= most:
        return candidates
    histogram = np.concatenate(workers.gather(np.column_stack(np.unique(worth[candidates], return_counts=True))))
    levels, sizes = histogram[np.argsort(-histogram[:, 0])].T
    threshold = levels[np.searchsorted(np.cumsum(sizes), most)]
    chosen, tied = candidates & (worth > threshold), np.flatnonzero(candidates & (worth == threshold))
    room = most - sizes[levels > threshold].sum() - workers.each([len(tied)])[: workers.rank].sum()
    chosen[tied[: max(int(room), 0)]] = True
    return np.asarray(chosen)
