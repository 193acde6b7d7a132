"""Sends a task to the GPUs."""

from typing import Any

from freshrank.errors import InputError
from freshrank.settings import GPU_POOL, Settings


def on_gpus(settings: Settings, slots: int = 1) -> dict[str, Any]:
    """Return the operator's arguments. With pods, the pod template does the placing, and the task only counts."""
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
