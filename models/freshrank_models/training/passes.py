"""Cuts a run's slices into passes that fit the device and the cache, and assigns their shards to the workers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from freshrank.errors import InputError
from freshrank.records.cache import key_counts
from freshrank.records.key_counts import KeyCounts
from freshrank.records.manifest import Records, Slice, joined
from freshrank.settings import CACHE_BYTES
from freshrank_models.embedding.disk_table import DiskTable, RowNumbers
from freshrank_models.embedding.key_map import KeyMap

# Preparing a pass takes time in proportion to its samples, and only the passes before can hide that time.
FIRST_PASS_SAMPLES, GROWTH = 250_000, 8


@dataclass(frozen=True)
class Limits:
    """The memory and the disk cache that one worker may use."""

    table_bytes: int
    cache_bytes: int = CACHE_BYTES  # for the records of two passes


@dataclass(frozen=True)
class Pass:
    assignments: list[list[Slice]]  # each worker's shards, oldest first
    rows: RowNumbers  # of the whole table, ascending; the fallback rows are always among them
    key_map: KeyMap  # into `rows`
    reaches: int  # how many of the run's shards have been learnt when this pass ends

    def batch_size(self, rank: int, together: int) -> int:
        """Return a worker's share of the global batch, at most twice an even share, so that all finish together."""
        rows = [sum(part.rows for part in assignment) for assignment in self.assignments]
        return max(min(-(-together * rows[rank] // sum(rows)), 2 * together // len(rows)), 1)


@dataclass
class _Assignment:
    pieces: list[Slice] = field(default_factory=list)
    lookups: int = 0
    size: int = 0


def cut_passes(
    records: Records, slices: Sequence[Slice], table: DiskTable, limits: Limits, workers: int = 1, skipped: int = 0
) -> Iterator[Pass]:
    """Yield passes of as many consecutive shards as fit. The first few are short, so that training starts soon."""
    whole, most = table.key_map, limits.table_bytes // table.row_bytes
    pieces = [part.only(shard) for part in slices for shard in part.shards]
    assignments, used, count = [_Assignment() for _ in range(workers)], np.zeros(whole.rows, np.bool_), 0
    start, before, samples = skipped, sum(piece.rows for piece in pieces[:skipped]), 0

    for at, counts in enumerate(key_counts(records, pieces[skipped:]), skipped):
        piece, rows = pieces[at], _rows_of(counts, whole)
        (shard,) = piece.shards
        if len(rows) > most:
            raise InputError(
                f"One shard of {piece.day} uses {len(rows) * table.row_bytes:,} bytes of the table, and "
                f"FRESHRANK_TABLE_MEMORY allows {limits.table_bytes:,}. Raise it."
            )
        assignment = min(assignments, key=lambda assignment: assignment.lookups)
        long_enough = samples >= max(GROWTH * before, FIRST_PASS_SAMPLES) and (at - start) % workers == 0
        cache_full = assignment.pieces and assignment.size + shard.records.size > limits.cache_bytes // 2
        if long_enough or cache_full or count + np.count_nonzero(~used[rows]) > most:
            yield _as_pass(assignments, used, whole, at)
            assignments, used, count = [_Assignment() for _ in assignments], np.zeros_like(used), 0
            assignment, start, before, samples = assignments[0], at, before + samples, 0
        count += int(np.count_nonzero(~used[rows]))
        used[rows] = True
        assignment.pieces.append(piece)
        assignment.lookups += max(shard.lookups, shard.rows)  # A model of numbers alone looks nothing up.
        assignment.size += shard.records.size
        samples += shard.rows
    if samples:
        yield _as_pass(assignments, used, whole, len(pieces))


def _rows_of(counts: KeyCounts, whole: KeyMap) -> RowNumbers:
    found = whole.find(counts.keys, counts.fields)
    return np.concatenate([np.arange(whole.fields), found[found >= whole.fields]])


def _as_pass(assignments: list[_Assignment], used: NDArray[np.bool_], whole: KeyMap, reaches: int) -> Pass:
    key_map = KeyMap(whole.fields, whole.keys[used[whole.fields :]])
    return Pass([joined(assignment.pieces) for assignment in assignments], np.flatnonzero(used), key_map, reaches)
