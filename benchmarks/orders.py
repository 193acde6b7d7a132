"""Extracts, learns and evaluates the same rows in several orders, since a task mixes only the rows that it reads."""

import shutil
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.race import Figures, Rounds, race
from benchmarks.workload import DAY, SPEC, Scale
from freshrank.evaluation.results import CANDIDATE, Evaluation
from freshrank.settings import Settings
from freshrank.spec.logs import Logs
from freshrank_jobs.context import Context
from freshrank_jobs.simulate.reference import Reference
from freshrank_jobs.spark import start_local_spark
from freshrank_jobs.stages.runner import run_stage

USER, FILE_ROWS = "c22", 1_000_000


def run(folder: Path, scale: Scale) -> Rounds:
    rows = pa.concat_tables(Reference(0, scale.rows(5_000_000)).day(0, DAY)).sort_by("shown_at").combine_chunks()
    start_local_spark(Settings(home=folder), 0)
    orders = {
        "in time order": (np.arange(len(rows)), FILE_ROWS),
        "shuffled": (np.random.default_rng(0).permutation(len(rows)), FILE_ROWS),
        "sorted by user": (np.argsort(rows[USER].to_numpy(), kind="stable"), FILE_ROWS),
        "sorted by label": (np.argsort(rows["clicked"].to_numpy(), kind="stable"), FILE_ROWS),
        "in ten thousand files": (np.arange(len(rows)), max(len(rows) // 10_000, 1)),
    }
    return race({name: partial(_learnt, folder / "run", rows, *order) for name, order in orders.items()}, 1)


def _learnt(folder: Path, rows: pa.Table, order: np.typing.NDArray[np.intp], file_rows: int) -> Figures:
    shutil.rmtree(folder, ignore_errors=True)
    (folder / DAY).mkdir(parents=True)
    for start in range(0, len(rows), file_rows):
        pq.write_table(rows.take(order[start : start + file_rows]), folder / DAY / f"{start:09}.parquet")
    spec = SPEC.model_copy(update={"logs": Logs(path=f"{folder}/{{day}}", time="shown_at")})
    context, started = Context(Settings(home=folder / "home"), spec, DAY, is_backtest=True), time.perf_counter()
    context = replace(context, source=run_stage("extract", context))
    seconds = time.perf_counter() - started
    for stage in ("check", "plan", "train", "evaluate"):
        context = replace(context, source=run_stage(stage, context))
    plan, evaluation = context.run().plan, context.run().require(Evaluation)
    return {
        "extract_seconds": seconds,
        "shards": sum(len(part.shards) for part in (*plan.train, *plan.holdout)),
        "holdout_rows": plan.holdout_rows,
        "auc": evaluation.results[SPEC.main_label][CANDIDATE].auc,
    }
