"""Where tasks run, and where the specs are found."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta

import pytest
from airflow.sdk.exceptions import AirflowFailException, TaskDeferred

import freshrank_airflow
from freshrank.commands import RUNNER, Command
from freshrank.errors import InputError, PermanentError
from freshrank.pipelines import known_pipelines
from freshrank.settings import Settings, load_settings
from freshrank_airflow.executor import place_of
from freshrank_airflow.subprocesses import Subprocess
from freshrank_jobs.local.airflow import LocalAirflow
from tests.dags.contexts import SPEC, context
from tests.waiting import until

DAY = "2020-01-01"


def operators(dag):
    return {task.task_id: type(task).__name__ for task in dag.tasks}


def test_with_pods_no_task_needs_spark_submit_or_a_gpu_worker(dag, tmp_path, monkeypatch):
    monkeypatch.setenv("FRESHRANK_PODS", "ranking/freshrank")
    monkeypatch.setenv("FRESHRANK_TRAIN_HOSTS", "3")
    features = "features: {categorical: [user], counters: {seen: {by: user, windows: [1d]}}, refresh: 1h}"
    timed = SPEC.replace("timezone:", "time: at, timezone:")
    (tmp_path / "shop.yaml").write_text(timed.replace("features: {categorical: [user]}", features))
    retrain, refresh = freshrank_airflow.retraining_dags()
    assert set(operators(retrain).values()) == {"LogsPodOperator", "StageOperator"}
    assert operators(refresh)["snapshot"] == "StageOperator"
    placed = {t.task_id: (t.pool_slots, t.queue, t.executor_config) for t in retrain.tasks if t.pool == "gpu"}
    assert placed == {"train": (3, "default", {})}
    assert operators(freshrank_airflow.experiment_dags()[0]) == {"conclude": "ExperimentPodOperator"}


@pytest.mark.usefixtures("dag")
def test_without_pods_several_hosts_are_sparks(monkeypatch):
    monkeypatch.setenv("FRESHRANK_TRAIN_HOSTS", "2")
    kinds = operators(freshrank_airflow.retraining_dags()[0])
    assert [name for name, kind in kinds.items() if kind == "SparkStageOperator"] == ["extract", "train", "evaluate"]


@pytest.mark.parametrize(
    ("settings", "master", "needs", "hosts", "alone", "attended"),
    [
        ({}, "yarn", (), 1, "subprocess", "warm process"),
        ({}, "yarn", ("spark",), 1, "spark", "spark"),
        ({}, "local[3]", ("spark",), 1, "spark", "spark"),
        ({}, "local[*]", ("spark",), 1, "subprocess", "warm process"),
        ({}, "local[*]", ("gpu",), 2, "spark", "spark"),
        ({"train_workers": 2}, "local[*]", ("gpu",), 1, "subprocess", "subprocess"),
        ({"pods": "ranking/freshrank"}, "yarn", ("spark",), 1, "pods", "pods"),
    ],
)
def test_where_a_command_runs(monkeypatch, settings, master, needs, hosts, alone, attended):
    monkeypatch.setenv("AIRFLOW_CONN_FRESHRANK_SPARK", json.dumps({"conn_type": "spark", "host": master}))
    command = Command(RUNNER, [], "pod", needs, hosts)
    assert place_of(Settings(**settings), command) == alone
    monkeypatch.setattr(Subprocess, "warm", object())
    assert place_of(Settings(**settings), command) == attended


def test_training_leaves_the_warm_process_on_a_machine_with_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(Subprocess, "warm", object())
    monkeypatch.setenv("PATH", str(tmp_path))
    training = Command(RUNNER, [], "train", ("gpu",))
    assert place_of(Settings(), training) == "warm process"
    (tmp_path / "nvidia-smi").touch(0o755)
    assert place_of(Settings(), training) == "subprocess"


def test_the_warm_process_goes_on_after_a_failure_and_its_death_is_told(dag, tmp_path):
    warm, housekeeping = Subprocess(RUNNER), ["housekeeping", str(tmp_path / "shop.yaml"), "--job=housekeeping"]
    failure = warm.send(["extract", str(tmp_path / "shop.yaml"), f"--day={DAY}"]).wait(print)
    assert failure.exit_code == InputError.exit_code
    assert f"no logs for {DAY}" in failure.cause
    assert warm.send(housekeeping).wait(print).exit_code == 0
    warm._process.kill()
    assert warm.send(housekeeping).wait(print).exit_code == -signal.SIGKILL


@pytest.mark.usefixtures("dag")
def test_the_kubernetes_executor_takes_the_pod_override(monkeypatch):
    from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator

    gpu = {"name": "base", "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    pod = {"spec": {"containers": [gpu], "nodeSelector": {"pool": "gpus"}}}
    monkeypatch.setenv("FRESHRANK_TRAIN_EXECUTOR_CONFIG", json.dumps({"pod_override": pod}))
    taken = PodGenerator.from_obj(freshrank_airflow.retraining_dags()[0].get_task("train").executor_config)
    assert taken.spec.node_selector == {"pool": "gpus"}
    assert taken.spec.containers[0].resources.limits == {"nvidia.com/gpu": "1"}


@pytest.mark.parametrize("name", ["TRAIN_EXECUTOR_CONFIG", "TRAIN_SPARK_CONF", "PODS"])
def test_a_malformed_setting_is_named(name, monkeypatch):
    monkeypatch.setenv(f"FRESHRANK_{name}", "yes please")
    with pytest.raises(InputError, match=f"^FRESHRANK_{name}"):
        load_settings()


@pytest.mark.usefixtures("dag")
@pytest.mark.parametrize("factory", freshrank_airflow.__all__)
def test_a_folder_that_is_not_mounted_is_an_error(factory, tmp_path):
    (tmp_path / "empty").mkdir()
    for folder in ("empty", "absent"):
        with pytest.raises(InputError, match=f"no spec in .*{folder}.* mounted"):
            getattr(freshrank_airflow, factory)(tmp_path / folder)


def test_a_process_that_sees_no_spec_knows_those_of_the_last_task(dag, tmp_path):
    blind = Settings(home=tmp_path, pipelines=tmp_path / "not mounted")
    assert known_pipelines(blind) == ([], [])
    (tmp_path / "broken.yaml").write_text("name: [")
    task = freshrank_airflow.housekeeping_dag().get_task("shop")
    task._pre_execute_hook({"task": task})
    task.execute(context())
    (found,), (problem,) = known_pipelines(blind)
    assert found.spec == dag.get_task("wait").pipeline.spec
    assert "broken.yaml" in problem


@pytest.mark.parametrize(
    ("connection", "refusal"),
    [
        ({"conn_type": "spark_connect", "host": "spark"}, "Spark Connect is not supported"),
        ({"host": "sc://spark"}, "Spark Connect is not supported"),
        ({"host": "spark://master", "extra": {"deploy-mode": "cluster"}}, "only on Kubernetes and YARN"),
        ({"host": "yarn", "extra": {"deploy-mode": "cluster"}}, "cannot reach SQLite"),
    ],
)
def test_a_spark_that_cannot_work_is_refused_by_name(dag, tmp_path, monkeypatch, connection, refusal):
    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", json.dumps({"conn_type": "spark"} | connection))
    (tmp_path / "logs").mkdir()
    (tmp_path / f"logs/{DAY}.csv").write_text("x")
    with pytest.raises(AirflowFailException, match=refusal):
        dag.get_task("extract").execute(context(day=DAY))


def test_check_refuses_the_spark_submit_of_spark_4_0(dag, tmp_path, monkeypatch):
    from freshrank_airflow.check import checks_of_airflow

    monkeypatch.setenv("AIRFLOW_CONN_CLUSTER", json.dumps({"conn_type": "spark", "host": "yarn"}))
    trial = checks_of_airflow(dag.get_task("wait").pipeline)["connection"]
    monkeypatch.setenv("PATH", f"{tmp_path}:{sys.prefix}/bin:{os.environ['PATH']}")
    assert "submits to yarn, with Spark 4." in trial()
    (tmp_path / "spark-submit").write_text("#!/bin/sh\necho '   /___/ .__/   version 4.0.1-amzn-0' >&2\n")
    (tmp_path / "spark-submit").chmod(0o755)
    with pytest.raises(PermanentError, match=r"Spark 4\.0\.1 is not supported"):
        trial()


def test_the_triggerer_waits_for_the_logs_and_the_task_looks_only_ten_times_a_window(dag, tmp_path):
    with pytest.raises(TaskDeferred) as deferred:
        dag.get_task("wait").execute(context(None, datetime.now(UTC), day=DAY))
    _, given = deferred.value.trigger.serialize()
    assert given["until"] - time.time() == pytest.approx(12 * 60, abs=60)

    async def wakes_only_once_they_land():
        event = asyncio.ensure_future(anext(type(deferred.value.trigger)(**given | {"interval": 0.01}).run()))
        await asyncio.sleep(0.3)
        assert not event.done()
        (tmp_path / f"logs/{DAY}.csv").mkdir(parents=True)
        for name in ("part", "_SUCCESS"):
            (tmp_path / f"logs/{DAY}.csv" / name).write_text("x")
        return (await asyncio.wait_for(event, 60)).payload

    dag.get_task("wait").look(context(day=DAY), asyncio.run(wakes_only_once_they_land()))


def test_the_task_wakes_when_the_logs_become_late(dag):
    with pytest.raises(TaskDeferred) as deferred:
        dag.get_task("wait").execute(context(None, datetime.now(UTC) - timedelta(minutes=22), "scheduled", day=DAY))
    assert deferred.value.trigger.until - time.time() == pytest.approx(2 * 60, abs=60)


def test_the_embedded_airflow_refuses_pods(tmp_path):
    with pytest.raises(InputError, match="FRESHRANK_PODS asks for pods"):
        LocalAirflow(Settings(home=tmp_path, pods="ranking/freshrank"), tmp_path)


SLOW_TO_RESTORE = """
import pathlib, sys, time
from freshrank.startup import RESTORING_SECONDS, exit_with_parent, unwind_when_stopped
unwind_when_stopped()
exit_with_parent(RESTORING_SECONDS)
folder = pathlib.Path(sys.argv[1]).parent
try:
    (folder / "begun").touch()
    time.sleep(300)
except KeyboardInterrupt:
    (folder / "restoring").touch()
    time.sleep(2)
    (folder / "restored").touch()
"""
TASK = """
import signal, sys
from freshrank_airflow.subprocesses import Subprocess
process = Subprocess("slow_to_restore", sys.argv[1:], changes_servers=True)
signal.signal(signal.SIGTERM, lambda *_: process.stop())
process.wait(print)
"""


def test_a_release_puts_the_servers_back_though_airflow_kills_the_tasks_process_group(tmp_path):
    (tmp_path / "slow_to_restore.py").write_text(SLOW_TO_RESTORE)
    command = [sys.executable, "-c", TASK, tmp_path / "spec"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with subprocess.Popen(command, env=environment, start_new_session=True) as task:
        until((tmp_path / "begun").exists, 60, pause=0.05)
        os.killpg(task.pid, signal.SIGTERM)
        until((tmp_path / "restoring").exists, 60, pause=0.05)
        os.killpg(task.pid, signal.SIGKILL)
    assert until((tmp_path / "restored").exists, 60, pause=0.1)
