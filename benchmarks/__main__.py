"""Runs the speed benchmarks, and writes results.json and results.md."""

import argparse
import json
import os
import platform
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil
import pynvml

from benchmarks import report
from benchmarks.race import medians, run_suite
from benchmarks.workload import Scale
from freshrank.startup import ALLOCATOR

SUITES = ("whole_job", "training", "workers", "whole_runs", "small_run", "commands", "notebook", "first_answers")
ON_REQUEST = (
    "accuracy",
    "layouts",
    "orders",
    "history_cost",
    "big_day",
    "serial_work",
    "old_age",
    "ranking",
    "comparing",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"some of {', '.join(SUITES + ON_REQUEST)}")
    parser.add_argument("--share", type=float, default=1, help="of the rows, for a quick look")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("bench"))
    given = parser.parse_args()
    if unknown := set(given.suites) - set(SUITES + ON_REQUEST):
        parser.error(f"there is no suite {min(unknown)!r}; choose from {', '.join(SUITES + ON_REQUEST)}")
    given.out.mkdir(parents=True, exist_ok=True)
    os.environ.update(ALLOCATOR)  # The peers get the allocator that the stages have.
    machine, results = _machine(), {}
    for suite in given.suites:
        # A process for each, so that none inherits another's threads, allocator or JVM.
        with ProcessPoolExecutor(1, get_context("spawn")) as apart:
            results[suite] = apart.submit(run_suite, suite, Scale(given.share, given.rounds)).result()
        content = {"machine": machine, "share": given.share, "rounds": results}
        (given.out / "results.json").write_text(json.dumps(content, indent=1))
    found = {suite: medians(rounds) for suite, rounds in results.items()}
    (given.out / "results.md").write_text(text := report.tables(machine, found))
    print(text)


def _machine() -> str:
    details = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    try:
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
    except pynvml.NVMLError:
        gpu = "no GPU"
    memory = psutil.virtual_memory().total / 2**30
    return f"{os.cpu_count()} cores of {named[1] if named else platform.machine()}, {memory:.0f} GiB, {gpu}"


if __name__ == "__main__":
    main()
