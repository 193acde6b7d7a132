"""The DAG under a real scheduler, with every part of it on another service."""

import json
import re

import httpx
import pytest
from sqlalchemy import create_engine, text

from freshrank_jobs.cli.demo import HISTORY
from freshrank_jobs.local.airflow import Scheduler
from tests.cluster import outside
from tests.cluster.servers import MASTER, POSTGRES
from tests.terminal import Terminal
from tests.waiting import DISTANT_CRON, until

pytestmark = pytest.mark.cluster
DAYS, DAG = ["2026-01-01", "2026-01-02"], "/dags/retrain_feed"
HOUSEKEEPING = "/dags/freshrank_housekeeping"


def ask(database, query):
    with create_engine(f"{POSTGRES}/{database}").connect() as connection:
        return connection.execute(text(query)).all()


def errors_in(home):
    logs = [*home.glob("airflow/logs/dag_id=*/**/*.log"), home / "logs/scheduler.log"]
    lines = (line for log in logs for line in log.read_text(errors="replace").splitlines())
    return "\n".join(line[:600] for line in lines if re.search(r'"level":"error"|\[error ', line))


@pytest.fixture
def freshrank(hdfs, postgres, mlflow_server, spark_conf, tmp_path):
    (tmp_path / "airflow").mkdir()
    (tmp_path / "airflow/airflow.cfg").write_text(f"[database]\nsql_alchemy_conn = {POSTGRES}/airflow\n")
    terminal = Terminal(tmp_path)
    terminal.environment |= {
        "AIRFLOW_CONN_FRESHRANK_SPARK": json.dumps({"conn_type": "spark", "host": MASTER}),
        "AIRFLOW_CONN_NAMENODE": "webhdfs://root@127.0.0.1:9870",
        "FRESHRANK_WEBHDFS_CONN_ID": "namenode",
        "FRESHRANK_BULK_STORAGE": f"{hdfs}/freshrank",
        "FRESHRANK_DATABASE_URL": postgres,
        "FRESHRANK_MLFLOW_URI": mlflow_server,
        "FRESHRANK_TRAIN_WORKERS": "2",
        "SPARK_CONF_DIR": str(spark_conf),
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    yield terminal
    terminal("down")


def test_two_days_go_from_hdfs_to_a_served_prediction(freshrank, servers, hdfs, tmp_path):
    spec = tmp_path / "feed/pipeline.yaml"
    freshrank("simulate", spec.parent, "--day", DAYS[0], "--to", DAYS[1], "--rows=30000")
    for marker in spec.parent.rglob("_SUCCESS"):
        marker.unlink()
    outside.put_folder(spec.parent, f"{hdfs}/feed")
    content = re.sub(r"path: ([\w/={}.]*[\w}])", rf'path: "{hdfs}/feed/\1"', spec.read_text())
    schedule = f"schedule: {{window: 10m, cron: '{DISTANT_CRON}'}}\n"
    (spec := tmp_path / "feed.yaml").write_text(content + HISTORY + schedule)
    applications = len(servers.spark_state()["completedapps"])

    printed = freshrank("up", spec).stdout
    api = Scheduler("http://127.0.0.1:8080", re.search(r"password (\S+)\)", printed)[1]).call
    until(lambda: api("GET", DAG))
    api("PATCH", DAG, {"is_paused": False})
    outside.put(f"{hdfs}/feed/logs/dt={DAYS[1]}/_SUCCESS", b"")
    for day in DAYS:
        api("POST", f"{DAG}/dagRuns", {"dag_run_id": day, "logical_date": None, "conf": {"day": day}})
    waiting = f"{DAG}/dagRuns/{DAYS[0]}/taskInstances/wait"
    until(lambda: api("GET", waiting)["state"] == "deferred")
    assert "Poking for file" in str(api("GET", f"{waiting}/logs/1"))
    outside.put(f"{hdfs}/feed/logs/dt={DAYS[0]}/_SUCCESS", b"")
    api(
        "POST",
        f"{DAG}/clearTaskInstances",
        {"dry_run": False, "only_failed": False, "dag_run_id": DAYS[0], "task_ids": ["wait"]},
    )

    def ended():
        failed = ask("airflow", "SELECT dag_id, task_id FROM task_instance WHERE state IN ('up_for_retry', 'failed')")
        assert not failed, errors_in(tmp_path)
        return ask("airflow", "SELECT state FROM dag_run WHERE dag_id = 'retrain_feed'") == [("success",)] * 2

    until(lambda: api("GET", HOUSEKEEPING))
    api("POST", f"{HOUSEKEEPING}/dagRuns", {"dag_run_id": "meanwhile", "logical_date": None})
    until(ended, 900, pause=2)
    assert api("GET", f"{HOUSEKEEPING}/dagRuns/meanwhile")["state"] == "success"
    status = freshrank.status(spec)
    print(*(f"{run['day']}: AUC {run['auc']:.4f}, {run['seconds']}" for run in status["runs"]), sep="\n")
    assert [(run["outcome"], run["rows"]["read"]) for run in status["runs"]] == [
        ("promoted", 30_000),
        ("promoted", 60_000),
    ]
    assert ask("airflow", "SELECT pool, pool_slots FROM task_instance WHERE task_id = 'train'") == [("gpu", 2)] * 2
    assert ask("mlflow", "SELECT value FROM params WHERE key = 'trained_on.workers' AND value != '1'") == [("2",)] * 2
    assert ask("mlflow", "SELECT alias, version FROM registered_model_aliases WHERE name = 'feed'") == [("champion", 2)]
    assert len(servers.spark_state()["completedapps"]) == applications + 2
    stored = [name.rpartition("/")[2] for name in outside.names(f"{hdfs}/freshrank/feed")]
    assert [stored.count(name) for name in ("manifest.json", "table.npy", "saved_model.pb")] == [2, 2, 2]
    assert not [
        path for path in (tmp_path / "storage").rglob("*.*") if path.suffix in (".gz", ".npy", ".pb", ".parquet")
    ]

    model = "http://127.0.0.1:8501/v1/models/feed"
    inputs = httpx.get(f"{model}/metadata", trust_env=False).json()["metadata"]["signature_def"]["signature_def"]
    row = {
        name: "1" if kind["dtype"] == "DT_STRING" else 1 for name, kind in inputs["serving_default"]["inputs"].items()
    }
    reply = httpx.post(f"{model}/versions/2:predict", json={"instances": [row]}, trust_env=False, timeout=60)
    assert 0 < reply.json()["predictions"][0]["click"] < 1
