"""Trains a model in passes. Only the current pass's table rows are on the device, while the next is prepared."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

import numpy as np
import tensorflow as tf

from freshrank.errors import PermanentError
from freshrank.records.manifest import Records, Slice
from freshrank.records.shards import fetched
from freshrank.spec import Train
from freshrank_models.distributed.devices import cores
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.embedding.lookup import Lookup
from freshrank_models.embedding.table import DiskTable, RowNumbers, Rows
from freshrank_models.inputs.batch import LEAST_LANE_ROWS, MOST_LANES, lengthened
from freshrank_models.inputs.pipeline import input_pipeline, naming_damage
from freshrank_models.ranker import Ranker
from freshrank_models.training.compiled_steps import CompiledSteps
from freshrank_models.training.passes import Limits, Pass, cut_passes
from freshrank_models.training.sharded_steps import ShardedSteps
from freshrank_models.training.step import STEPS_BETWEEN_CHECKS, Optimizer, PlainSteps, Step, Tally

FINAL_RATE_SCALE = 0.1


@dataclass(frozen=True)
class Progress:
    rows: int = 0
    steps: int = 0
    passes: int = 0
    shards: int = 0  # in the passes that have ended
    summed_loss: float = 0
    seconds: float = 0
    waited: float = 0  # the part of `seconds` in which no batch was ready

    @property
    def loss(self) -> float:
        """Mean loss per row, summed over labels."""
        return self.summed_loss / self.rows if self.rows else math.nan


@dataclass(frozen=True)
class Schedule:
    batch_size: int  # of all workers together
    rows: float  # that one epoch is expected to learn
    epochs: int = 1

    def rate_scale(self, learnt: int) -> float:
        """Slowing down over an epoch's second half leaves the model calibrated to it, not to its last few batches."""
        learnt -= int(min(learnt // max(self.rows, 1), self.epochs - 1) * self.rows)
        left = 1 - (learnt + self.batch_size * STEPS_BETWEEN_CHECKS / 2) / max(self.rows, self.batch_size)
        return min(max(2 * left, FINAL_RATE_SCALE), 1)


class Trainer:
    """Learns the batches of one pass, with the kind of step that suits the device and the workers."""

    def __init__(self, ranker: Ranker, train: Train = Train(), workers: WorkerGroup = WorkerGroup()) -> None:
        self.ranker, self.workers, self.optimizer = ranker, workers, Optimizer(ranker, train)
        # A user's network may have ops that XLA lacks, or batch statistics that padding would distort.
        self.compiled = self.device != "CPU" and ranker.architecture.kind != "custom"
        self._loaded, self.steps = 0, cache(self._steps)

    @property
    def device(self) -> str:
        return str(tf.DeviceSpec.from_string(self.optimizer.accumulators.device).device_type)

    def load(self, rows: Rows, most_rows: int = 0) -> None:
        """Copy to the device the embedding rows that the next batches use.

        A compiled step gets a table of `most_rows`, which no pass exceeds, so that its shape never changes.
        """
        self._loaded = len(rows.values)
        # Padding asks for the first row, even in a model of numbers alone.
        length = max(self._loaded, most_rows if self.compiled else 0, 1)
        for variable, content in zip(self._table, rows, strict=True):
            with tf.device("CPU"):
                whole = lengthened(tf.constant(content), length)
            variable.assign(whole)

    def unload(self) -> Rows:
        """Copy the embedding rows to the host and free the device."""
        rows = Rows(*(variable[: self._loaded].numpy() for variable in self._table))
        self.load(Rows(rows.values[:0], rows.accumulators[:0]))
        return rows

    def learn(
        self,
        batches: tf.data.Dataset | tf.data.Iterator,
        schedule: Schedule,
        before: Progress = Progress(),
        report: Callable[[Progress], None] = lambda _: None,
        cut: Pass | None = None,
    ) -> Progress:
        """Train one pass, or stop at a loss that is not a number. A lone worker's plain steps need no `cut`."""
        started, done = time.perf_counter(), replace(before, passes=before.passes + 1)
        self.optimizer.rate_scale.assign(schedule.rate_scale(done.rows))
        self.optimizer.steps.assign(done.steps)
        for new in self._tallies(iter(batches), schedule, cut):
            done = replace(
                done,
                rows=done.rows + new.rows,
                steps=done.steps + new.steps,
                summed_loss=done.summed_loss + new.loss,
                seconds=before.seconds + time.perf_counter() - started,
                waited=done.waited + new.waited,
            )
            if not math.isfinite(done.summed_loss):
                raise PermanentError(
                    f"Training diverged by step {done.steps}: the loss is {done.summed_loss}. Nothing was exported. "
                    "If the spec raises train.learning_rate or train.embedding_rate, lower it."
                )
            report(done)
            self.optimizer.rate_scale.assign(schedule.rate_scale(done.rows))
        return done

    @property
    def _table(self) -> tuple[tf.Variable, tf.Variable]:
        return self.ranker.table.values, self.optimizer.accumulators

    def _steps(self, batch_size: int) -> PlainSteps | CompiledSteps | ShardedSteps:
        on_plain_cpu = self.device == "CPU" and not self.compiled
        lanes = min(cores(), batch_size // self.workers.size // LEAST_LANE_ROWS, MOST_LANES)
        # A network with state of its own, such as batch statistics, must see the whole batch.
        if not on_plain_cpu or (self.ranker.network and self.ranker.network.non_trainable_variables):
            lanes = 1
        step = Step(self.ranker, self.optimizer, Lookup(by_product=on_plain_cpu), max(lanes, 1))
        if self.workers.size > 1:
            return ShardedSteps(step, self.workers, self.compiled)
        return CompiledSteps(step, batch_size) if self.compiled else PlainSteps(step)

    def _tallies(self, batches: tf.data.Iterator, schedule: Schedule, cut: Pass | None) -> Iterator[Tally]:
        if isinstance(steps := self.steps(schedule.batch_size), PlainSteps):
            return steps.tallies(batches)
        assert cut
        if isinstance(steps, CompiledSteps):
            return steps.tallies(batches, cut.key_map)
        return steps.tallies(batches, cut.directory)


# This hook runs between passes. It may return a job, which runs in the background once the table on disk is current.
BetweenPasses = Callable[[Progress], Callable[[], None] | None]
Result = TypeVar("Result")


@dataclass(frozen=True)
class _Prepared:
    cut: Pass
    batches: tf.data.Iterator
    downloads: ExitStack
    content: Rows  # as read from disk, so stale for the rows that the previous pass also uses
    shared: RowNumbers  # the positions of those rows in `content`
    shared_before: RowNumbers  # their positions in the previous pass

    def brought_up_to_date(self, before: Rows) -> Rows:
        for stale, learnt in zip(self.content, before, strict=True):
            stale[self.shared] = learnt[self.shared_before]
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
    kept: dict[int, tf.data.Dataset] | None = None,
) -> Progress:
    """Train on the slices, updating this worker's `table` and the trainer's dense weights in place.

    The time between two passes counts as waiting for input. The time before the first does not. A caller that
    learns the same slices again can pass the same `kept` each time, which then holds each pass's batches in memory.
    """
    started, workers = time.perf_counter() - resumed.seconds, trainer.workers
    keep_negatives = trainer.optimizer.train.keep_negatives
    passes = cut_passes(records, [*slices] * epochs, table, limits, workers.on("passes"), resumed.shards)
    rows, positives = sum(part.rows for part in slices), sum(part.positives() for part in slices)
    schedule = Schedule(batch_size, positives + keep_negatives * (rows - positives), epochs)
    most_rows = min(table.key_map.rows, limits.most_rows(table))

    pipeline, steps = input_pipeline(trainer.ranker.schema, keep_negatives), trainer.steps(batch_size)

    def prepare(before: RowNumbers, eager: bool = True) -> _Prepared | None:
        if (upcoming := next(passes, None)) is None:
            return None
        assignment, downloads = upcoming.assignments[workers.rank], fetches.enter_context(ExitStack())
        folder = downloads.enter_context(fetched(records, assignment))
        size = upcoming.batch_size(workers.rank, batch_size)
        if isinstance(steps, CompiledSteps):
            dataset = pipeline.stacks(folder, assignment, steps.height, eager)
        else:
            dataset = pipeline.batches(folder, assignment, upcoming.key_map, size, eager)
        dataset = dataset if kept is None else kept.setdefault(upcoming.reaches, dataset.cache())
        _, here, there = np.intersect1d(upcoming.rows, before, assume_unique=True, return_indices=True)
        return _Prepared(upcoming, iter(dataset), downloads, table.read(upcoming.rows), here, there)

    def until_now(done: Progress) -> Progress:
        return replace(done, seconds=time.perf_counter() - started)

    def once_written(job: Callable[[], Result], earlier: list[Future[None]]) -> Result:
        for write in earlier:
            write.result()
        return job()

    done, learnt, writes = resumed, trainer.unload(), list[Future[None]]()
    # A single thread does all disk work, so pass N is written before pass N + 2 is read.
    with ExitStack() as fetches, ThreadPoolExecutor(1) as disk, _hanging_up_on_failure(workers):
        ready = prepare(np.empty(0, np.int64), eager=False)  # A later pass's batches begin while one trains.
        while ready:
            cut, batches, downloads = ready.cut, ready.batches, ready.downloads
            trainer.load(ready.brought_up_to_date(learnt), most_rows)
            del ready, learnt  # Each of them can be as large as FRESHRANK_TABLE_MEMORY.
            following = disk.submit(once_written, partial(prepare, cut.rows), writes.copy())
            pause = until_now(done).seconds - done.seconds if done.passes > resumed.passes else 0
            so_far = replace(until_now(done), waited=done.waited + pause)
            with downloads, naming_damage(records, cut.assignments[workers.rank]):
                done = replace(trainer.learn(batches, schedule, so_far, report, cut), shards=cut.reaches)
            learnt = trainer.unload()
            writes.append(disk.submit(table.write, cut.rows, learnt))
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
