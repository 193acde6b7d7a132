"""Pods that fail, each under the DAG's own operator and trigger. Only the scheduler is left out, to save time."""

import json
import re
import sys

import pytest

from freshrank import __version__
from tests.kubernetes.deployment import DAYS

pytestmark = pytest.mark.kubernetes
ONE_TASK = """
import asyncio, json, sys, types
from pathlib import Path
import freshrank.pipelines, freshrank_airflow
from airflow.sdk.exceptions import TaskDeferred
name, version, params = sys.argv[1:]
freshrank.pipelines.__version__ = version
task = freshrank_airflow.retraining_dags("mishaps")[0].get_task(name)
run = types.SimpleNamespace(run_id="mishap", run_type="manual", start_date=None)
ti = types.SimpleNamespace(dag_id=task.dag_id, run_id="mishap", task_id=name, xcom_pull=lambda task_ids, key: "")
context = {"params": json.loads(params), "dag_run": run, "ti": ti}

async def ending(trigger):
    try:
        return await trigger.follow(print)
    finally:
        await trigger.cleanup()

try:
    task.execute(context)
except TaskDeferred as deferred:
    try:
        task.resume(context, asyncio.run(ending(deferred.trigger)).model_dump(), **deferred.kwargs)
    except Exception as error:
        print(f"{type(error).__name__}: {error}")
"""


def failure_of(installed, stage, version=__version__, python="python", **params):
    (installed.bundle / "mishaps").mkdir(exist_ok=True)
    (installed.bundle / "mishaps/spec.yaml").write_text(
        installed.spec.read_text().replace("name: feed", "name: other_1")
    )
    said = installed.in_airflow(python, "-c", ONE_TASK, stage, version, json.dumps({"day": DAYS[0]} | params))
    return said.splitlines()[-1]


def test_bad_input_is_not_retried_with_the_locks_newer_provider_either(installed):
    said = failure_of(installed, "wait", python=sys.executable, day="2025-01-01", attended=True)
    assert said.startswith("AirflowFailException: There are no logs for 2025-01-01")


def test_another_version_is_refused_by_name(installed):
    said = failure_of(installed, "wait", "9.0.0")
    assert said.startswith(
        f"AirflowFailException: Airflow has freshrank 9.0.0, and this image has freshrank {__version__}"
    )


def test_a_kill_for_memory_says_so(installed):
    installed.upgrade_chart(
        "stages.extract.resources.limits.memory=32Mi", "stages.extract.resources.requests.memory=32Mi"
    )
    said = failure_of(installed, "extract")
    installed.upgrade_chart()
    assert re.match(
        r"AirflowException: The pod .* ran out of memory at its limit of 32Mi.* stages.extract.resources", said
    )
