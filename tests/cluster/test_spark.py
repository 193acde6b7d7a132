"""Extraction on a standalone master with two workers."""

import gzip
import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from pyspark.sql import SparkSession

from freshrank.errors import FreshrankError, PermanentError
from freshrank.lifecycle.plan import DatasetVersion
from freshrank.settings import Settings
from freshrank.state.journal import Journal
from freshrank_jobs.context import Context
from freshrank_jobs.extract import scan as writing
from freshrank_jobs.stages.runner import run_stage
from tests.builders import DAY, make_spec, manifests_of
from tests.cluster import outside
from tests.cluster.servers import MASTER
from tests.stock_reader import read_rows
from tests.waiting import command_of, until

pytestmark = pytest.mark.cluster
ROWS = 4000


@pytest.fixture(scope="module")
def driver(servers, spark_conf):
    eager = {"spark.speculation": "true", "spark.speculation.task.duration.threshold": "8s"}
    eager |= {"spark.eventLog.enabled": "true", "spark.eventLog.dir": str(spark_conf)}
    eager |= {"spark.eventLog.rolling.enabled": "false", "spark.eventLog.compress": "false"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (
            ("SPARK_CONF_DIR", spark_conf),
            ("PYSPARK_PYTHON", sys.executable),
            ("SPARK_LOCAL_IP", "127.0.0.1"),
        ):
            patch.setenv(name, str(value))
        patch.setattr(writing, "SHARD_VALUES", ROWS // 10)
        with SparkSession.builder.master(MASTER).config(map=eager).getOrCreate() as spark:
            until(lambda: servers.spark_state()["coresused"] == 2)
            yield spark


def deliver(url, home, suffix="parquet"):
    """Each row has its own number. Logs and records are both at the URL."""
    for part, n in enumerate(np.array_split(np.arange(ROWS), 2)):
        rows, content = pa.table({"n": n, "user": n % 7, "clicked": n % 2}), io.BytesIO()
        (pq.write_table if suffix == "parquet" else pyarrow.csv.write_csv)(rows, content)
        packed = gzip.compress(content.getvalue()) if suffix.endswith("gz") else content.getvalue()
        outside.put(f"{url}/dt={DAY}/part {part}%.{suffix}", packed)
    spec = make_spec(logs={"path": f"{url}/dt={{day}}"}, features={"categorical": ["user"], "numeric": ["n"]})
    return Context(Settings(home=home, bulk_storage=f"{url}/bulk"), spec, DAY)


def assert_each_row_once(context, window):
    (manifest,) = manifests_of(context.workspace, window)
    for part in manifest.slices:
        part.verify(context.workspace.records)
    copies = []
    for number, url in enumerate(shards_written(context)):
        copies.append(context.settings.home / str(number))
        copies[-1].write_bytes(outside.get(url))
    assert sorted(row["numbers"][0] for row in read_rows(*copies)) == list(range(ROWS))
    assert manifest.kept == ROWS


def shards_written(context):
    found = outside.names(context.settings.bulk_storage)
    return [url for url in found if url.endswith(".tfrecord.gz") and "/.attempt-" not in url]


def events(spark_conf, kind):
    (log,) = spark_conf.glob("app-*")
    return [event for event in map(json.loads, log.read_text().splitlines()[:-1]) if event["Event"].endswith(kind)]


def in_mid_write(context, act):
    with ThreadPoolExecutor(1) as pool:
        extraction = pool.submit(run_stage, "extract", context)
        until(lambda: extraction.done() or shards_written(context), pause=0.05)
        assert not extraction.done(), extraction.result()
        act()
        return extraction.result()


def test_parquet_and_compressed_csv_on_s3(driver, s3, tmp_path):
    for suffix in ("parquet", "csv.gz"):
        context = deliver(f"{s3}/{suffix}", tmp_path / suffix, suffix)
        assert_each_row_once(context, run_stage("extract", context))


@pytest.mark.faults
def test_a_frozen_task_is_run_again_elsewhere_and_adds_no_rows(driver, servers, spark_conf, hdfs, tmp_path):
    context, before = deliver(f"{hdfs}/frozen", tmp_path), len(events(spark_conf, "TaskEnd"))
    pythons = []

    def freeze():
        pythons.extend(p for p in servers.running["worker3"].family() if "pyspark.daemon" in " ".join(command_of(p)))
        for process in pythons:
            process.suspend()

    try:
        window = in_mid_write(context, freeze)
    finally:
        for process in filter(lambda process: process.is_running(), pythons):
            process.resume()
    assert any(task["Task Info"]["Speculative"] for task in events(spark_conf, "TaskEnd")[before:])
    assert_each_row_once(context, window)


@pytest.mark.faults
def test_a_driver_whose_task_was_given_up_publishes_nothing(driver, hdfs, tmp_path):
    context = deliver(f"{hdfs}/orphan", tmp_path)

    def begin():
        return Journal(context.workspace).begin(DAY, "extract", owner="one Airflow run")

    with pytest.raises(FreshrankError, match="given up while it ran"):
        in_mid_write(replace(context, attempt=begin()), begin)
    assert not [*context.workspace.blobs.find("records/*/*"), *context.workspace.documents.names(DatasetVersion)]


def test_executors_without_the_package_are_named(driver, hdfs, tmp_path, monkeypatch):
    monkeypatch.setattr(driver.sparkContext, "pythonExec", "/no/such/python")
    with pytest.raises(
        PermanentError, match=r"executors cannot run freshrank: .*/no/such/python.*spark\.pyspark\.python"
    ):
        run_stage("extract", deliver(f"{hdfs}/bare", tmp_path))


@pytest.mark.faults
def test_a_killed_worker_loses_no_rows_and_adds_none(driver, servers, spark_conf, hdfs, tmp_path):
    context, before = deliver(f"{hdfs}/killed", tmp_path), events(spark_conf, "ExecutorRemoved")
    window = in_mid_write(context, lambda: servers.kill("worker3"))
    servers.start("worker3")
    assert len(events(spark_conf, "ExecutorRemoved")) == len(before) + 1
    assert_each_row_once(context, window)
