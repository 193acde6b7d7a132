"""One training worker on one core, beside two on a core each, at the same global batch and at twice that."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks.race import Figures, Rounds, race, with_first_auc
from benchmarks.workload import BATCH_SIZE, DAY, SCHEMA, Scale, make_part
from freshrank.records.manifest import Manifest

Process = subprocess.Popen[str]


def run(folder: Path, scale: Scale) -> Rounds:
    for name, part in (
        ("train", make_part(folder, 0, scale.batches(320), 20)),
        ("holdout", make_part(folder, 1, scale.batches(50))),
    ):
        Manifest(day=DAY, revision="", columns=SCHEMA, rejected={}, slices=part.slices).write(folder / f"{name}.json")
    teams = {"one worker": _start(folder, 1), "two workers": _start(folder, 2)}
    contenders = {name: _contender(workers) for name, workers in teams.items()}
    contenders["two workers, twice the batch"] = lambda: _ask(teams["two workers"], "learn in double batches")
    try:
        return race(contenders, scale.rounds)
    finally:
        for process in (process for workers in teams.values() for process in workers):
            process.kill()


def _start(folder: Path, size: int) -> list[Process]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(size)]
    addresses = [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]
    for listener in listeners:
        listener.close()
    commands = ([sys.executable, "-m", __name__, str(folder), str(rank), *addresses] for rank in range(size))
    workers = [subprocess.Popen(each, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for each in commands]
    _ask(workers, "ready")
    return workers


def _contender(workers: list[Process]) -> Callable[[], Figures]:
    return with_first_auc(lambda: _ask(workers, "learn"), lambda: _ask(workers[:1], "auc")["auc"])


def _ask(workers: list[Process], question: str) -> Figures:
    for process in workers:
        print(question, file=process.stdin, flush=True)
    answers: list[Figures] = [json.loads(process.stdout.readline()) for process in workers if process.stdout]
    return answers[0]


def _work(folder: Path, rank: int, addresses: list[str]) -> None:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    from benchmarks.ours import Ours
    from freshrank_models.distributed.workers import WorkerGroup

    workers = WorkerGroup.join(addresses, rank) if len(addresses) > 1 else WorkerGroup()
    train, holdout = (Manifest.read(folder / f"{name}.json").slices for name in ("train", "holdout"))
    ours = Ours(folder / f"{workers.size}-{rank}", folder, train, holdout, workers)
    answers: dict[str, Callable[[], Figures]] = {
        "ready": dict,
        "learn": ours.learn,
        "learn in double batches": lambda: ours.learn(2 * BATCH_SIZE),
        "auc": lambda: {"auc": ours.auc()},
    }
    for question in sys.stdin:
        print(json.dumps(answers[question.strip()]()), flush=True)


if __name__ == "__main__":
    _work(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
