"""What two counters and a sequence of 50 items add to a day's extraction, in one warm Spark session."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.race import Figures, Rounds, race
from benchmarks.workload import DAY, Scale
from freshrank.periods import periods_between, shifted
from freshrank.settings import Settings
from freshrank.spec import Spec, Train
from freshrank.spec.features import Features
from freshrank.spec.loading import load_spec
from freshrank_jobs.context import Context
from freshrank_jobs.meters import readings, resident_bytes
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate
from freshrank_jobs.spark import local_session
from freshrank_jobs.stages.extract import extract

HOT_SHARE = 0.3
# The news spec's history for the reference workload, in which c22 has 217,000 values, c18 28,000 and c3 14.
WIDE_HISTORY = {
    "counters": {"item": {"by": "c18", "windows": ["1h", "1d"]}, "taste": {"by": ["c22", "c3"], "windows": ["7d"]}},
    "sequences": {"recent": {"by": "c22", "of": "c18", "length": 50}},
    "refresh": "1h",
}


def run(folder: Path, scale: Scale) -> Rounds:
    rows, days = scale.rows(200_000), periods_between(DAY, shifted(DAY, 59), hourly=False)
    local_session(Settings(home=folder), input_bytes=1 << 30)
    usual, large, hot = (
        load_spec(simulate(folder / name, Workload.NEWS, "news", days[:length], times * rows, 0))
        for name, length, times in (("usual", 60, 1), ("large", 3, 10), ("hot", 3, 10))
    )
    wide = load_spec(simulate(folder / "wide", Workload.REFERENCE, "news", days[:3], 10 * rows, 0)).model_dump()
    wide["features"] |= WIDE_HISTORY
    for file in (folder / "hot/logs").rglob("*.parquet"):
        _heat(file)

    def contender(name: str, spec: Spec, day: int) -> tuple[str, Callable[[], Figures]]:
        """Extract the days before this one beforehand, and each time start again from what they left."""
        settings, kept = Settings(home=folder / name), folder / f"{name}, kept"
        for span, last in (("all", day - 2), ("2d", day - 1)):
            extract(Context(settings, spec.model_copy(update={"train": Train(history=span)}), days[last - 1]))
        for old in sorted((settings.storage / "news/records").iterdir())[:-1]:
            shutil.rmtree(old)
        shutil.copytree(settings.home, kept)

        def timed() -> Figures:
            shutil.rmtree(settings.home)
            shutil.copytree(kept, settings.home)
            started = time.perf_counter()
            with readings(resident_bytes) as memory:
                extract(Context(settings, spec.model_copy(update={"train": Train(history="2d")}), days[day - 1]))
            return {"seconds": time.perf_counter() - started, "peak_mb": max(memory) / 1e6}

        return name, timed

    def without(spec: Spec) -> Spec:
        plain = Features(categorical=spec.features.categorical, numeric=spec.features.numeric)
        return spec.model_copy(update={"features": plain})

    contenders = [
        contender("without", without(usual), 5),
        contender("day 5", usual, 5),
        contender("day 30", usual, 30),
        contender("day 60", usual, 60),
        contender("ten times the rows, without", without(large), 3),
        contender("ten times the rows", large, 3),
        contender("ten times the rows, one hot key", hot, 3),
        contender("39 features, without", without(Spec.model_validate(wide)), 3),
        contender("39 features", Spec.model_validate(wide), 3),
    ]
    return race(dict(contenders), scale.rounds)


def _heat(file: Path) -> None:
    """Give one user, and one article, a large share of the rows."""
    rows = pq.read_table(file, partitioning=None)
    for seed, name in enumerate(("user_id", "article_id")):
        ids = np.where(np.random.default_rng(seed).random(len(rows)) < HOT_SHARE, 0, rows[name].to_numpy())
        rows = rows.set_column(rows.column_names.index(name), name, pa.array(ids))
    pq.write_table(rows, file)
