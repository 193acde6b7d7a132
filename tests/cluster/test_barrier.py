"""Training hosts as barrier tasks of the standalone Spark, started by the DAG's own operator."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from freshrank.pipelines import Pipeline
from freshrank.settings import load_settings
from freshrank.state.runs import Training
from freshrank_jobs.simulate.reference import NUMERIC, VALUES, Reference
from tests.builders import DAY, make_spec
from tests.cluster.runs import planned
from tests.cluster.servers import MASTER
from tests.dags.contexts import context
from tests.waiting import command_of, until

pytestmark = pytest.mark.cluster
SPEC = make_spec(
    features={"categorical": list(VALUES)[:12], "numeric": NUMERIC[:3]},
    model={"embedding_dim": 8, "hidden": [32, 16]},
    train={"batch_size": 128, "epochs": 1},
    holdout={"fraction": 0.2},
)


@pytest.fixture
def task(s3, postgres, spark_conf, tmp_path, monkeypatch):
    from freshrank_airflow.factories import retraining_dag

    variables = {
        "AIRFLOW_CONN_FRESHRANK_SPARK": json.dumps({"conn_type": "spark", "host": MASTER}),
        "FRESHRANK_BULK_STORAGE": f"{s3}/{tmp_path.name}",
        "FRESHRANK_CACHE_SIZE": "700000",
        "FRESHRANK_CHECKPOINT_SECONDS": "0",
        "FRESHRANK_DATABASE_URL": postgres,
        "FRESHRANK_TRAIN_HOSTS": "2",
        "FRESHRANK_TRAIN_SPARK_CONF": json.dumps({"spark.executor.memory": "600m"}),
        "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}",
        "SPARK_CONF_DIR": str(spark_conf),
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (rows,) = Reference(0, 100_000).day(0, DAY)
    spec = SPEC.model_copy(update={"name": tmp_path.name[5:20]})
    run = planned(load_settings(), spec, rows.append_column("_label_click", rows["clicked"].cast("int8")), 20).run()
    (tmp_path / "spec.yaml").write_text(spec.model_dump_json(exclude_unset=True))
    operator = retraining_dag(Pipeline(tmp_path / "spec.yaml", spec, load_settings())).get_task("train")
    told = context(day=DAY) | {"ti": SimpleNamespace(xcom_pull=lambda task_ids, key: run.name)}
    return SimpleNamespace(run=run, execute=lambda: operator.execute(told))


def executors():
    """Find the Spark executors that have started a training worker."""
    workers = (each for each in psutil.Process().children(True) if "freshrank_jobs.training.worker" in command_of(each))
    return list({next(parent for parent in worker.parents() if parent.name() == "java") for worker in workers})


def test_two_barrier_tasks_train_one_model(task, servers):
    with ThreadPoolExecutor(1) as pool:
        attempt = pool.submit(task.execute)
        until(lambda: attempt.done() or task.run.partial_checkpoints(), pause=0.1)
        assert len(executors()) == 2
        assert attempt.result() == task.run.name
    assert task.run.require(Training).workers == 2
    assert task.run.require(Training).rows == 80_000
    assert task.run.export.exists()
    (application,) = (
        each for each in servers.spark_state()["completedapps"] if task.run.workspace.name in each["name"]
    )
    assert application["memoryperexecutor"] == 600


@pytest.mark.faults
def test_after_a_lost_executor_the_training_goes_on_from_its_checkpoint(task, spark_conf):
    from airflow.sdk.exceptions import AirflowException

    with ThreadPoolExecutor(1) as pool:
        attempt = pool.submit(task.execute)
        until(lambda: attempt.done() or task.run.partial_checkpoints(), pause=0.05)
        executors()[0].kill()
        if isinstance(attempt.exception(), AirflowException):  # The first task may notice before Spark does.
            task.execute()
    assert task.run.require(Training).rows == 80_000
    assert any("Going on after pass" in log.read_text() for log in spark_conf.rglob("stderr"))
