"""Learns the plan's slices in one pass, then exports the model."""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import pyarrow.parquet as pq

from freshrank.runs import Run, Training
from freshrank.storage import staged_folder
from freshrank_jobs.stages.context import Context

if TYPE_CHECKING:
    from freshrank_models.ranker import Ranker
    from freshrank_models.trainer import Progress

log = logging.getLogger("freshrank")
SECONDS_BETWEEN_REPORTS = 15


def train(context: Context) -> str:
    run = context.run()
    if not run.export.exists():
        from freshrank_models import checkpoint
        from freshrank_models.export import export

        ranker = checkpoint.load(run.checkpoint) if run.checkpoint.exists() else learn_plan(run)
        newest = run.plan.holdout[-1]
        sample = pq.ParquetFile(newest.path(run.workspace.records, newest.shards[0].sample)).read()
        with staged_folder(run.export) as attempt:
            export(ranker, sample, attempt)
    return run.name


def learn_plan(run: Run) -> "Ranker":
    """Publishes the checkpoint."""
    from freshrank_models import checkpoint, passes, starts

    plan, records = run.plan, run.workspace.records
    parent = Run(run.workspace, plan.parent.run).checkpoint if plan.parent else None
    trainer, counts = starts.start(records, plan.train, plan.spec, parent)
    device = "GPU" if "GPU" in trainer.ranker.table.device else "CPU"
    log.info("%s Learning %s rows on the %s, %s a batch.", plan.start, f"{plan.train_rows:,}", device, plan.batch_size)
    kept = plan.spec.train.keep_negatives
    done = passes.learn(trainer, records, plan.train, plan.batch_size, kept, _reporter())
    with staged_folder(run.checkpoint) as attempt:
        checkpoint.save(trainer, counts, attempt)
        Training(
            rows=done.rows,
            steps=done.steps,
            loss=done.loss,
            keys=len(trainer.ranker.key_map.keys),
            rows_per_second=done.rows / done.seconds,
            device=device,
        ).write(attempt / run.training_file.name)
    return trainer.ranker


def _reporter() -> Callable[["Progress"], None]:
    last = time.monotonic()

    def report(progress: "Progress") -> None:
        nonlocal last
        if time.monotonic() - last >= SECONDS_BETWEEN_REPORTS:
            last = time.monotonic()
            log.info("%s rows learnt, loss %.4f", f"{progress.rows:,}", progress.loss)

    return report
