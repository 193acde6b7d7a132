"""`freshrank run`, through Airflow: some rows, ten times the rows, and many features."""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from os import environ
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.race import Figures, Rounds, medians, race
from benchmarks.workload import DAY, SCHEMA, SPEC, Scale
from freshrank.settings import Settings
from freshrank.spec import Spec, Train
from freshrank.spec.features import Features
from freshrank.spec.loading import load_spec
from freshrank.state.journal import history, work_done
from freshrank.state.runs import Run, Training
from freshrank.state.workspace import open_workspace
from freshrank_jobs.local.airflow import LocalAirflow
from freshrank_jobs.simulate.draws import sigmoid, zipf
from freshrank_jobs.simulate.reference import EXPONENT, VALUES, Reference

COMMAND = [sys.executable, "-P", "-m", "freshrank_jobs.cli"]
WIDE = Features(categorical=[f"c{at}" for at in range(200)], numeric=[f"n{at}" for at in range(1000)])


def run(folder: Path, scale: Scale) -> Rounds:
    rows, width = scale.rows(400_000), SCHEMA.fields + SCHEMA.numbers

    def contender(spec: Path) -> Callable[[], Figures]:
        def timed() -> Figures:
            shutil.rmtree(home := folder / "home", ignore_errors=True)
            LocalAirflow(Settings(home=home), spec).prepare()
            return timed_run(home, spec, DAY)

        return timed

    # Every key is admitted, so that repeating the rows leaves the table as it is.
    spec = SPEC.model_copy(
        update={"table": SPEC.table.model_copy(update={"min_count": 1}), "train": Train(batch_size=4096)}
    )
    tables = [table.drop_columns("shown_at") for table in Reference(0, rows).day(0, DAY)]
    wide_rows = 10 * rows * width // len(WIDE.columns)
    wide = spec.model_copy(update={"features": WIDE})
    # So few rows get an epoch search and several epochs, which the narrow run is too long for.
    once = wide.model_copy(update={"train": Train(batch_size=4096, epochs=1)})
    contenders = {
        "some rows": contender(_deliver(folder / "once", spec, tables)),
        "ten times the rows": contender(_deliver(folder / "tenfold", spec, tables * 10)),
        "as many values in 1,200 features": contender(_deliver(folder / "wide", wide, _wide(wide_rows))),
        "the same in one epoch": contender(_deliver(folder / "wide-once", once, _wide(wide_rows))),
    }
    results = race(contenders, scale.rounds)
    _, (_, narrow), *broad = medians(results).items()
    for name, figures in broad:
        results[name]["ratio"] = [figures["seconds"] / narrow["seconds"]]
    return results


def own_environment(home: Path) -> dict[str, str]:
    inherited = {name: value for name, value in environ.items() if not name.startswith("FRESHRANK_")}
    return inherited | {"FRESHRANK_HOME": str(home)}


def seconds_of_run(command: list[str], spec: Path, day: str, environment: dict[str, str]) -> float:
    started = time.perf_counter()
    done = subprocess.run([*command, "run", str(spec), "--day", day], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return time.perf_counter() - started


def timed_run(home: Path, spec: Path, day: str) -> Figures:
    figures = {"seconds": seconds_of_run(COMMAND, spec, day, own_environment(home))}
    run = newest_run(home, spec)
    figures["waiting"] = run.require(Training).input_wait
    for stage, attempt in work_done(run.workspace, day, run.name).items():
        if attempt.peak_bytes:
            figures |= {f"{stage}_seconds": attempt.seconds or 0, f"{stage}_mb": attempt.peak_bytes / 1e6}
    return figures


def newest_run(home: Path, spec: Path) -> Run:
    workspace = open_workspace(Settings(home=home), load_spec(spec).name)
    return Run(workspace, history(workspace)[-1].run or "")


def _deliver(folder: Path, spec: Spec, tables: Iterable[pa.Table]) -> Path:
    (folder / DAY).mkdir(parents=True)
    for number, table in enumerate(tables):
        pq.write_table(table, folder / DAY / f"{number:05}.parquet")
    (folder / "spec.yaml").write_text(spec.model_dump_json(exclude_defaults=True))
    return folder / "spec.yaml"


def _wide(rows: int) -> Iterable[pa.Table]:
    """Columns drawn as the reference workload's are."""
    rng, sizes = np.random.default_rng(0), np.resize(list(VALUES.values()), len(WIDE.categorical))
    for start in range(0, rows, 25_000):
        count = min(25_000, rows - start)
        ids = [zipf(rng, size, count, EXPONENT) for size in sizes]
        numbers = np.floor(np.exp(rng.normal(1.5, 1.5, (len(WIDE.numeric), count)))).astype(np.float32)
        clicked = rng.random(count) < sigmoid(ids[0] - ids[1] % 2 + np.log1p(numbers[0]) - 3)
        yield pa.table([*ids, *numbers, clicked], names=[*WIDE.categorical, *WIDE.numeric, "clicked"])
