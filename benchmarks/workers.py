"""Training workers with 4,096 rows each: the speed of two beside one, on a core each, and what each of more needs."""

import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from subprocess import PIPE

import psutil

from benchmarks.race import Figures, Rounds, medians, race, with_first_auc
from benchmarks.workload import BATCH_SIZE, DAY, SCHEMA, Scale, make_part
from freshrank.records.manifest import Manifest
from freshrank_jobs.simulate.reference import VALUES

GROUP_SIZES = (2, 4)
Process = subprocess.Popen[str]


def run(folder: Path, scale: Scale) -> Rounds:
    for name, part in (
        ("train", make_part(folder, 0, scale.batches(320), 40)),
        ("holdout", make_part(folder, 1, scale.batches(50))),
    ):
        Manifest(day=DAY, revision="", columns=SCHEMA, rejected={}, slices=part.slices).write(folder / f"{name}.json")
    with _started(folder, 1) as one, _started(folder, 2) as two, _started(folder, 1, 1) as other:
        contenders = {"one worker": _contender(one), "two workers": _contender(two)}
        # What the machine allows: its cores share caches and memory.
        contenders["two that exchange nothing"] = lambda: {"speed": sum(a["speed"] for a in _ask(one + other, "learn"))}
        _ask(other, "learn")
        results = race(contenders, scale.rounds)
    alone, together, _ = (figures["speed"] for figures in medians(results).values())
    results["two workers"]["ratio"] = [together / alone]
    for size in GROUP_SIZES:
        with _started(folder, size) as workers:
            results |= race({f"each of {size}": partial(_needs, workers)}, 1)
    return results


def _needs(workers: list[Process]) -> Figures:
    """Measure the greediest worker. The traffic is all that crosses loopback, so keep the machine quiet."""
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    rows = _ask(workers, "learn")[0]["learnt"]
    sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
    held = _ask(workers, "holdings")
    return {"sent_bytes_a_step": sent / rows * BATCH_SIZE} | {name: max(own[name] for own in held) for name in held[0]}


@contextmanager
def _started(folder: Path, size: int, first_core: int = 0) -> Iterator[list[Process]]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(size)]
    ports = [str(listener.getsockname()[1]) for listener in listeners]
    workers = []
    for rank, listener in enumerate(listeners):
        with listener:
            given = [str(folder), str(rank), str(first_core + rank), str(listener.fileno()), *ports]
            command = [sys.executable, "-m", __name__, *given]
            workers.append(subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, pass_fds=[listener.fileno()]))
    try:
        _ask(workers, "holdings")
        yield workers
    finally:
        for process in workers:
            process.kill()


def _contender(workers: list[Process]) -> Callable[[], Figures]:
    return with_first_auc(lambda: _ask(workers, "learn")[0], lambda: _ask(workers, "auc")[0]["auc"])


def _ask(workers: list[Process], question: str) -> list[Figures]:
    for process in workers:
        print(question, file=process.stdin, flush=True)
    return [json.loads(process.stdout.readline()) for process in workers if process.stdout]


def _work(folder: Path, rank: int, core: int, listener: int, *ports: int) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[core % len(cores)]})
    from benchmarks.ours import Ours
    from freshrank_models.distributed.workers import WorkerGroup

    addresses = [("127.0.0.1", port) for port in ports]
    workers = WorkerGroup.join(socket.socket(fileno=listener), addresses, rank, str(folder))
    train, holdout = (Manifest.read(folder / f"{name}.json").slices for name in ("train", "holdout"))
    ours = Ours(folder / str(os.getpid()), folder, train, holdout, workers)
    answers: dict[str, Callable[[], Figures]] = {
        "holdings": lambda: {
            "table_share": ours.table.key_map.rows / (SCHEMA.fields + sum(VALUES.values())),
            "peak_mb": int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000,
        },
        "learn": lambda: ours.learn(workers.size * BATCH_SIZE),
        "auc": lambda: {"auc": ours.auc()},
    }
    for question in sys.stdin:
        print(json.dumps(answers[question.strip()]()), flush=True)


if __name__ == "__main__":
    _work(Path(sys.argv[1]), *map(int, sys.argv[2:]))
