"""Extracts one day from each layout that logs come in. Each time includes starting Python and Spark, as in a run."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake import write_deltalake
from pyarrow import csv
from pyiceberg.catalog.sql import SqlCatalog

from benchmarks.history_cost import WIDE_HISTORY
from benchmarks.race import Figures, Rounds, race, released_code
from benchmarks.workload import DAY, SPEC, Scale, as_hex, with_text_ids
from freshrank.spec import Spec
from freshrank_jobs.simulate.reference import NUMERIC, VALUES, Reference

JOINED = [*list(VALUES)[-7:], *NUMERIC[-6:]]
ITEM, ITEMS_A_REQUEST = "c25", 10
LISTS, HISTORY, RELEASE = "long ids and lists", "two counters and a sequence", ", the release"
_STAGE = f"""
import sys
from freshrank.startup import start_lean
start_lean()
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank_jobs.stages.extract import Context, extract
settings, spec = Settings(home=sys.argv[1]), Spec.model_validate_json(sys.argv[2])
if not hasattr(Context, "start_spark"):  # The release's stage does not start Spark itself.
    from freshrank_jobs.local.spark_session import quiet_spark
    quiet_spark(settings, 1 << 30)
extract(Context(settings, spec, "{DAY}"))
"""


def run(folder: Path, scale: Scale) -> Rounds:
    rows = scale.rows(1_000_000) * ITEMS_A_REQUEST
    specs = write_layouts(folder, map(with_text_ids, Reference(0, rows).day(0, DAY)))
    versions: dict[str, dict[str, str]] = {"": {}} | ({RELEASE: variables} if (variables := released_code()) else {})
    contenders = {
        name + version: partial(extracted, folder, spec, rows // (5 if name == LISTS else 1), variables)
        for name, spec in specs.items()
        for version, variables in versions.items()
    }
    return race(contenders, scale.rounds)


def extracted(folder: Path, spec: Spec, rows: int, variables: dict[str, str]) -> Figures:
    shutil.rmtree(home := folder / "home", ignore_errors=True)
    command, started = (
        [sys.executable, "-P", "-c", _STAGE, str(home), spec.model_dump_json(exclude_defaults=True)],
        time.perf_counter(),
    )
    subprocess.run(command, env=os.environ | variables, check=True)
    seconds = time.perf_counter() - started
    records = sum(file.stat().st_size for file in home.rglob("*.tfrecord.gz"))
    return {"seconds": seconds, "speed": rows / seconds, "records_mb": records / 1e6}


def write_layouts(folder: Path, tables: Iterable[pa.Table]) -> dict[str, Spec]:
    """Write the same rows in each layout, and return a spec for each."""
    for name in (day := f"days/dt={DAY}", "csv", "json", "lists", "requests", "impressions", "joined", "iceberg"):
        (folder / name).mkdir(parents=True)
    catalog, first = SqlCatalog("bench", uri="sqlite://", warehouse=f"file://{folder}"), 0
    catalog.create_namespace("iceberg")
    for part, table in enumerate(tables):
        name = f"part-{part:05}"
        pq.write_table(table, folder / day / f"{name}.parquet")
        csv.write_csv(table, folder / f"csv/{name}.csv", csv.WriteOptions(quoting_style="none"))
        duckdb.from_arrow(table).query("rows", f"COPY rows TO '{folder}/json/{name}.jsonl'")
        pq.write_table(_with_lists(table.take(np.arange(0, len(table), 5))), folder / f"lists/{name}.parquet")
        write_deltalake(folder / "delta", table, mode="append")
        catalog.create_table_if_not_exists("iceberg.logs", table.schema).append(table)
        pq.write_table(_as_requests(table), folder / f"requests/{name}.parquet")
        keyed = table.append_column("impression", as_hex(np.arange(first, first := first + len(table))))
        pq.write_table(keyed.drop_columns(JOINED), folder / f"impressions/{name}.parquet")
        # An unused column brings the table to a gigabyte.
        notes = pa.array([np.random.default_rng(part).bytes(64 * len(table))]).buffers()[2]
        padded = keyed.select(["impression", *JOINED]).append_column(
            "notes", pa.Array.from_buffers(pa.binary(64), len(table), [None, notes])
        )
        pq.write_table(padded, folder / f"joined/{name}.parquet")
    by_day = "days/dt={day}"
    layouts: dict[str, dict[str, object]] = {
        "{day} folders": {"path": by_day},
        "one flat folder": {"path": day},
        "Delta": {"path": "delta"},
        "Iceberg": {"path": "iceberg/logs"},
        "a query": {"path": by_day, "sql": "SELECT * FROM logs WHERE shown_at >= :start AND shown_at < :end"},
        "expand": {"path": "requests", "expand": {"shown": "shown", "clicked": "clicks"}},
        "a 1 GB join": {"path": "impressions", "joins": [{"path": f"{folder}/joined", "key": "impression"}]},
        "CSV": {"path": "csv"},
        "JSON lines": {"path": "json"},
        LISTS: {"path": "lists"},
    }
    specs, plain = {}, SPEC.model_dump(exclude_defaults=True)
    for name, logs in layouts.items():
        ids = ["item" if own == ITEM and "expand" in logs else own for own in VALUES]
        located = logs | {"path": f"{folder}/{logs['path']}", "time": "shown_at"}
        features = {
            "categorical": ids,
            "numeric": NUMERIC,
            "multi": {"tags": {}, "viewed": {}} if name == LISTS else {},
        }
        specs[name] = Spec.model_validate(plain | {"logs": located, "features": features})
    plain = specs["{day} folders"].model_dump(exclude_defaults=True)
    return specs | {HISTORY: Spec.model_validate(plain | {"features": plain["features"] | WIDE_HISTORY})}


def _with_lists(table: pa.Table) -> pa.Table:
    """Make each id a URL of 60 characters, and add lists of 5 and of 20 such ids on average."""
    site, rng = "https://shop.example/catalogue/2026/items/by-number/", np.random.default_rng(0)
    urls = {name: pc.binary_join_element_wise(site, table[name], "").combine_chunks() for name in VALUES}
    for name, source, mean in (("tags", "c18", 5), ("viewed", "c22", 20)):
        offsets = np.append(0, np.cumsum(rng.poisson(mean, len(table))))
        urls[name] = pa.ListArray.from_arrays(offsets, urls[source].take(rng.integers(0, len(table), offsets[-1])))
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | urls)


def _as_requests(table: pa.Table) -> pa.Table:
    """Make a request of each ten rows. It has their items, and the first one's other columns."""
    starts, clicked = np.append(np.arange(0, len(table), ITEMS_A_REQUEST), len(table)), table["clicked"].to_numpy()
    items, requests = table[ITEM].combine_chunks(), table.drop_columns([ITEM, "clicked"]).take(starts[:-1])
    clicks = pa.ListArray.from_arrays(np.append(0, np.cumsum(clicked))[starts], items.filter(clicked))
    return requests.append_column("shown", pa.ListArray.from_arrays(starts, items)).append_column("clicks", clicks)
