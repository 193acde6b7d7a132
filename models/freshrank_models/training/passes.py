"""Cuts a run's slices into passes that fit the device and the cache, and assigns their shards to the workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from freshrank.errors import InputError
from freshrank.features.keys import Keys
from freshrank.records.key_counts import merge_counts
from freshrank.records.manifest import Records, Slice, by_shard, joined
from freshrank.records.shards import key_counts
from freshrank.settings import CACHE_BYTES
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.embedding.sharding import by_owner
from freshrank_models.embedding.table import DiskTable, KeyMap, RowNumbers
from freshrank_models.training.sharded_steps import Directory

# Preparing a pass takes time in proportion to its samples, and only the passes before can hide that time.
FIRST_PASS_SAMPLES, GROWTH = 250_000, 8
# TensorFlow's scatter counts a table's entries in 32 bits.
MOST_ENTRIES = 2**31 - 1

# For each worker, some slices of one shard each.
Assignments = list[list[Slice]]


@dataclass(frozen=True)
class Limits:
    """The memory and the disk cache that one worker may use."""

    table_bytes: int
    cache_bytes: int = CACHE_BYTES  # for the records of two passes

    def most_rows(self, table: DiskTable) -> int:
        return min(self.table_bytes // table.row_bytes, MOST_ENTRIES // table.width)


@dataclass(frozen=True)
class Pass:
    assignments: list[list[Slice]]  # each worker's shards, oldest first
    rows: RowNumbers  # those of this worker's table that any worker uses, ascending, with the fallback rows
    key_map: KeyMap  # of the keys that this worker's shards use. For a lone worker, it leads into `rows`.
    directory: Directory  # where the rows of `key_map` are held
    reaches: int  # how many of the run's shards have been learnt when this pass ends

    def batch_size(self, rank: int, together: int) -> int:
        """Return a worker's share of the global batch, at most twice an even share, so that all finish together."""
        rows = [sum(part.rows for part in assignment) for assignment in self.assignments]
        share, even = -(-together * rows[rank] // sum(rows)), max(together // len(rows), 1)
        # An even share is usually a number of whole records, which spares more than the small imbalance costs.
        return even if abs(share - even) <= even // 32 else max(min(share, 2 * even), 1)


class _Draft:
    """A pass that is being filled. It notes which rows of this worker's table each worker's shards use."""

    def __init__(self, table: KeyMap, workers: WorkerGroup) -> None:
        self._table, self._workers = table, workers
        self._assignments: Assignments = [[] for _ in range(workers.size)]
        self._used_by = np.zeros((workers.size, table.rows), np.bool_)
        self._used = np.arange(table.rows) < table.fields
        self._rows, self._bytes, self.samples = table.fields, np.zeros(workers.size, np.int64), 0

    def rows_with(self, wanted: list[RowNumbers]) -> int:
        """Count the rows that this worker would hold if the pass also used these."""
        new = [rows[~self._used[rows]] for rows in wanted]
        return self._rows + len(new[0] if len(new) == 1 else np.unique(np.concatenate(new)))

    def bytes_with(self, group: Assignments) -> NDArray[np.int64]:
        return self._bytes + np.array(
            [sum(piece.shards[0].records.size for piece in pieces) for pieces in group], np.int64
        )

    def add(self, group: Assignments, wanted: list[RowNumbers]) -> None:
        self._rows, self._bytes = self.rows_with(wanted), self.bytes_with(group)
        for assignment, pieces, used, rows in zip(self._assignments, group, self._used_by, wanted, strict=True):
            assignment += pieces
            used[rows] = self._used[rows] = True
            self.samples += sum(piece.rows for piece in pieces)

    def finished(self, reaches: int) -> Pass:
        """Tell each worker which of the keys that it uses have a row here, and at which position."""
        fields, rows, workers = self._table.fields, np.flatnonzero(self._used), self._workers
        positions = [np.flatnonzero(used[rows]) for used in self._used_by]
        keys = workers.exchange([self._table.keys[rows[at] - fields] for at in positions])
        directory = Directory(
            owners=np.repeat(np.array([0, *range(workers.size)], np.uint16), [fields, *map(len, keys)]),
            positions=np.concatenate([np.arange(fields), *workers.exchange(positions)], dtype=np.int32),
        )
        return Pass(
            list(map(joined, self._assignments)), rows, KeyMap(fields, np.concatenate(keys)), directory, reaches
        )


def cut_passes(
    records: Records,
    slices: Sequence[Slice],
    table: DiskTable,
    limits: Limits,
    workers: WorkerGroup = WorkerGroup(),
    skipped: int = 0,
) -> Iterator[Pass]:
    """Yield passes of as many consecutive shards as fit. The first few are short, so that training starts soon.

    Each worker reads the key counts of its own shards, and asks the keys' owners for their rows.
    """
    pieces, most = by_shard(slices), limits.most_rows(table)
    groups = list(in_groups(pieces[skipped:], workers.size))
    read = key_counts(records, [piece for group in groups for piece in group[workers.rank]])
    draft, reached, before = _Draft(table.key_map, workers), skipped, sum(piece.rows for piece in pieces[:skipped])
    for group in groups:
        counts = list(islice(read, len(group[workers.rank])))
        keys = (counts[0] if len(counts) == 1 else merge_counts(counts)).keys
        asked = workers.exchange([keys[part] for part in by_owner(keys, workers.size)])
        wanted = [_rows_of(part, table.key_map) for part in asked]
        needed = workers.each([draft.rows_with(wanted)]).max()
        long_enough = draft.samples >= max(GROWTH * before, FIRST_PASS_SAMPLES * workers.size)
        if draft.samples and (long_enough or needed > most or draft.bytes_with(group).max() > limits.cache_bytes // 2):
            yield draft.finished(reached)
            draft, before = _Draft(table.key_map, workers), before + draft.samples
            needed = workers.each([draft.rows_with(wanted)]).max()
        if needed > most:
            raise InputError(
                f"One shard of {group[0][0].day} uses {needed * table.row_bytes:,} bytes of the table, and "
                f"FRESHRANK_TABLE_MEMORY allows {limits.table_bytes:,}. Raise it."
            )
        draft.add(group, wanted)
        reached += sum(map(len, group))
    if draft.samples:
        yield draft.finished(reached)


def in_groups(pieces: Sequence[Slice], workers: int) -> Iterator[Assignments]:
    """Deal out consecutive shards, one to each worker, and more to a worker whose shards have far fewer lookups."""
    group: Assignments = [[] for _ in range(workers)]
    loads = [0] * workers
    for piece in pieces:
        load = max(piece.shards[0].lookups, piece.rows)  # A model of numbers alone looks nothing up.
        if all(group) and min(loads) + load > max(loads):
            yield group
            group, loads = [[] for _ in range(workers)], [0] * workers
        rank = loads.index(min(loads))
        group[rank].append(piece)
        loads[rank] += load
    if any(group):
        yield group


def _rows_of(keys: Keys, table: KeyMap) -> RowNumbers:
    rows = table.find(keys, np.array(-1))
    return rows[rows >= 0]
