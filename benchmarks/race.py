"""Contenders take turns, so that a slow spell of the machine falls on all of them."""

import importlib
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from benchmarks.workload import Scale

Figures = dict[str, float]
# For each contender and figure, what every round gave.
Rounds = dict[str, dict[str, list[float]]]


def run_suite(name: str, scale: Scale) -> Rounds:
    with tempfile.TemporaryDirectory(prefix="freshrank-bench-") as folder:
        results: Rounds = importlib.import_module(f"benchmarks.{name}").run(Path(folder), scale)
    return results


def race(contenders: Mapping[str, Callable[[], Figures]], rounds: int) -> Rounds:
    results: Rounds = {name: defaultdict(list) for name in contenders}
    for number in range(1, rounds + 1):
        for name, run in contenders.items():
            figures = run()
            print(f"round {number}, {name}:", *(f"{k} {v:.4g}" for k, v in figures.items()), sep="  ", file=sys.stderr)
            for figure, value in figures.items():
                results[name][figure].append(value)
    return results


def released_code() -> dict[str, str]:
    """Return the variables with which a process runs the checkout that RELEASED names, or none if it names none."""
    if not (checkout := os.environ.get("RELEASED")):
        return {}
    tops = ("include", "models", "jobs", "plugins", "client")
    return {"PYTHONPATH": os.pathsep.join(f"{checkout}/{top}" for top in tops)}


def peer(module: str, *arguments: str) -> list[str]:
    """Return the command of a peer. PEER_PYTHON names a Python that has PyTorch and FBGEMM."""
    return [os.environ["PEER_PYTHON"], "-m", f"benchmarks.peers.{module}", *arguments]


def medians(results: Rounds) -> dict[str, Figures]:
    return {name: {k: statistics.median(v) for k, v in figures.items()} for name, figures in results.items()}


def per_second(count: int, work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return count / (time.perf_counter() - started)


def with_first_auc(learn: Callable[[], Figures], auc: Callable[[], float]) -> Callable[[], Figures]:
    """Later rounds learn the same rows again, so only the first says anything about accuracy."""
    pending = [auc]
    return lambda: learn() | ({"auc": pending.pop()()} if pending else {})
