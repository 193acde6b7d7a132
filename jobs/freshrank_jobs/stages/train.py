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

        ranker = checkpoint.load(run.checkpoint) if run.checkpoint.exists() else _learn(run)
        newest = run.plan.train[-1]
        sample = pq.ParquetFile(newest.path(run.workspace.records, newest.shards[0].sample)).read()
        with staged_folder(run.export) as attempt:
            export(ranker, sample, attempt)
    return run.name


def _learn(run: Run) -> "Ranker":
    from freshrank_models import checkpoint, passes
    from freshrank_models.trainer import Trainer

    plan, records = run.plan, run.workspace.records
    ranker = passes.new_ranker(records, plan.train, plan.columns, plan.spec.model)
    device = "GPU" if "GPU" in ranker.table.device else "CPU"
    log.info("Learning %s rows on the %s, %s to a batch", f"{plan.train_rows:,}", device, plan.batch_size)
    done = passes.learn(Trainer(ranker), records, plan.train, plan.batch_size, _reporter(plan.train_rows))
    with staged_folder(run.checkpoint) as attempt:
        checkpoint.save(ranker, attempt)
        Training(
            rows=done.rows,
            steps=done.steps,
            loss=done.loss,
            keys=len(ranker.key_map.keys),
            rows_per_second=done.rows / done.seconds,
            device=device,
        ).write(attempt / run.training_file.name)
    return ranker


def _reporter(total: int) -> Callable[["Progress"], None]:
    last = time.monotonic()

    def report(progress: "Progress") -> None:
        nonlocal last
        if time.monotonic() - last >= SECONDS_BETWEEN_REPORTS:
            last = time.monotonic()
            log.info("%.0f%% learnt, loss %.4f", 100 * progress.rows / total, progress.loss)

    return report
