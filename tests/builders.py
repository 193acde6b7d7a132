"""Specs, logs and records for tests, made without Spark."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from freshrank.evaluation.gate import Verdict
from freshrank.labels import UNKNOWN_LABEL
from freshrank.lifecycle.plan import DatasetVersion
from freshrank.lifecycle.planner import make_plan
from freshrank.lifecycle.versions import Lineage, Release
from freshrank.logs.arrays import with_columns
from freshrank.logs.input_files import extraction_settings
from freshrank.records.manifest import MANIFEST, File, Manifest, Moments, Shard, Slice
from freshrank.records.schema import ROW_ID, Schema, label_column
from freshrank.records.shards import write_shard
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.stages import RETRAINING
from freshrank.state.journal import Journal
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Outcome, Registration, Run, Training
from freshrank.state.workspace import open_workspace

# Those after the wait for the logs.
STAGES = tuple(stage.name for stage in RETRAINING.descendants("wait"))
DAY = "2026-03-10"


def workspace_in(folder, name="shop"):
    return open_workspace(Settings(home=folder), name)


def make_spec(**sections):
    """The epoch search doubles the time of a small run, and the default precision follows the processor."""
    sections["train"] = {"epochs": 1, "mixed_precision": False} | dict(sections.get("train", {}))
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


def with_history(rows):
    """Add `read`, a logged sequence of items."""
    return rows.append_column("read", rows["tags"].take(np.arange(len(rows))[::-1]))


def write_slice(records, schema, tables, day=DAY, index=0, revision="r1"):
    """One shard for each table. Row ids count up from a million times the slice's index. A label may be null."""
    shards, first = [], index * 1_000_000
    for part, table in enumerate(tables):
        for name in map(label_column, schema.labels):
            table = with_columns(table, {name: table[name].cast(pa.int8()).fill_null(UNKNOWN_LABEL)})
        numbered = table.append_column(ROW_ID, pa.array(first + np.arange(table.num_rows)))
        shards.append(write_shard(numbered, schema, day, records / day / revision / f"{index}-{part}"))
        first += table.num_rows
    return Slice(day=day, index=index, revision=revision, shards=shards)


class Student:
    """A model in training, with its checkpoint in a new folder beside the records."""

    def __init__(self, records, slices, spec, parent=None, compiled=False, **options):
        from freshrank_models.training.starts import start

        self.records, self.slices, self.folder = records, slices, Path(tempfile.mkdtemp(dir=records))
        self.trainer, self.table = start(self.folder, records, slices, spec, parent and parent.saved(), **options)
        self.trainer.compiled = compiled

    def learn(self, batch_size, budget_bytes=1 << 30, **options):
        from freshrank_models.training.passes import Limits
        from freshrank_models.training.trainer import learn

        options |= {"batch_size": batch_size, "limits": Limits(budget_bytes)}
        return learn(self.trainer, self.table, self.records, self.slices, **options)

    def saved(self):
        from freshrank_models.training import checkpoint

        checkpoint.save(self.trainer, self.folder)
        return self.folder

    def ranker(self, precision="float32"):
        from freshrank_models.training import checkpoint

        return checkpoint.load(self.saved(), precision)

    def score(self, slices, precision="float32"):
        from freshrank_models.scorer import score

        return score(self.ranker(precision), self.records, slices)

    def rows(self):
        return self.table.read(np.arange(self.table.key_map.rows))


def publish_day(workspace, spec, day, rows, slices=4):
    """Publish `rows` as extraction would, and return the name of a dataset that holds it and the days before."""
    revision, records = extraction_settings(spec), workspace.root / "records"
    schema, size = Schema.of(spec), -(-rows.num_rows // slices)
    parts = [write_slice(records, schema, [rows.slice(at * size, size)], day, at, revision) for at in range(slices)]
    manifest = Manifest(day=day, revision=revision, columns=schema, rejected={}, slices=parts)
    manifest.write(records / day / revision / MANIFEST)
    published = (blob.name.split("/")[1] for blob in workspace.blobs.find(f"records/*/{revision}"))
    days = [other for other in published if other <= day]
    dataset = DatasetVersion(
        day=day, settings=revision, revisions=dict.fromkeys(days, revision), sizes=dict.fromkeys(days, 1)
    )
    workspace.documents.put(day, dataset)
    return day


def dataset_named(workspace, name):
    return workspace.documents.require(DatasetVersion, name)


def manifests_of(workspace, dataset_name):
    """Oldest first."""
    return [workspace.manifest(*entry) for entry in sorted(dataset_named(workspace, dataset_name).revisions.items())]


def plan_for(spec, manifests, lineage, beyond_history=(), **options):
    """Plan the run for the last of these manifests."""
    by_day = {manifest.day: manifest for manifest in manifests}
    revisions = {day: manifest.revision for day, manifest in by_day.items()}
    dataset = DatasetVersion(
        day=manifests[-1].day, settings="", revisions=revisions, sizes={}, beyond_history=beyond_history
    )
    return make_plan(spec, dataset, lambda day, _: by_day[day], lineage, **options)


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
    change = Release(action=action, version=version, day=day, run=run or f"run{version}", by="ann", reason="why not")
    ReleaseLog(workspace).add(change)
    return change


def described_run(workspace, day, rows=1000, seconds=None, learning=1, log_bytes=1000, **plan_changes):
    """A promoted run of ten slices, the last held out, with its journal and documents and no model."""
    manifest = described_day(day, 10, rows // 10, rows // 30)
    plan = plan_for(make_spec(holdout={"min_rows": 1, "min_positives": 1}), [manifest], Lineage())
    run, journal = Run(workspace, plan.run_name), Journal(workspace)
    run.put(plan.model_copy(update=plan_changes))
    manifest.write(workspace.revision(day, "r").folder / MANIFEST)
    dataset = DatasetVersion(day=day, settings="", revisions={day: "r"}, sizes={day: log_bytes}, bytes_read=log_bytes)
    workspace.documents.put(f"{day}-w", dataset)
    figures = {"steps": 1, "passes": 1, "loss": 1, "keys": 1, "input_wait": 0, "gpu_busy": 0, "device": "CPU"}
    run.put(Training(rows=plan.train_rows, rows_per_second=plan.train_rows / learning, **figures))
    for blob in (run.checkpoint, run.export):
        blob.folder.mkdir(parents=True)
    run.put(Verdict(checks=[]))
    run.put(Registration(version=1, page="/experiments/1/runs/a"))
    run.put(Outcome(outcome="promoted", reason="Fine."))
    source = None
    for stage in ("wait", *STAGES):
        published = run.name if RETRAINING[stage].output.kind == "run" else f"{day}-w"
        attempt = journal.begin(day, stage, source)
        ended = {"published": published, "seconds": (seconds or {}).get(stage, 0)}
        journal.store(attempt.model_copy(update=ended))
        source = published
    return run
