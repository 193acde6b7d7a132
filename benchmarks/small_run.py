"""`freshrank run` on a second day of 100,000 rows, which is nearly all start-up, beside the release's."""

import shutil
from collections.abc import Callable
from pathlib import Path

from benchmarks.race import Figures, Rounds, race, released_code
from benchmarks.whole_runs import COMMAND, own_environment, seconds_of_run
from benchmarks.workload import DAY, Scale
from freshrank.periods import shifted
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate


def run(folder: Path, scale: Scale) -> Rounds:
    spec = simulate(folder / "logs", Workload.REFERENCE, "reference", [DAY, shifted(DAY, 1)], 100_000, 0)

    def contender(name: str, variables: dict[str, str]) -> Callable[[], Figures]:
        home, yesterday = folder / name, folder / f"{name}-yesterday"
        seconds_of_run(COMMAND, spec, DAY, environment := own_environment(home) | variables)
        shutil.copytree(home, yesterday, symlinks=True)

        def timed() -> Figures:
            shutil.rmtree(home)
            shutil.copytree(yesterday, home, symlinks=True)
            return {"seconds": seconds_of_run(COMMAND, spec, shifted(DAY, 1), environment)}

        return timed

    contenders = {"freshrank": contender("ours", {})}
    if variables := released_code():
        contenders["the release"] = contender("released", variables)
    return race(contenders, scale.rounds)
