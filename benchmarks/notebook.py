"""Times `freshrank.fit` and `score` on 50,000 rows, from a cold interpreter and with the reading of the frame."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.race import Figures, Rounds, race
from benchmarks.workload import DAY, Scale
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate

PROGRAM = """
import sys
import pandas as pd
import freshrank

rows = pd.read_parquet(sys.argv[1])
assert len(freshrank.fit(rows, sys.argv[2]).score(rows)) == len(rows)
"""


def run(folder: Path, scale: Scale) -> Rounds:
    specs = {kind.value: simulate(folder / kind, kind, kind, [DAY], scale.rows(50_000), 0) for kind in Workload}
    return race({name: partial(_timed, spec) for name, spec in specs.items()}, scale.rounds)


def _timed(spec: Path) -> Figures:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", PROGRAM, spec.parent / f"logs/dt={DAY}", spec], check=True)
    return {"seconds": time.perf_counter() - started}
