"""Specs, logs and records for tests, made without Spark."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from freshrank.journal import STAGES, Attempt
from freshrank.ledger import Change, Ledger
from freshrank.lineage import Lineage
from freshrank.planner import make_plan
from freshrank.records.manifest import MANIFEST, File, Manifest, Shard, Slice
from freshrank.records.moments import Moments
from freshrank.records.schema import Schema, label_column
from freshrank.records.shards import write_shard
from freshrank.runs import Outcome, Registration, Run, Training
from freshrank.spec import Spec
from freshrank.window import Window, extraction_settings

DAY = "2026-03-10"


def make_spec(**sections):
    return Spec.model_validate(
        {
            "name": "shop",
            "logs": {"path": "/logs/{day}"},
            "labels": {"click": "clicked"},
            "features": {"categorical": ["user", "item"], "numeric": ["price"], "multi": {"tags": {}}},
            "model": {"embedding_dim": 4, "hidden": [8]},
        }
        | sections
    )


def shop_rows(count, seed=0, informative=True):
    """Rows for `make_spec`, in which even items are clicked more."""
    rng = np.random.default_rng(seed)
    item = rng.integers(0, 30, count)
    chance = np.where(item % 2 == 0, 0.6, 0.1) if informative else 0.3
    return pa.table(
        {
            "user": rng.integers(0, 200, count).astype(str),
            "item": item.astype(str),
            "tags": ["|".join(map(str, rng.integers(0, 9, length))) for length in rng.integers(0, 4, count)],
            "price": rng.lognormal(2, 1, count).astype(np.float32),
            label_column("click"): (rng.random(count) < chance).astype(np.int8),
        }
    )


def write_slice(records, schema, tables, day=DAY, index=0, revision="r1"):
    """One shard for each table. Row ids count up from a million times the slice's index."""
    shards, first = [], index * 1_000_000
    for part, table in enumerate(tables):
        shards.append(write_shard(table, schema, day, records / day / revision / f"{index}-{part}", first))
        first += table.num_rows
    return Slice(day=day, index=index, revision=revision, shards=shards)


class Student:
    """A model in training, with its checkpoint in a new folder beside the records."""

    def __init__(self, records, slices, spec, parent=None):
        from freshrank_models.starts import start

        self.records, self.slices, self.folder = records, slices, Path(tempfile.mkdtemp(dir=records))
        self.trainer, self.table = start(self.folder, records, slices, spec, parent and parent.saved())

    def learn(self, batch_size, budget_bytes=1 << 30, **options):
        from freshrank_models.learning import learn
        from freshrank_models.pass_cutting import Limits

        options |= {"batch_size": batch_size, "limits": Limits(budget_bytes)}
        return learn(self.trainer, self.table, self.records, self.slices, **options)

    def saved(self):
        from freshrank_models import checkpoint

        checkpoint.save(self.trainer, self.folder)
        return self.folder

    def ranker(self, precision="float32"):
        from freshrank_models import checkpoint

        return checkpoint.load(self.saved(), precision)

    def score(self, slices, precision="float32"):
        from freshrank_models.scoring import score

        return score(self.ranker(precision), self.records, slices)

    def rows(self):
        return self.table.read(np.arange(self.table.key_map.rows))


def publish_day(workspace, spec, day, rows, slices=4):
    """Publish `rows` as extraction would, and return the name of a window that holds it and the days before."""
    revision = extraction_settings(spec)
    schema, size = Schema.of(spec), -(-rows.num_rows // slices)
    parts = [
        write_slice(workspace.records, schema, [rows.slice(at * size, size)], day, at, revision) for at in range(slices)
    ]
    manifest = Manifest(day=day, revision=revision, columns=schema, rejected={}, slices=parts)
    manifest.write(workspace.revision(day, revision) / MANIFEST)
    published = sorted(workspace.records.glob(f"*/{revision}/{MANIFEST}"))
    days = [path.parent.parent.name for path in published if path.parent.parent.name <= day]
    Window(
        day=day,
        settings=extraction_settings(spec),
        revisions=dict.fromkeys(days, revision),
        sizes=dict.fromkeys(days, 1),
    ).write(workspace.window(day))
    return day


def described_day(day, slices, rows, positives, revision="r"):
    """A manifest with no files behind it, for planning."""
    file, moments = File(name="f", size=0, crc32=0), Moments(count=[], total=[], squares=[])
    shard = Shard(
        records=file,
        key_counts=file,
        sample=file,
        rows=rows,
        lookups=rows,
        positives=[positives],
        moments=moments,
        missing=[],
        segments=[],
    )
    parts = [Slice(day=day, index=at, revision=revision, shards=[shard]) for at in range(slices)]
    return Manifest(day=day, revision=revision, columns=Schema.of(make_spec()), rejected={"bad": 1}, slices=parts)


def with_column(rows, name, values):
    return rows.set_column(rows.schema.get_field_index(name), name, pa.array(values, rows[name].type))


def go_live(workspace, day, version=1, action="release", run=None):
    change = Change(action=action, version=version, day=day, run=run or f"run{version}", by="ann", reason="why not")
    Ledger.read(workspace).add(change)
    return change


def described_run(workspace, day, rows=1000, seconds=None, learning=1, log_bytes=1000, **plan_changes):
    """A promoted run of ten slices, the last held out, with its journal and documents and no model."""
    manifest = described_day(day, 10, rows // 10, rows // 30)
    plan = make_plan(make_spec(holdout={"min_rows": 1, "min_positives": 1}), [manifest], Lineage())
    run = Run(workspace, plan.run_name)
    plan.model_copy(update=plan_changes).write(run.plan_file)
    manifest.write(workspace.revision(day, "r") / MANIFEST)
    window = Window(day=day, settings="", revisions={day: "r"}, sizes={day: log_bytes}, bytes_read=log_bytes)
    window.write(workspace.window(f"{day}-w"))
    figures = {"steps": 1, "passes": 1, "loss": 1, "keys": 1, "input_wait": 0, "gpu_busy": 0, "device": "CPU"}
    Training(rows=plan.train_rows, rows_per_second=plan.train_rows / learning, **figures).write(run.training_file)
    run.export.mkdir()
    Registration(version=1, page="/experiments/1/runs/a").write(run.registration_file)
    Outcome(outcome="promoted", reason="Fine.").write(run.outcome_file)
    source = None
    for stage in STAGES:
        published = run.name if STAGES.index(stage) >= STAGES.index("plan") else f"{day}-w"
        attempt = Attempt.begin(workspace, day, stage, source)
        ended = {"published": published, "seconds": (seconds or {}).get(stage, 0)}
        attempt.model_copy(update=ended).write(attempt.path(workspace))
        source = published
    return run
