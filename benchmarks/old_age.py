"""What `status`, `plan` and the Models page cost after 100 and after 10,000 hourly runs, and what those have stored.

The history is made by the real planner and state, with no training. For the last 100 runs every hour is within
`train.history`, which is the dearest case. Older runs plan on their own hour alone, so that the history takes minutes
to make. `status` and `plan` are timed as whole processes, and the page as the API server makes it.
"""

import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from benchmarks.race import Figures, Rounds, race
from benchmarks.workload import Scale
from freshrank.clients.registry import CHAMPION
from freshrank.evaluation.gate import Check, Verdict
from freshrank.evaluation.results import CANDIDATE, Evaluation
from freshrank.labels.metrics import Scores
from freshrank.lifecycle.plan import DatasetVersion, Plan
from freshrank.lifecycle.planner import make_plan
from freshrank.lifecycle.versions import Lineage, PastRun, Release, Version
from freshrank.logs.input_files import extraction_settings
from freshrank.periods import Period, shifted, start_of
from freshrank.records.manifest import MANIFEST, Manifest, Slice
from freshrank.records.schema import Schema
from freshrank.records.shards import write_shard
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.stages import RETRAINING
from freshrank.state.journal import Attempt, update_history
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Outcome, Registration, Run, Versions
from freshrank.state.workspace import Workspace, open_workspace
from freshrank_jobs.context import Context

FIRST_HOUR = "2020-01-01T00"
SPEC = Spec.model_validate(
    {
        "name": "aged",
        "logs": {"path": "/logs/{day}/{hour}"},
        "labels": {"click": "clicked"},
        "features": {"categorical": ["item"]},
        "holdout": {"min_rows": 100, "min_positives": 10},
    }
)
SLICES = 4
FULL_RUNS, WEIGHED_RUNS = 100, 48
_DATABASE_BYTES = sa.text("SELECT page_count * page_size FROM pragma_page_count(), pragma_page_size()")


def run(folder: Path, scale: Scale) -> Rounds:
    contenders = {}
    for name, runs in {"100 runs": 100, "10,000 runs": max(scale.rows(10_000), 101)}.items():
        context, bytes_a_run = aged_pipeline(Settings(home=folder / str(runs)), runs)
        _fill_registry(context)
        _run(context.settings, "airflow", "db", "migrate")  # The page shows the runs that Airflow has under way.
        contenders[name] = partial(measure_costs, context, bytes_a_run)
    return race(contenders, scale.rounds)


def aged_pipeline(settings: Settings, runs: int) -> tuple[Context, float]:
    """Store so many promoted runs. Return the next hour's context, and the bytes that each of the last runs added."""
    workspace, records = open_workspace(settings, SPEC.name), settings.storage / SPEC.name / "records"
    revision, hours = extraction_settings(SPEC), [shifted(FIRST_HOUR, at) for at in range(runs + 1)]
    rows = pa.table({"item": np.arange(200) % 30, "_label_click": np.arange(200, dtype=np.int64) % 2})
    shard = write_shard(rows, Schema.of(SPEC), FIRST_HOUR, records / ".shard/0")

    def manifest(hour: Period, revision: str) -> Manifest:
        slices = [Slice(day=hour, index=at, revision=revision, shards=[shard]) for at in range(SLICES)]
        return Manifest(day=hour, revision=revision, columns=Schema.of(SPEC), rejected={}, slices=slices)

    lineage, sizes = Lineage(), []
    with workspace.transaction():
        for number, hour in enumerate(hours, 1):
            is_full = number > runs - FULL_RUNS
            seen = hours[:number] if is_full else [hour]
            dataset = DatasetVersion.model_construct(
                day=hour, settings=revision, revisions=dict.fromkeys(seen, revision), sizes=dict.fromkeys(seen, 1.0)
            )
            workspace.documents.put(hour, dataset)
            manifest(hour, revision).write(records / hour / revision / MANIFEST)
            if number <= runs:
                past = _store_run(workspace, make_plan(SPEC, dataset, manifest, lineage), number)
                lineage = Lineage(past) if is_full else Lineage()
                sizes.append(workspace.database.rows(_DATABASE_BYTES)[0][0])
    for hour in hours[-2:]:
        shutil.copytree(records / ".shard", records / hour / revision, dirs_exist_ok=True)
    assert lineage.baseline is not None
    Run(workspace, lineage.baseline.version.run).checkpoint.folder.mkdir(parents=True)
    settings.pipelines.mkdir(parents=True)
    (settings.pipelines / "aged.yaml").write_text(SPEC.model_dump_json(exclude_defaults=True))
    return Context(settings, SPEC, hours[-1], source=hours[-1]), (sizes[-1] - sizes[-1 - WEIGHED_RUNS]) / WEIGHED_RUNS


