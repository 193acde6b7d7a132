"""Times the commands that a newcomer waits for, from the shell: `init`, and the report of a mistake."""

import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.race import Figures, Rounds, race
from benchmarks.workload import DAY, Scale
from freshrank.errors import InputError
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate


def run(folder: Path, scale: Scale) -> Rounds:
    spec = simulate(folder / "feed", Workload.FEED, "feed", [DAY], scale.rows(100_000), 0)
    rows, text = pq.read_table(logs := spec.parent / f"logs/dt={DAY}"), spec.read_text(encoding="utf-8")
    flat = rows.select([field.name for field in rows.schema if not field.type.num_fields])
    csv.write_csv(flat, folder / "logs.csv")
    (folder / "logs.jsonl").write_text("".join(json.dumps(row, default=str) + "\n" for row in rows.to_pylist()))
    commands: dict[str, list[object]] = {
        "init, Parquet": ["init", logs.parent, "--label", "clicked"],
        "init, CSV": ["init", folder / "logs.csv", "--label", "clicked"],
        "init, JSON lines": ["init", folder / "logs.jsonl", "--label", "clicked"],
        "init, a condition as the label": ["init", logs.parent, "--label", "likes > 0 AND device != 'tv'"],
        "wrong path, init": ["init", folder / "log", "--label", "clicked"],
        "wrong label, init": ["init", folder / "logs.csv", "--label", "clickd > 0"],
    }
    mistakes = {"path": ("logs/dt", "log/dt"), "label": (": clicked", ": clickd"), "key": ("labels:", "lables:")}
    for name, (right, wrong) in mistakes.items():
        (mistaken := spec.with_name(f"{name}.yaml")).write_text(text.replace(right, wrong), encoding="utf-8")
        commands |= {f"wrong {name}, check": ["check", mistaken], f"wrong {name}, run": ["run", mistaken, "--day", DAY]}
    return race({name: partial(_timed, folder, own, "wrong" in name) for name, own in commands.items()}, scale.rounds)


def _timed(folder: Path, arguments: list[object], is_wrong: bool) -> Figures:
    command, started = [sys.executable, "-m", "freshrank_jobs.cli", *map(str, arguments)], time.perf_counter()
    done = subprocess.run(
        command, env=os.environ | {"FRESHRANK_HOME": str(folder / "home")}, capture_output=True, text=True
    )
    if done.returncode != InputError.exit_code * is_wrong:
        raise RuntimeError(f"{arguments} exited with {done.returncode}: {done.stderr}")
    return {"seconds": time.perf_counter() - started}
