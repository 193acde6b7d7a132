"""Reads the Airflow connection that names the Spark master, and refuses the kinds of Spark that cannot work."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Self

from airflow.sdk import BaseHook
from airflow.sdk.exceptions import AirflowNotFoundException

from freshrank.clients.spark import refuse_connect
from freshrank.errors import PermanentError
from freshrank.settings import Settings


@dataclass(frozen=True)
class SparkConnection:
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
        found = cls(connection.host or "", connection.extra_dejson.get("deploy-mode") == "cluster")
        refuse_connect(connection.conn_type in ("spark_connect", "sc") or found.master.startswith("sc://"))
        if found.is_kubernetes and not find_spec("kubernetes"):
            raise PermanentError("A k8s:// master needs Airflow's Kubernetes provider. Install freshrank[kubernetes].")
        if found.is_cluster_mode and not (found.is_kubernetes or found.master == "yarn"):
            raise PermanentError(
                f"Spark runs Python in cluster deploy mode only on Kubernetes and YARN, and not on {found.master}. "
                f"Set the deploy mode of the connection {settings.spark_conn_id!r} to client."
            )
        if found.is_cluster_mode and not settings.database_url:
            raise PermanentError("A driver in the cluster cannot reach SQLite. Set FRESHRANK_DATABASE_URL.")
        return found

    @property
    def is_local(self) -> bool:
        return self.master == "local" or self.master.startswith("local[")

    @property
    def is_kubernetes(self) -> bool:
        return self.master.startswith("k8s://")
