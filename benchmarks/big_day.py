"""Fifty million reference rows in one day, through `freshrank run`. Once, since it takes long."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.race import Figures, Rounds, race
from benchmarks.whole_runs import timed_run
from benchmarks.workload import DAY, Scale
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate
from freshrank_jobs.stages.meters import readings


def run(folder: Path, scale: Scale) -> Rounds:
    rows = scale.rows(50_000_000)
    spec = simulate(folder / "logs", Workload.REFERENCE, "reference", [DAY], rows, 0)

    def day() -> Figures:
        with readings(lambda: sum(_resident())) as memory:
            figures = timed_run(folder / "home", spec, DAY)
        stored = folder / "home/storage/reference"
        sizes = {"logs": spec.parent, "records": stored / "records", "model": stored / "runs"}
        figures |= {
            f"{name}_bytes": sum(file.stat().st_size for file in place.rglob("*")) for name, place in sizes.items()
        }
        return figures | {"rows": rows, "all_mb": max(memory) / 1e6}

    return race({"one day": day}, 1)


def _resident() -> Iterator[int]:
    """Airflow, Spark, the stage and the model server. Pages that they share count once for each."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            yield process.memory_info().rss
