"""Takes days of two sizes through `freshrank run`. A row needs some 200 bytes of TMPDIR."""

import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.race import Figures, Rounds, race
from benchmarks.whole_runs import newest_run, timed_run
from benchmarks.workload import DAY, SCHEMA, Scale
from freshrank.records.key_counts import merge_counts
from freshrank.records.shards import key_counts
from freshrank.settings import Settings
from freshrank.state.runs import Run, Training
from freshrank_jobs.local.airflow import LocalAirflow
from freshrank_jobs.meters import readings
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate
from freshrank_models.embedding.table import DiskTable
from freshrank_models.training.passes import Limits, cut_passes

ROWS = {"a tenth": 30_000_000, "the day": 300_000_000}


def run(folder: Path, scale: Scale) -> Rounds:
    return race({name: partial(_day, folder / str(rows), scale.rows(rows)) for name, rows in ROWS.items()}, 1)


def _day(folder: Path, rows: int) -> Figures:
    spec, home = simulate(folder / "logs", Workload.REFERENCE, "reference", [DAY], rows, 0), folder / "home"
    LocalAirflow(Settings(home=home), spec).prepare()
    with readings(lambda: sum(_resident())) as memory:
        figures = timed_run(home, spec, DAY)
    run = newest_run(home, spec)
    places = {"logs": spec.parent, "records": run.workspace.root / "records", "checkpoint": run.checkpoint.folder}
    for name, place in places.items():
        figures[f"{name}_bytes"] = sum(file.stat().st_size for file in place.rglob("*"))
    figures |= _within_training(run)
    shutil.rmtree(folder)
    return {"rows": rows, "all_mb": max(memory) / 1e6} | figures


def _within_training(run: Run) -> Figures:
    """Split the training time into the steps and the work on key counts that prepares them."""
    records, slices, training = run.workspace.records, run.plan.train, run.require(Training)
    table, limits = (
        DiskTable.open(run.checkpoint.folder, SCHEMA.fields),
        Limits(Settings.model_fields["table_memory"].default),
    )
    started = time.perf_counter()
    merge_counts(key_counts(records, slices))
    counted = time.perf_counter()
    passes = sum(1 for _ in cut_passes(records, slices, table, limits))
    return {
        "counting_seconds": counted - started,
        "cutting_seconds": time.perf_counter() - counted,
        "steps_seconds": training.rows / training.rows_per_second,
        "passes": passes,
        "keys": training.keys,
    }


def _resident() -> Iterator[int]:
    """Sum the memory of Airflow, Spark, the stage and the model server. Shared pages count once for each."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            yield process.memory_info().rss