def _store_run(workspace: Workspace, plan: Plan, number: int) -> PastRun:
    run, reason = Run(workspace, plan.run_name), "AUC 0.7500 meets the floor of 0.55 (gate.min_auc)."
    scores = Scores.model_validate(dict.fromkeys(Scores.model_fields, 0) | {"auc": 0.75, "gap_errors": {}})
    verdict = Verdict(checks=[Check(name="floor", outcome="passed", detail=reason)], sets_the_bar=True)
    for document in (
        plan,
        Evaluation(baselines={}, results={"click": {CANDIDATE: scores}}),
        verdict,
        Registration(version=number, page="/experiments/1/runs/any"),
        Outcome(outcome="promoted", reason=reason),
    ):
        run.put(document)
    started = start_of(plan.day, "UTC")
    for at, stage in enumerate(RETRAINING):
        source, published = (run.name if is_run else plan.day for is_run in (stage.has_run, stage.output.kind == "run"))
        attempt = Attempt(
            id=f"{started:%Y%m%dT%H%M%S}{at:06}-{stage.name}",
            day=plan.day,
            stage=stage.name,
            started=started,
            seconds=1,
            source=source,
            published=published,
        )
        workspace.documents.put(attempt.key, attempt)
    update_history(workspace, plan.day)
    version = Version(number, plan.day, run.name, "promoted")
    Versions(workspace).add(version)
    ReleaseLog(workspace).add(
        Release(action="release", version=number, day=plan.day, run=run.name, by="", reason=reason)
    )
    Versions(workspace).mark_mirrored(version)
    return PastRun(version, plan, verdict)


def _fill_registry(context: Context) -> None:
    """Give the embedded MLflow a version for each run. Its own client would take an hour over that."""
    registry, versions = context.registry(), Versions(context.workspace).once_live(since=FIRST_HOUR)
    with closing(sqlite3.connect(context.settings.home / "mlflow/mlflow.db")) as database, database:
        database.execute("INSERT INTO registered_models (name) VALUES (?)", [SPEC.name])
        database.executemany(
            "INSERT INTO model_versions (name, version, current_stage, status) VALUES (?, ?, 'None', 'READY')",
            [(SPEC.name, version.number) for version in versions],
        )
        database.executemany(
            "INSERT INTO model_version_tags (name, version, key, value) VALUES (?, ?, ?, ?)",
            [
                (SPEC.name, v.number, key, getattr(v, key))
                for v in versions
                for key in ("day", "run", "outcome", "reason")
            ],
        )
    registry.set_alias(CHAMPION, versions[-1].number)


def _run(settings: Settings, module: str, *arguments: str) -> str:
    own = {"FRESHRANK_HOME": str(settings.home), "AIRFLOW_HOME": str(settings.home / "airflow")}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("FRESHRANK_", "AIRFLOW"))}
    return subprocess.check_output([sys.executable, "-m", module, *arguments], env=inherited | own, text=True)


def measure_costs(context: Context, bytes_a_run: float) -> Figures:
    settings, spec = context.settings, str(context.settings.pipelines / "aged.yaml")

    def seconds(module: str, *arguments: str) -> float:
        started = time.perf_counter()
        _run(settings, module, *arguments)
        return time.perf_counter() - started

    page = _run(settings, "benchmarks.models_page")
    return {
        "status_seconds": seconds("freshrank_jobs.cli", "status", spec),
        "json_seconds": seconds("freshrank_jobs.cli", "status", spec, "--json"),
        "plan_seconds": seconds(
            "freshrank_jobs.stages.runner", "plan", spec, f"--day={context.day}", f"--source={context.day}"
        ),
        "page_seconds": float(page.splitlines()[-1]),
        "bytes_a_run": bytes_a_run,
    }
