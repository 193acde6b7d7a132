"""The train stage as a process of its own, from its start to the export, beside stock Keras loops in steady state."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

from benchmarks.race import Figures, Rounds, per_second, race
from benchmarks.stock_keras import as_written, keep_freed_memory, stock_model
from benchmarks.whole_runs import own_environment
from benchmarks.workload import BATCH_SIZE, DAY, Part, Scale, make_part
from freshrank.settings import Settings
from freshrank.state.runs import Run, Training
from freshrank.state.workspace import open_workspace
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate

# Each is an optimiser, and whether XLA compiles the step.
LOOPS = {"Adam": ("adam", False), "Adagrad": ("adagrad", False), "Adagrad and XLA": ("adagrad", True)}


def run(folder: Path, scale: Scale) -> Rounds:
    keep_freed_memory()
    # A tenth is held out, which leaves ten million rows to learn.
    spec = simulate(folder / "logs", Workload.REFERENCE, "reference", [DAY], scale.rows(11_111_111), 0)
    home, planned, name = folder / "home", folder / "planned", ""

    def stage(which: str, source: str) -> str:
        command = [sys.executable, "-m", "freshrank_jobs.stages.runner", which, str(spec), "--day", DAY]
        done = subprocess.run([*command, "--source", source], env=own_environment(home), capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return done.stdout.split()[-1]

    for which in ("extract", "check", "plan"):
        name = stage(which, name)
    shutil.copytree(home, planned)

    def ours() -> Figures:
        shutil.rmtree(home)
        shutil.copytree(planned, home)
        run = Run(open_workspace(Settings(home=home), "reference"), name)
        speed = per_second(run.plan.train_rows, lambda: stage("train", name))
        return {"speed": speed, "speed_of_its_steps": run.require(Training).rows_per_second}

    train = make_part(folder / "keras", 0, scale.batches(60))
    loops = {f"stock Keras, {title}": _steady(train, *loop) for title, loop in LOOPS.items()}
    return race({"the stage": ours, **loops}, scale.rounds)


def _steady(train: Part, optimizer: str, jit_compile: bool) -> Callable[[], Figures]:
    ids, numbers, labels = (
        a.reshape(-1, BATCH_SIZE, *a.shape[1:]) for a in (train.ids(), train.numbers(), train.labels)
    )
    model, batches = (
        stock_model(train),
        as_written(tf.data.Dataset.from_tensor_slices(((ids, numbers), labels)).prefetch(2)),
    )
    model.compile(optimizer, model.loss, jit_compile=jit_compile)
    model.fit(batches.take(3), shuffle=False, verbose=0)
    return lambda: {"speed": per_second(labels.size, lambda: model.fit(batches, shuffle=False, verbose=0))}
