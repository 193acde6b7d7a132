"""Tables that Spark wrote, tables in a Hive metastore, and tables on a server."""

import json
import os
import subprocess
import sys

import pytest
from pyarrow import fs

from freshrank.logs.source import Source
from freshrank.spec.logs import Logs
from freshrank.storage.location import Remote
from tests.builders import DAY, make_spec
from tests.cluster.servers import AZURE_KEY, JARS, SPARK_DEFAULTS
from tests.jobs.extracting import SIMPLE, previewed
from tests.tables import Delta, Iceberg, rows

pytestmark = pytest.mark.cluster
IN_SPARK = """
import json, sys
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank_jobs.spark import local_session
from freshrank_jobs.onboarding.preview import Preview

spark, spec = local_session(Settings(), 0), Spec.model_validate_json(sys.argv[1])
for statement in sys.argv[2].split(";"):
    spark.sql(statement)
preview = Preview.of(spec, sys.argv[3], lambda: spark)
own = [row.asDict() for row in spark.sql("SELECT user, n, clicked AS click FROM feed").collect()]
print(json.dumps([own, list(preview.first_rows(1000))]))
"""
STATEMENTS = f"""
CREATE TABLE feed USING delta PARTITIONED BY (dt)
  TBLPROPERTIES ('delta.enableDeletionVectors' = true, 'delta.columnMapping.mode' = 'name')
  AS SELECT concat('u', id % 7) AS who, id AS n, id % 2 AS clicked, timestamp'{DAY} 12:00' AS at, '{DAY}' AS dt
  FROM range(0, 70, 1, 1);
ALTER TABLE feed RENAME COLUMN who TO user;
DELETE FROM feed WHERE user = 'u3';
CREATE TABLE in_orc USING orc AS SELECT * FROM feed
"""


@pytest.mark.usefixtures("servers")
def test_a_delta_table_with_deletion_vectors_is_read_as_spark_reads_it_by_path_and_through_a_metastore(tmp_path):
    conf = SPARK_DEFAULTS | {
        "spark.driver.extraClassPath": ":".join(map(str, JARS.glob("delta-*"))),
        "spark.sql.catalogImplementation": "hive",
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.databricks.delta.snapshotPartitions": 1,
    }
    (tmp_path / "spark-defaults.conf").write_text("".join(f"{key} {value}\n" for key, value in conf.items()))
    spec = make_spec(logs={"sql": "SELECT * FROM feed WHERE dt = :day", "time": "at"}, **SIMPLE)
    command = [sys.executable, "-c", IN_SPARK, spec.model_dump_json(exclude_defaults=True), STATEMENTS, DAY]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | {"SPARK_CONF_DIR": str(tmp_path)})
    own, queried = json.loads(printed.splitlines()[-1])
    assert (len(own), queried) == (60, own)
    assert list(tmp_path.rglob("deletion_vector*"))
    assert (tmp_path / "metastore_db").exists()
    for path in ("feed", "feed/dt={day}", "in_orc"):
        assert previewed(logs={"path": f"{tmp_path}/spark-warehouse/{path}", "time": "at"}, **SIMPLE) == (own, {})


@pytest.fixture(scope="session")
def clouds(servers):
    servers.start_clouds()
    own = {
        f"{name}_storage_{key}": value
        for name in ("blob", "dfs")
        for key, value in (("authority", "127.0.0.1:10000"), ("scheme", "http"))
    }
    fs.AzureFileSystem("tests", account_key=AZURE_KEY, **own).create_dir("logs")


@pytest.fixture(scope="session")
def gs(clouds):
    return "gs://logs"


@pytest.fixture(scope="session")
def abfss(clouds):
    return "abfss://logs@tests.dfs.core.windows.net"


@pytest.mark.parametrize(
    "server", ["hdfs", "s3", *(pytest.param(name, marks=pytest.mark.clouds) for name in ("gs", "abfss"))]
)
@pytest.mark.parametrize("kind", [Delta, Iceberg, None])
def test_a_table_or_a_folder_is_read_from_a_server(request, tmp_path, server, kind):
    url = f"{request.getfixturevalue(server)}/{tmp_path.name}"
    table = Iceberg(tmp_path, True, url) if kind is Iceberg else Delta(tmp_path, True)
    table.append(rows(DAY, range(7)))
    if kind:
        table.delete("n > 1")
    for file in (file for file in tmp_path.rglob("*") if file.is_file() and (kind or file.suffix == ".parquet")):
        (Remote.parse(url) / str(file.relative_to(tmp_path))).upload(file)
    logs = {"path": table.path.replace(str(tmp_path), url) + "/dt={day}"}
    assert Source(Logs(**logs)).periods() == [DAY]
    assert [row["n"] for row in previewed(logs=logs, **SIMPLE)[0]] == list(range(2 if kind else 7))
