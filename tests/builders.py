"""Specs, logs and records for tests, made without Spark."""

from datetime import date

import numpy as np
import pyarrow as pa

from freshrank.records.manifest import MANIFEST, Manifest, Slice
from freshrank.records.schema import Schema, label_column
from freshrank.records.shards import write_shard
from freshrank.spec import Spec
from freshrank.window import Window

DAY = date(2026, 3, 10)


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
        shards.append(write_shard([table], schema, records / str(day) / revision / f"{index}-{part}", first))
        first += table.num_rows
    return Slice(day=day, index=index, revision=revision, shards=shards)


def publish_day(workspace, spec, day, rows, revision="r1", slices=4):
    """Publish `rows` as extraction would, and return the name of a window that holds only that day."""
    schema, size = Schema.of(spec), -(-rows.num_rows // slices)
    parts = [
        write_slice(workspace.records, schema, [rows.slice(at * size, size)], day, at, revision) for at in range(slices)
    ]
    manifest = Manifest(day=day, revision=revision, columns=schema, rejected={}, slices=parts)
    manifest.write(workspace.revision(day, revision) / MANIFEST)
    Window(day=day, revisions={day: revision}).write(workspace.window(f"{day}-{revision}"))
    return f"{day}-{revision}"
