"""Training on hosts that an engine starts, numbers and supervises: an Indexed Job's pods, or Spark's barrier tasks."""

import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial

from freshrank.errors import FreshrankError, error_summary
from freshrank.settings import Settings
from freshrank.state.attempts import Failure
from freshrank.state.journal import Journal
from freshrank.state.opening import open_workspace
from freshrank.state.runs import Run
from freshrank.storage.documents import digest
from freshrank_jobs.context import Context
from freshrank_jobs.training.launcher import lead, take_part
from freshrank_jobs.training.rendezvous import POLL_SECONDS, Rendezvous

# Barrier tasks start together, so the first one's rendezvous opens soon or never.
SECONDS_TO_OPEN = 120


def train_together(context: Context, run: Run, lease_token: str) -> None:
    if context.engine == "spark":
        _in_barrier_tasks(context.settings, run, lease_token)
    else:
        lead("train", run, context.settings, lease_token, _name_for_pods(context))


def follow_first_pod(context: Context, host: int) -> None:
    """Be one of a Job's other pods. The first runs the stage, and may find that nothing is left to train."""
    attempt, journal = context.attempt, Journal(context.workspace)
    assert attempt
    rendezvous = Rendezvous(context.workspace, _name_for_pods(context) or "")
    _follow(rendezvous, host, context.settings, lambda: journal.reread(attempt).seconds is not None)


def _name_for_pods(context: Context) -> str | None:
    return digest(context.attempt.id) if context.engine and context.attempt else None


def _follow(rendezvous: Rendezvous, host: int, settings: Settings, is_over: Callable[[], bool]) -> None:
    while not rendezvous.is_open:
        if is_over():
            return
        time.sleep(POLL_SECONDS)
    if death := take_part(rendezvous, host, settings):
        raise rendezvous.failure() or FreshrankError(f"{death} A retry goes on from the last checkpoint.")


def _in_barrier_tasks(settings: Settings, run: Run, lease_token: str) -> None:
    """If Spark loses an executor, it starts all tasks again, and they go on from the last checkpoint."""
    from freshrank_jobs.spark_session import session

    spark, hosts = session(f"freshrank {run.workspace.name} train"), settings.train_hosts
    task = partial(_barrier_task, settings, run.workspace.name, run.name, lease_token)
    try:
        failures = spark.sparkContext.parallelize(range(hosts), hosts).barrier().mapPartitions(task).collect()
    except Exception as error:
        cause = error_summary(getattr(error, "java_exception", error))
        raise FreshrankError(f"Spark could not run {hosts} training tasks at once: {cause}") from error
    finally:
        spark.stop()  # This frees the GPUs while the model is exported.
    if failures:
        raise failures[0].error


def _barrier_task(settings: Settings, pipeline: str, run_name: str, lease_token: str, _: object) -> Iterator[Failure]:
    from pyspark import BarrierTaskContext

    logging.basicConfig(format="%(message)s", level=logging.INFO)
    task = BarrierTaskContext.get()
    host, name = task.partitionId(), task.allGather(uuid.uuid4().hex)[0]
    settings = settings.model_copy(update={"train_address": task.getTaskInfos()[host].address.partition(":")[0]})
    if gpus := task.resources().get("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus.addresses)
    workspace = open_workspace(settings, pipeline)
    run, give_up = Run(workspace, run_name), time.monotonic() + SECONDS_TO_OPEN
    try:
        if host:
            _follow(Rendezvous(workspace, name), host, settings, lambda: time.monotonic() > give_up)
        else:
            lead("train", run, settings, lease_token, name)
    except FreshrankError as error:
        yield Failure.of(error)
