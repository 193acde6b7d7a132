"""The work that one process does however many machines there are, at the sizes of a day of ten billion rows.

No such day is made. Its manifest lists one real shard again and again, and the holdout's scores are drawn at random.
"""

import math
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.race import Figures, Rounds, per_second, race
from benchmarks.workload import BATCH_SIZE, DAY, SCHEMA, SPEC, Scale, make_part
from freshrank.evaluation.results import BASELINE, BEST_BASELINE, CANDIDATE, measure
from freshrank.evaluation.scoreboard import scoreboard
from freshrank.evaluation.scored import Scored
from freshrank.lifecycle.plan import DatasetVersion
from freshrank.lifecycle.planner import make_plan
from freshrank.lifecycle.versions import Lineage
from freshrank.records.manifest import MANIFEST, Manifest
from freshrank.settings import Settings
from freshrank.state.runs import Run
from freshrank.state.workspace import open_workspace
from freshrank_jobs.extract.scan import SHARD_VALUES
from freshrank_jobs.extract.slices import MAX_SLICES
from freshrank_jobs.simulate.draws import sigmoid
from freshrank_jobs.stages.check import profile
from freshrank_models.scorer import BATCHES_A_MESSAGE

DAY_ROWS, MESSAGE_ROWS = 10_000_000_000, BATCHES_A_MESSAGE * BATCH_SIZE


def run(folder: Path, scale: Scale) -> Rounds:
    slice_rows = scale.rows(DAY_ROWS) // MAX_SLICES
    return race(
        {"planning": partial(_planning, folder, slice_rows), "metrics": partial(_metrics, folder, slice_rows)}, 1
    )


def _planning(folder: Path, slice_rows: int) -> Figures:
    (real,) = make_part(folder, 0, SHARD_VALUES // (SCHEMA.fields + SCHEMA.numbers)).slices
    shards = real.shards * math.ceil(slice_rows / real.rows)
    slices = [real.model_copy(update={"index": at, "shards": shards}) for at in range(MAX_SLICES)]
    Manifest(day=DAY, revision=real.revision, columns=SCHEMA, rejected={}, slices=slices).write(folder / MANIFEST)
    dataset = DatasetVersion.model_construct(day=DAY, settings="", revisions={DAY: real.revision}, sizes={DAY: 1.0})
    workspace = open_workspace(Settings(home=folder / "home"), SPEC.name)
    started = time.perf_counter()
    profile(folder, Manifest.read(folder / MANIFEST), [Manifest.read(folder / MANIFEST)] * 2)
    checked = time.perf_counter()
    plan = make_plan(SPEC, dataset, lambda *_: Manifest.read(folder / MANIFEST), Lineage())
    Run(workspace, plan.run_name).put(plan)
    planned = time.perf_counter()
    stored = Run(workspace, plan.run_name).plan
    return {
        "checking_seconds": checked - started,
        "planning_seconds": planned - checked,
        "reading_the_plan_seconds": time.perf_counter() - planned,
        "plan_mb": len(stored.model_dump_json()) / 1e6,
        "rows_verified_a_second": per_second(slices[0].rows, lambda: slices[0].verify(folder)),
    }


def _metrics(folder: Path, rows: int) -> Figures:
    started = time.perf_counter()
    with scoreboard(folder) as board:
        for seed, model in enumerate((CANDIDATE, BASELINE, BEST_BASELINE), 1):
            board.add(model, _scores(rows, seed))
        collected = time.perf_counter()
        measure(board, SCHEMA.labels, {}, {})
    return {"collecting_seconds": collected - started, "measuring_seconds": time.perf_counter() - collected}


def _scores(rows: int, seed: int) -> Iterator[Scored]:
    """Yield the same labels whatever the seed, with scores that are each off by a little."""
    truth, errors = np.random.default_rng(0), np.random.default_rng(seed)
    for start in range(0, rows, MESSAGE_ROWS):
        logits = truth.normal(-1, 1, size := min(MESSAGE_ROWS, rows - start))
        labels = truth.random(size) < sigmoid(logits)
        yield Scored.of(labels, sigmoid(logits + errors.normal(0, 0.3, size)).astype(np.float32))
