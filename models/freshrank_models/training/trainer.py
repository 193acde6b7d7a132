"""Trains a ranker on the batches of one pass, with the kind of step that suits the device and the workers."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import tensorflow as tf

from freshrank.errors import PermanentError
from freshrank.spec import Train
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.embedding.disk_table import Rows
from freshrank_models.inputs.padding import lengthened
from freshrank_models.inputs.requests import Directory
from freshrank_models.networks.ranker import Ranker
from freshrank_models.training.compiled_steps import CompiledSteps
from freshrank_models.training.optimizer import Optimizer
from freshrank_models.training.plain_steps import PlainSteps
from freshrank_models.training.sharded_steps import ShardedSteps
from freshrank_models.training.step import STEPS_BETWEEN_CHECKS, Step, Tally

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
    def __init__(self, ranker: Ranker, train: Train = Train(), workers: WorkerGroup = WorkerGroup()) -> None:
        self.ranker, self.workers, self.optimizer = ranker, workers, Optimizer(ranker, train)
        # A user's network may have ops that XLA lacks, or batch statistics that padding would distort.
        self.compiled = self.device != "CPU" and ranker.model.kind != "custom"
        self._loaded = 0

    @property
    def device(self) -> str:
        return str(tf.DeviceSpec.from_string(self.optimizer.accumulators.device).device_type)

    @cached_property
    def steps(self) -> PlainSteps | CompiledSteps | ShardedSteps:
        step = Step(self.ranker, self.optimizer, on_plain_cpu=self.device == "CPU" and not self.compiled)
        if self.workers.size > 1:
            return ShardedSteps(step, self.workers, self.compiled)
        return CompiledSteps(step) if self.compiled else PlainSteps(step)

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
        directory: Directory | None = None,
    ) -> Progress:
        """Train one pass, or stop at a loss that is not a number. Only several workers need the `directory`."""
        started, done = time.perf_counter(), replace(before, passes=before.passes + 1)
        self.optimizer.rate_scale.assign(schedule.rate_scale(done.rows))
        self.optimizer.steps.assign(done.steps)
        for new in self._tallies(iter(batches), schedule, directory):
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

    def _tallies(self, batches: tf.data.Iterator, schedule: Schedule, directory: Directory | None) -> Iterator[Tally]:
        match self.steps:
            case ShardedSteps() as steps:
                assert directory
                return steps.tallies(batches, directory)
            case CompiledSteps() as steps:
                return steps.tallies(batches, schedule.batch_size)
            case steps:
                return steps.tallies(batches)
