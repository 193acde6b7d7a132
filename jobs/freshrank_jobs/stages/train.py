"""Learns the plan's slices, then exports the model."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import pyarrow.parquet as pq
from filelock import FileLock

from freshrank.forecast import Pace, Size
from freshrank.runs import Run, Training
from freshrank.settings import Settings
from freshrank.storage import staged_folder
from freshrank_jobs.stages.context import Context
from freshrank_jobs.stages.meters import gpu_busy_share, readings

if TYPE_CHECKING:
    from freshrank_models.trainer import Progress

log = logging.getLogger("freshrank")
SECONDS_BETWEEN_REPORTS = 15
PROFILED_STEPS = 64


def train(context: Context) -> str:
    run = context.run()
    # Two attempts with different time left would disagree on the plan.
    with FileLock(run.folder / ".training"):
        if run.export.exists() or run.retirement_file.exists():
            return run.name
        if not run.checkpoint.exists():
            _fit_to_window(run, context.due)
            run = context.run()
            learn_plan(run, context.settings)
        _export(run)
    return run.name


def _fit_to_window(run: Run, due: datetime | None) -> None:
    """Done here and not in `plan`, because the wait for a GPU lies between them."""
    run.shortened_plan_file.unlink(missing_ok=True)
    if due and (pace := Pace.recent(run.workspace)):
        rows = pace.rows_within((due - datetime.now(UTC)).total_seconds(), Size.of(run.plan))
        if shortened := run.plan.shortened(rows):
            shortened.write(run.shortened_plan_file)


def _export(run: Run) -> None:
    from freshrank_models import checkpoint
    from freshrank_models.export import export

    newest = run.plan.holdout[-1]
    sample = pq.ParquetFile(newest.path(run.workspace.records, newest.shards[0].sample)).read()
    with staged_folder(run.export) as attempt:
        export(checkpoint.load(run.checkpoint, run.plan.spec.table.serve_as), sample, attempt)


def learn_plan(run: Run, settings: Settings) -> None:
    """Publishes the checkpoint."""
    from freshrank_models import checkpoint
    from freshrank_models.learning import learn
    from freshrank_models.starts import start

    plan, records = run.plan, run.workspace.records
    parent = Run(run.workspace, plan.parent.run).checkpoint if plan.parent else None
    with staged_folder(run.checkpoint) as attempt:
        trainer, table = start(attempt, records, plan.train, plan.spec, parent)
        rows, device = f"{plan.train_rows:,}", trainer.device
        log.info("%s Learning %s rows on the %s, %s a batch.", plan.start, rows, device, plan.batch_size)
        with (
            readings(gpu_busy_share if device == "GPU" else lambda: math.nan) as busy,
            _watching(attempt / run.profile.name if settings.profile else None) as report,
        ):
            done = learn(
                trainer,
                table,
                records,
                plan.train,
                batch_size=plan.batch_size,
                budget_bytes=settings.table_memory,
                keep_negatives=plan.spec.train.keep_negatives,
                report=report,
            )
        checkpoint.save(trainer, attempt)
        Training(
            rows=done.rows,
            steps=done.steps,
            passes=done.passes,
            loss=done.loss,
            keys=len(table.key_map.keys),
            rows_per_second=done.rows / done.seconds,
            input_wait=done.waited / done.seconds,
            gpu_busy=fmean(busy),
            device=device,
        ).write(attempt / run.training_file.name)


@contextmanager
def _watching(profile: Path | None) -> Iterator[Callable[["Progress"], None]]:
    """Logs progress now and then, and traces the first steps if there is a folder for that."""
    import tensorflow as tf

    last = time.monotonic()

    def report(progress: "Progress") -> None:
        nonlocal last
        if progress.steps >= PROFILED_STEPS:
            tracing.close()
        if time.monotonic() - last >= SECONDS_BETWEEN_REPORTS:
            last = time.monotonic()
            log.info("%s rows learnt, loss %.4f", f"{progress.rows:,}", progress.loss)

    with ExitStack() as tracing:
        if profile:
            tracing.enter_context(tf.profiler.experimental.Profile(str(profile)))
        yield report
