"""Decides where a command runs: in pods, on Spark, in the warm process of `freshrank run`, or in a subprocess."""

import shutil
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal, Self

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

from freshrank.clients.spark import refuse_connect
from freshrank.commands import RUNNER, Command
from freshrank.errors import InputError, PermanentError
from freshrank.pipelines import Pipeline
from freshrank.settings import GPU_POOL, Settings
from freshrank.stages import ROWS_FOR_WORKERS, Stage
from freshrank.state.runs import Run
from freshrank_airflow.subprocesses import Subprocess

Place = Literal["pods", "spark", "warm process", "subprocess"]
# With this master, a stage starts Spark by itself, and only if its logs are large enough to need it.
ALL_LOCAL_CORES = "local[*]"


def place_of(settings: Settings, command: Command) -> Place:
    if settings.pods:
        require_kubernetes()
        return "pods"
    if command.hosts > 1 or ("spark" in command.needs and SparkConnection.of(settings).master != ALL_LOCAL_CORES):
        return "spark"
    # The warm process sees no GPU, because it would keep the memory, and would score otherwise than the servers do.
    has_devices = "gpu" in command.needs and (settings.train_slots > 1 or shutil.which("nvidia-smi"))
    return "warm process" if Subprocess.warm and command.module == RUNNER and not has_devices else "subprocess"


def may_use_spark(settings: Settings, stage: Stage, is_retraining: bool) -> bool:
    """Say whether the stage's task must be able to submit to Spark. A pod is Spark's driver itself."""
    has_hosts = is_retraining and settings.train_hosts > 1 and bool({"gpu", "workers"} & {*stage.needs})
    return not settings.pods and ("spark" in stage.needs or has_hosts)


def hosts_for(pipeline: Pipeline, stage: Stage, source: str | None) -> int:
    """Count the hosts on which a stage of retraining runs."""
    if (hosts := pipeline.settings.train_hosts) > 1 and "workers" in stage.needs:
        return hosts if Run(pipeline.workspace, source or "").plan.holdout_rows >= ROWS_FOR_WORKERS else 1
    return hosts if "gpu" in stage.needs else 1


def pool_options(settings: Settings, stage: Stage, slots: int) -> dict[str, Any]:
    """Return the arguments that send a task to the GPUs. A pod is placed by its template, and only counted."""
    if not ("gpu" in stage.needs or ("workers" in stage.needs and slots > 1 and not settings.pods)):
        return {}
    pool = {"pool": GPU_POOL, "pool_slots": slots}
    return pool if settings.pods else pool | {"queue": settings.train_queue, "executor_config": _config(settings)}


def _config(settings: Settings) -> dict[str, Any]:
    """The Kubernetes executor takes `pod_override` only as an object of its client."""
    if (pod := (config := settings.train_executor_config).get("pod_override")) is None:
        return config
    try:
        from airflow.providers.cncf.kubernetes.pod_generator import PodGenerator
    except ImportError:
        raise InputError("pod_override needs Airflow's Kubernetes provider. Install freshrank[kubernetes].") from None
    return config | {"pod_override": PodGenerator.deserialize_model_dict(pod)}


@dataclass(frozen=True)
class SparkConnection:
    """The Airflow connection that names Spark's master. The kinds of Spark that cannot work are refused."""

    master: str
    is_cluster_mode: bool  # then the driver runs in the cluster, and not in the task

    @classmethod
    def of(cls, settings: Settings) -> Self:
        try:
            connection = BaseHook.get_connection(settings.spark_conn_id)
        except AirflowNotFoundException:
            # Left to itself, the provider would submit to YARN.
            raise PermanentError(
                f"Airflow has no connection {settings.spark_conn_id!r}. Add one of type Spark, with the master as host."
            ) from None
        spark = cls(connection.host or "", connection.extra_dejson.get("deploy-mode") == "cluster")
        refuse_connect(connection.conn_type in ("spark_connect", "sc") or spark.master.startswith("sc://"))
        if spark.is_kubernetes and not find_spec("kubernetes"):
            raise PermanentError("A k8s:// master needs Airflow's Kubernetes provider. Install freshrank[kubernetes].")
        if spark.is_cluster_mode and not (spark.is_kubernetes or spark.master == "yarn"):
            raise PermanentError(
                f"Spark runs Python in cluster deploy mode only on Kubernetes and YARN, and not on {spark.master}. "
                f"Set the deploy mode of the connection {settings.spark_conn_id!r} to client."
            )
        if spark.is_cluster_mode and not settings.database_url:
            raise PermanentError("A driver in the cluster cannot reach SQLite. Set FRESHRANK_DATABASE_URL.")
        return spark

    @property
    def is_local(self) -> bool:
        return self.master == "local" or self.master.startswith("local[")

    @property
    def is_kubernetes(self) -> bool:
        return self.master.startswith("k8s://")


def require_kubernetes() -> None:
    if not find_spec("kubernetes_asyncio"):
        raise InputError("FRESHRANK_PODS needs Airflow's Kubernetes provider. Install freshrank-airflow[kubernetes].")
