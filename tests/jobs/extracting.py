"""Writes logs, extracts them in this process, and reads the records back."""

import csv
import json
from datetime import UTC, datetime
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq

from freshrank.logs.rejections import by_message
from freshrank.settings import Settings
from freshrank_jobs.context import Context
from freshrank_jobs.extract import duplicates
from freshrank_jobs.onboarding.preview import Preview
from freshrank_jobs.spark import local_session
from freshrank_jobs.stages.extract import extract
from tests.builders import DAY, make_spec, manifests_of
from tests.stock_reader import read_rows_quickly

NOON = datetime(2026, 3, 10, 12, tzinfo=UTC)
SIMPLE = {"features": {"categorical": ["user"], "numeric": ["n"]}}


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            for row in rows:
                writer.writerow({k: "|".join(i or "" for i in v) if isinstance(v, list) else v for k, v in row.items()})
    return str(path)


def run(settings, day=DAY, **sections):
    context = Context(settings, make_spec(**sections), day)
    return manifests_of(context.workspace, extract(context))


def run_each_day_alone(settings, **sections):
    """For logs whose days hold the same rows in different forms, which would otherwise be one day's copies."""
    with mock.patch.object(duplicates, "EARLIER_PERIODS", 0):
        return run(settings, **sections)


def previewed(day=DAY, **sections):
    """The day's rows as the model gets them, with the reasons for the others. Without SQL, this needs no Spark."""
    preview = Preview.of(make_spec(**sections), day, lambda: local_session(Settings(), 0))
    return list(preview.first_rows(len(preview.kept))), by_message(preview.tally.rejected)


def rows_of(settings, *slices):
    records = settings.storage / "shop/records"
    return read_rows_quickly(*(part.path(records, shard.records) for part in slices for shard in part.shards))


def numbered(count, **columns):
    return [{"user": f"u{n % 7}", "n": n, "clicked": int(n >= count / 2), **columns} for n in range(count)]
