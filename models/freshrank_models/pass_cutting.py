"""Cuts a run's slices into passes, each using no more of the table than the device may hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from freshrank.errors import InputError
from freshrank.records.key_counts import KeyCounts
from freshrank.records.manifest import Shard, Slice
from freshrank_models.disk_table import DiskTable, RowNumbers
from freshrank_models.key_map import KeyMap

# Preparing a pass takes time in proportion to its samples, and only the pass before can hide that time.
FIRST_PASS_SAMPLES, GROWTH = 250_000, 8


@dataclass(frozen=True)
class Pass:
    slices: list[Slice]  # the first and the last may have only some of their shards
    rows: RowNumbers  # of the whole table, ascending; the fallback rows are always among them
    key_map: KeyMap  # into `rows`


def cut_passes(records: Path, slices: Sequence[Slice], table: DiskTable, budget_bytes: int) -> Iterator[Pass]:
    """Each pass takes as many of the next shards as fit, and the first few are kept short."""
    whole, most = table.key_map, budget_bytes // table.row_bytes
    shards: list[tuple[int, Shard]] = []
    used, count = np.zeros(whole.rows, np.bool_), 0
    samples, enough = 0, FIRST_PASS_SAMPLES

    for at, part in enumerate(slices):
        for shard in part.shards:
            counts = KeyCounts.read(part.path(records, shard.key_counts))
            found = whole.find(counts.keys, counts.fields)
            rows = np.concatenate([np.arange(whole.fields), found[found >= whole.fields]])
            if len(rows) > most:
                raise InputError(
                    f"One shard of {part.day} uses {len(rows) * table.row_bytes:,} bytes of the table, and "
                    f"FRESHRANK_TABLE_MEMORY allows {budget_bytes:,}. Raise it."
                )
            if samples >= enough or count + np.count_nonzero(~used[rows]) > most:
                yield _as_pass(slices, shards, used, whole)
                shards, used, count = [], np.zeros_like(used), 0
                samples, enough = 0, max(GROWTH * samples, FIRST_PASS_SAMPLES)
            count += int(np.count_nonzero(~used[rows]))
            used[rows] = True
            shards.append((at, shard))
            samples += shard.rows
    if shards:
        yield _as_pass(slices, shards, used, whole)


def _as_pass(slices: Sequence[Slice], shards: list[tuple[int, Shard]], used: NDArray[np.bool_], whole: KeyMap) -> Pass:
    parts = [
        slices[at].model_copy(update={"shards": [shard for _, shard in group]})
        for at, group in groupby(shards, itemgetter(0))
    ]
    return Pass(parts, np.flatnonzero(used), KeyMap(whole.fields, whole.keys[used[whole.fields :]]))
