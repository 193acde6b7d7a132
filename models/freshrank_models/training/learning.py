"""Trains in passes. Only the current pass's table rows are on the device, and the next is prepared meanwhile."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
import tensorflow as tf

from freshrank.records.cache import fetched
from freshrank.records.manifest import Records, Slice
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.embedding.disk_table import DiskTable, RowNumbers, Rows
from freshrank_models.inputs.input_pipeline import input_pipeline, naming_damage
from freshrank_models.inputs.requests import Directory
from freshrank_models.training.passes import Limits, cut_passes
from freshrank_models.training.trainer import Progress, Schedule, Trainer

# This hook runs between passes. It may return a job, which runs in the background once the table on disk is current.
BetweenPasses = Callable[[Progress], Callable[[], None] | None]
Result = TypeVar("Result")


@dataclass(frozen=True)
class _Prepared:
    batches: tf.data.Iterator
    downloads: ExitStack
    assignment: list[Slice]
    directory: Directory
    reaches: int
    rows: RowNumbers
    content: Rows  # as read from disk, so stale for the rows that the previous pass also uses
    shared: RowNumbers  # the positions of those rows in `content`
    shared_before: RowNumbers  # their positions in the previous pass

    def brought_up_to_date(self, before: Rows) -> Rows:
        for ours, theirs in zip(self.content, before, strict=True):
            ours[self.shared] = theirs[self.shared_before]
        return self.content


def learn(
    trainer: Trainer,
    table: DiskTable,
    records: Records,
    slices: Sequence[Slice],
    *,
    batch_size: int,
    limits: Limits,
    epochs: int = 1,
    resumed: Progress = Progress(),
    report: Callable[[Progress], None] = lambda _: None,
    between_passes: BetweenPasses = lambda _: None,
) -> Progress:
    """Train on the slices, updating this worker's `table` and the trainer's dense weights in place.

    The time between two passes counts as waiting for input. The time before the first does not.
    """
    started, workers = time.perf_counter() - resumed.seconds, trainer.workers
    keep_negatives = trainer.optimizer.train.keep_negatives
    passes = cut_passes(records, [*slices] * epochs, table, limits, workers.on("passes"), resumed.shards)
    rows, positives = sum(part.rows for part in slices), sum(part.positives() for part in slices)
    schedule = Schedule(batch_size, positives + keep_negatives * (rows - positives), epochs)
    most_rows = min(table.key_map.rows, limits.most_rows(table))

    pipeline = input_pipeline(trainer.ranker.schema, keep_negatives)

    def prepare(before: RowNumbers) -> _Prepared | None:
        if (upcoming := next(passes, None)) is None:
            return None
        assignment, downloads = upcoming.assignments[workers.rank], cache.enter_context(ExitStack())
        folder = downloads.enter_context(fetched(records, assignment))
        dataset = pipeline.batches(folder, assignment, upcoming.key_map, upcoming.batch_size(workers.rank, batch_size))
        _, here, there = np.intersect1d(upcoming.rows, before, assume_unique=True, return_indices=True)
        return _Prepared(
            iter(dataset),
            downloads,
            assignment,
            upcoming.directory,
            upcoming.reaches,
            upcoming.rows,
            table.read(upcoming.rows),
            here,
            there,
        )

    def until_now(done: Progress) -> Progress:
        return replace(done, seconds=time.perf_counter() - started)

    def once_written(job: Callable[[], Result], earlier: list[Future[None]]) -> Result:
        for write in earlier:
            write.result()
        return job()

    done, learnt, writes = resumed, trainer.unload(), list[Future[None]]()
    # A single thread does all disk work, so pass N is written before pass N + 2 is read.
    with ExitStack() as cache, ThreadPoolExecutor(1) as disk, _hanging_up_on_failure(workers):
        ready = prepare(np.empty(0, np.int64))
        while ready:
            batches, downloads, assignment = ready.batches, ready.downloads, ready.assignment
            directory, reaches, table_rows = ready.directory, ready.reaches, ready.rows
            trainer.load(ready.brought_up_to_date(learnt), most_rows)
            del ready, learnt  # Each of them can be as large as FRESHRANK_TABLE_MEMORY.
            following = disk.submit(once_written, partial(prepare, table_rows), writes.copy())
            pause = until_now(done).seconds - done.seconds if done.passes > resumed.passes else 0
            so_far = replace(until_now(done), waited=done.waited + pause)
            with downloads, naming_damage(records, assignment):
                done = replace(trainer.learn(batches, schedule, so_far, report, directory), shards=reaches)
            learnt = trainer.unload()
            writes.append(disk.submit(table.write, table_rows, learnt))
            if (ready := following.result()) and (job := between_passes(done)):
                writes.append(disk.submit(once_written, job, writes.copy()))
        for write in writes:
            write.result()
    return until_now(done)


@contextmanager
def _hanging_up_on_failure(workers: WorkerGroup) -> Iterator[None]:
    """Otherwise the disk thread might wait for ever for a worker that in turn waits for this one."""
    try:
        yield
    except BaseException:
        workers.hang_up()
        raise
