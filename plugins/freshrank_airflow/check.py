"""The parts of a deployment that only Airflow's side can try, for `freshrank check`."""

import re
import subprocess
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from freshrank.clients.spark import require_java, require_version
from freshrank.errors import FreshrankError, error_summary
from freshrank.operations.service_checks import ServiceCheck, database
from freshrank.pipelines import Pipeline
from freshrank.settings import GPU_POOL, Settings
from freshrank.stages import STAGES

if TYPE_CHECKING:
    from freshrank_airflow.pods import Cluster

PODS = (*STAGES, "housekeeping", "experiment")


def checks_of_airflow(pipeline: Pipeline) -> dict[str, ServiceCheck]:
    settings = pipeline.settings
    if not settings.pods:
        return {"pool": partial(_pool, settings), "connection": partial(_spark, settings)}
    on_the_cluster: dict[str, Callable[[Settings], str]] = {
        "connection": _connection,
        "permissions": _permissions,
        "pod templates": _templates,
    }
    own = {"database": partial(database, settings, pipeline.spec.name), "pool": partial(_pool, settings)}
    return own | {name: partial(trial, settings) for name, trial in on_the_cluster.items()}


def _pool(settings: Settings) -> str:
    from airflow.models.pool import Pool
    from sqlalchemy.exc import SQLAlchemyError

    try:
        pool, slots = Pool.get_pool(GPU_POOL), settings.train_slots
    except SQLAlchemyError as error:
        return f"NOT TRIED, since Airflow's database cannot be read from here ({error_summary(error)})"
    count, flag = max(slots, pool.slots if pool else 0), " --include-deferred" if settings.pods else ""
    remedy = f"airflow pools set {GPU_POOL} {count} 'One slot for each GPU'{flag}"
    if pool is None:
        raise FreshrankError(f"Airflow has no pool {GPU_POOL!r}, so `train` would wait for ever. Run: {remedy}")
    if 0 <= pool.slots < slots:
        raise FreshrankError(f"A training takes {slots} slots, and the pool has {pool.slots}. Run: {remedy}")
    if settings.pods and not pool.include_deferred:
        raise FreshrankError(f"The pool does not count deferred tasks, so it would limit nothing. Run: {remedy}")
    return f"{GPU_POOL} has {pool.slots} slots, and a training takes {slots}"


def _spark(settings: Settings) -> str:
    from freshrank_airflow.executor import SparkConnection
    from freshrank_airflow.subprocesses import require_full_install

    require_full_install()
    connection = SparkConnection.of(settings)
    require_java()
    said = subprocess.run(["spark-submit", "--version"], capture_output=True, text=True).stderr
    if not (version := re.search(r"version (\d+\.\d+\.\d+)", said)):
        raise FreshrankError(f"`spark-submit --version` failed: {said.strip()[-300:]}")
    require_version(version[1])
    return f"{settings.spark_conn_id} submits to {connection.master}, with Spark {version[1]}"


def _connection(settings: Settings) -> str:
    return f"{settings.kubernetes_conn_id} reaches Kubernetes {_cluster(settings).version()}"


def _permissions(settings: Settings) -> str:
    if lacking := (cluster := _cluster(settings)).lacking_permissions():
        raise FreshrankError(
            f"In the namespace {cluster.namespace}, Airflow may not {', '.join(lacking)}. "
            "Name its account in the chart's airflow.subjects."
        )
    return f"Airflow may run Jobs in the namespace {cluster.namespace}"


def _templates(settings: Settings) -> str:
    cluster = _cluster(settings)
    images = {cluster.template(pod)["spec"]["containers"][0]["image"] for pod in PODS}
    return f"all {len(PODS)} are there, with {' and '.join(sorted(images))}"


def _cluster(settings: Settings) -> "Cluster":
    from freshrank_airflow.executor import require_kubernetes

    require_kubernetes()
    from freshrank_airflow.pods import Cluster

    return Cluster(settings)
