"""Runs commands as Kubernetes Jobs. Only a task imports it, since Kubernetes' clients are slow to load."""

from importlib.util import find_spec

from freshrank.errors import InputError

if not find_spec("kubernetes_asyncio"):
    raise InputError("FRESHRANK_PODS needs Airflow's Kubernetes provider. Install freshrank-airflow[kubernetes].")

from freshrank_airflow.pods.cluster import Cluster, start_job

__all__ = ["Cluster", "start_job"]
