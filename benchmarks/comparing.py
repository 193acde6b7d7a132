"""`freshrank compare` with three variants beside one `freshrank replay`, on the demo's logs."""

import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.race import Figures, Rounds, race
from benchmarks.whole_runs import COMMAND, own_environment
from benchmarks.workload import Scale
from freshrank.periods import shifted
from freshrank_jobs.cli.demo import DAYS, HISTORY, ROWS_A_DAY
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate


def run(folder: Path, scale: Scale) -> Rounds:
    days = [*DAYS, shifted(DAYS[-1], 1)]
    spec = simulate(folder / "logs", Workload.FEED, "demo", days, ROWS_A_DAY, seed=0, more_features=HISTORY)

    def contender(command: str, *options: str) -> Callable[[], Figures]:
        def timed() -> Figures:
            started, arguments = (
                time.perf_counter(),
                [command, str(spec), "--from", days[1], "--to", days[-1], *options],
            )
            subprocess.run([*COMMAND, *arguments], env=own_environment(folder / command), check=True)
            return {"seconds": time.perf_counter() - started}

        return timed

    variants = "--set", "model.embedding_dim=8", "--set", "train.learning_rate=0.003"
    return race({"replay": contender("replay"), "compare": contender("compare", *variants)}, scale.rounds)
