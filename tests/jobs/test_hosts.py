"""`train` and `evaluate` on two hosts, which are threads that stand in for an Indexed Job's pods, or Spark's tasks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from freshrank.errors import FreshrankError, InputError
from freshrank.evaluation.results import CANDIDATE, Evaluation
from freshrank.lifecycle.versions import Lineage
from freshrank.settings import Settings
from freshrank.state.journal import Journal
from freshrank.state.runs import Run, Training
from freshrank_jobs.context import Context
from freshrank_jobs.stages.evaluate import evaluate
from freshrank_jobs.stages.train import train
from freshrank_jobs.training.hosts import follow_first_pod
from tests.builders import DAY, make_spec, manifests_of, plan_for, publish_day, shop_rows
from tests.waiting import command_of, until

# In a process of its own, since the stage stops its Spark session.
ON_SPARK = """
import sys
from pyspark.sql import SparkSession
from freshrank.settings import Settings
from freshrank_jobs.context import Context
from freshrank_jobs.stages import evaluate
from tests.builders import DAY, make_spec

SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
evaluate.ROWS_FOR_WORKERS = 1
evaluate.evaluate(Context(Settings(home=sys.argv[1], train_hosts=2), make_spec(), DAY, sys.argv[2], engine="spark"))
"""


def planned(home):
    context = Context(Settings(home=home, train_hosts=2), make_spec(holdout={"fraction": 0.4}), DAY)
    dataset = publish_day(context.workspace, context.spec, DAY, shop_rows(4000), slices=8)
    plan = plan_for(context.spec, manifests_of(context.workspace, dataset), Lineage())
    Run(context.workspace, plan.run_name).put(plan)
    return replace(context, source=plan.run_name)


def in_pod(context, stage):
    return replace(context, engine="indexed-job", attempt=Journal(context.workspace).begin(DAY, stage, context.source))


def taken(context):
    """Return the candidate's metrics, and forget that the run was evaluated."""
    scores = context.run().require(Evaluation).main[CANDIDATE].model_dump(exclude={"gap_errors"})
    context.workspace.documents.delete(Evaluation, context.source)
    return scores


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives a run, and what one process makes of its holdout."""
    context = planned(tmp_path_factory.mktemp("home"))
    train(replace(context, settings=Settings(home=context.settings.home), is_backtest=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("freshrank_jobs.stages.evaluate.ROWS_FOR_WORKERS", 1)
        evaluate(context)  # Without an engine, it waits for no other host.
        yield context, taken(context)


@pytest.mark.slow
def test_two_pods_evaluate_as_one_process_does(trained, caplog):
    caplog.set_level("INFO", "freshrank")
    context = in_pod(trained[0], "evaluate")
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(follow_first_pod, context, 1)
        evaluate(context)
        second.result(60)
    assert "as host 1" in caplog.text
    assert taken(context) == pytest.approx(trained[1], rel=1e-5, nan_ok=True)


@pytest.mark.faults
def test_two_barrier_tasks_evaluate_as_one_process_does(trained):
    context, environment = trained[0], os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    command = [sys.executable, "-c", ON_SPARK, context.settings.home, context.source]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "as host 1" in done.stderr
    assert taken(context) == pytest.approx(trained[1], rel=1e-5, nan_ok=True)


def test_the_other_pods_end_when_the_first_has_evaluated_a_small_holdout_alone(trained, monkeypatch):
    monkeypatch.setattr("freshrank_jobs.stages.evaluate.ROWS_FOR_WORKERS", 10**6)
    context = in_pod(trained[0], "evaluate")
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(follow_first_pod, context, 1)
        published = evaluate(context)
        assert not second.done()
        Journal(context.workspace).succeed(context.attempt, published, 0)
        second.result(60)
    assert taken(context) == pytest.approx(trained[1], nan_ok=True)


@pytest.mark.faults
def test_a_host_that_leaves_is_missed_and_the_retry_trains_on_both(tmp_path):
    def worker_of_second_host():
        commands = ((child, command_of(child)) for child in psutil.Process().children())
        return next(
            (child for child, command in commands if "training.worker" in str(command) and "1" in command), None
        )

    context = in_pod(planned(tmp_path), "train")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.submit(train, context), pool.submit(follow_first_pod, context, 1)
        until(worker_of_second_host, pause=0.1)
        worker_of_second_host().kill()
        assert "worker 1 was killed by signal 9" in str(second.exception(60))
        assert "Host 1 left" in str(first.exception(60))
        context = in_pod(context, "train")
        pool.submit(follow_first_pod, context, 1)
        train(context)
    assert context.run().require(Training).workers == 2


def test_hosts_that_nothing_starts_or_that_never_come_are_named(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="FRESHRANK_TRAIN_HOSTS is 2, and nothing starts the other hosts"):
        train(context := planned(tmp_path))
    monkeypatch.setattr("freshrank_jobs.training.hosts.SECONDS_TO_JOIN", 0)
    with pytest.raises(FreshrankError, match=r"Only 1 of 2 hosts came\. The cluster may lack room"):
        train(in_pod(context, "train"))
