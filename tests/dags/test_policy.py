"""The rules for every DAG, checked on the folder as Airflow loads it."""

import json
import subprocess
import sys

import pytest

from freshrank.settings import GPU_POOL, Settings, shipped
from freshrank_jobs.local.airflow import LocalAirflow

PROBE = """
import json, sys
from airflow import plugins_manager
from airflow.dag_processing.dagbag import DagBag
bag = DagBag(sys.argv[1])
print(json.dumps({
    "notes": {name: dag.doc_md or "" for name, dag in bag.dags.items()},
    "deadlines": [name for name, dag in bag.dags.items() if dag.deadline and dag.on_failure_callback],
    "tasks": [
        {"dag": name, "id": task.task_id, "timeout": bool(task.execution_timeout), "retries": task.retries,
         "pool": task.pool, "alerts": [callback.__module__ for callback in task.on_failure_callback]}
        for name, dag in bag.dags.items() for task in dag.tasks
    ],
    "errors": [bag.import_errors, plugins_manager.get_import_errors()],
    "plugins": [plugin["name"] for plugin in plugins_manager.get_plugin_info()],
    "heavy": [name for name in ("tensorflow", "pyspark", "mlflow", "freshrank_jobs") if name in sys.modules],
}))
"""
SPECS = ("avazu", "criteo", "late_clicks", "movietweetings", "open_bandit")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    environment = LocalAirflow(Settings(home=tmp_path_factory.mktemp("home")), shipped("include/pipelines")).environment
    environment["AIRFLOW__CORE__PLUGINS_FOLDER"] = str(shipped("plugins"))
    output = subprocess.check_output([sys.executable, "-c", PROBE, shipped("dags")], env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def test_it_parses_with_one_plugin_and_without_the_frameworks(folder):
    assert (folder["errors"], folder["plugins"], folder["heavy"]) == ([{}, {}], ["freshrank"], [])
    per_spec = [f"{kind}_{name}" for kind in ("experiment", "override", "retrain") for name in SPECS]
    assert set(folder["notes"]) == {"freshrank_housekeeping", *per_spec}


def test_every_task_has_a_timeout_an_alert_and_a_pool_that_is_made(folder):
    assert len(folder["tasks"]) == 16 * len(SPECS)
    for task in folder["tasks"]:
        assert task["timeout"], task
        assert task["alerts"] == ["freshrank_airflow.failures"], task
        assert task["pool"] in ("default_pool", GPU_POOL), task


def test_only_the_override_is_never_retried(folder):
    assert {task["id"] for task in folder["tasks"] if not task["retries"]} == {"override"}


def test_every_dag_says_what_to_do_when_it_is_red_and_each_retraining_has_a_deadline(folder):
    assert all("red" in notes.replace(",", " ").split() for notes in folder["notes"].values())
    assert sorted(folder["deadlines"]) == [f"retrain_{name}" for name in SPECS]
