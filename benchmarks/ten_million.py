"""`freshrank run` on a first day of ten million rows, beside the same with the code that RELEASED names."""

import shutil
from collections.abc import Callable
from pathlib import Path

from benchmarks.race import Figures, Rounds, race, released_code
from benchmarks.whole_runs import COMMAND, own_environment, seconds_of_run
from benchmarks.workload import DAY, Scale
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate


def run(folder: Path, scale: Scale) -> Rounds:
    spec = simulate(folder / "logs", Workload.REFERENCE, "reference", [DAY], scale.rows(10_000_000), 0)

    def contender(home: Path, variables: dict[str, str]) -> Callable[[], Figures]:
        def timed() -> Figures:
            shutil.rmtree(home, ignore_errors=True)
            return {"seconds": seconds_of_run(COMMAND, spec, DAY, own_environment(home) | variables)}

        return timed

    contenders = {"freshrank": contender(folder / "ours", {})}
    if variables := released_code():
        contenders["the other code"] = contender(folder / "other", variables)
    return race(contenders, scale.rounds)
