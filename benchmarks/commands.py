"""`freshrank predict`, `check` and `refresh` from the shell, beside the release's, with no server up."""

import itertools
import shutil
import subprocess
import time
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.race import Figures, Rounds, race, released_code
from benchmarks.whole_runs import COMMAND, own_environment, seconds_of_run
from benchmarks.workload import DAY, Scale
from freshrank.periods import shifted
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate

_outputs = itertools.count()


def run(folder: Path, scale: Scale) -> Rounds:
    spec = simulate(folder / "feed", Workload.FEED, "feed", [DAY], scale.rows(100_000), 0)
    (day,) = (logs := spec.parent / f"logs/dt={DAY}").glob("*.parquet")
    pq.write_table(pq.read_table(day).slice(0, 100), few := folder / "few.parquet")
    commands: dict[str, list[object]] = {
        "predict, 100 rows": ["predict", spec, few],
        "predict, a day": ["predict", spec, day],
        "predict, a day as a folder": ["predict", spec, logs, "--output"],
        "check": ["check", spec],
    }
    environments = {"freshrank": own_environment(folder / "ours")}
    if variables := released_code():
        environments["the release"] = own_environment(folder / "released") | variables
    for environment in environments.values():
        seconds_of_run(COMMAND, spec, DAY, environment)
    pairs = itertools.product(commands, environments)
    contenders = {f"{what}, {who}": partial(_timed, folder, commands[what], environments[who]) for what, who in pairs}
    news = simulate(folder / "news", Workload.NEWS, "news", [DAY, shifted(DAY, 1)], scale.rows(100_000), 0)
    for who, environment in environments.items():
        seconds_of_run(COMMAND, news, DAY, environment)
        shutil.copytree(environment["FRESHRANK_HOME"], stale := folder / f"{who}, stale", symlinks=True)
        contenders[f"refresh, {who}"] = partial(_refreshed, stale, news, environment)
    return race(contenders, scale.rounds)


def _refreshed(stale: Path, spec: Path, environment: dict[str, str]) -> Figures:
    shutil.rmtree(environment["FRESHRANK_HOME"])
    shutil.copytree(stale, environment["FRESHRANK_HOME"], symlinks=True)
    return _timed(stale, ["refresh", spec], environment)


def _timed(folder: Path, arguments: list[object], environment: dict[str, str]) -> Figures:
    arguments = [*arguments, folder / f"scores-{next(_outputs)}"] if arguments[-1] == "--output" else arguments
    started = time.perf_counter()
    subprocess.run([*COMMAND, *map(str, arguments)], env=environment, check=True, stdout=subprocess.DEVNULL)
    return {"seconds": time.perf_counter() - started}
