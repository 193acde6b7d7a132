"""Learns slices pass by pass. Only a pass's rows are on the device, and the next pass is prepared meanwhile."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import tensorflow as tf

from freshrank.records.manifest import Slice
from freshrank_models.disk_table import DiskTable, RowNumbers, Rows
from freshrank_models.input_pipeline import input_pipeline, naming_damage
from freshrank_models.pass_cutting import cut_passes
from freshrank_models.trainer import Progress, Trainer


@dataclass(frozen=True)
class _Prepared:
    batches: tf.data.Iterator
    rows: RowNumbers
    content: Rows  # as on disk, which is out of date for the rows that the pass before uses too
    shared: RowNumbers  # where those are in `content`
    shared_before: RowNumbers  # and where in that pass

    def brought_up_to_date(self, before: Rows) -> Rows:
        for ours, theirs in zip(self.content, before, strict=True):
            ours[self.shared] = theirs[self.shared_before]
        return self.content


def learn(
    trainer: Trainer,
    table: DiskTable,
    records: Path,
    slices: Sequence[Slice],
    *,
    batch_size: int,
    budget_bytes: int,
    keep_negatives: float = 1,
    report: Callable[[Progress], None] = lambda _: None,
) -> Progress:
    """Changes `table` and the trainer's dense weights. Time between passes counts as waiting; time before them, not."""
    started, passes = time.perf_counter(), cut_passes(records, slices, table, budget_bytes)
    rows, positives = sum(part.rows for part in slices), sum(part.positives() for part in slices)
    expected_steps = (positives + keep_negatives * (rows - positives)) / batch_size

    pipeline = input_pipeline(trainer.ranker.schema, batch_size, keep_negatives)

    def prepare(before: RowNumbers) -> _Prepared | None:
        if (upcoming := next(passes, None)) is None:
            return None
        dataset = pipeline.batches(records, upcoming.slices, upcoming.key_map)
        _, here, there = np.intersect1d(upcoming.rows, before, assume_unique=True, return_indices=True)
        return _Prepared(iter(dataset), upcoming.rows, table.read(upcoming.rows), here, there)

    def until_now(done: Progress) -> Progress:
        return replace(done, seconds=time.perf_counter() - started)

    done, learnt, writes = Progress(), trainer.unload(), list[Future[None]]()
    # One thread, so that a pass is on disk before the next but one is read.
    with naming_damage(records, slices), ThreadPoolExecutor(1) as disk:
        ready = prepare(np.empty(0, np.int64))
        while ready:
            batches, table_rows = ready.batches, ready.rows
            trainer.load(ready.brought_up_to_date(learnt))
            del ready, learnt  # Each is as large as the budget.
            following = disk.submit(prepare, table_rows)
            pause = until_now(done).seconds - done.seconds if done.passes else 0
            resumed = replace(until_now(done), waited=done.waited + pause)
            done, learnt = trainer.learn(batches, expected_steps, resumed, report), trainer.unload()
            writes.append(disk.submit(table.write, table_rows, learnt))
            ready = following.result()
        for write in writes:
            write.result()
    return until_now(done)
