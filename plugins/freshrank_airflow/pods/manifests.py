"""Makes a command's Job from the pod template that the cluster holds for it."""

import copy
import re
import uuid
from collections.abc import Mapping
from datetime import timedelta

from freshrank.pipelines import Pipeline, remote_arguments
from freshrank.stages.commands import REMOTE, Command
from freshrank.storage.documents import Json, digest

TASK_LABEL = "freshrank/task"
# A Job that has ended stays for so long, for `kubectl` and for a triggerer that was away.
KEPT_SECONDS = 3600
# A pod gets so much longer than its task's timeout, so that a stage that gives up by itself can say why.
SPARE_SECONDS = 300
# Kubernetes adds an index and a random part to make a pod's name, which may have 63 characters.
_NAME_CHARACTERS = 42


def job_manifest(template: Json, pipeline: Pipeline, command: Command, task: str, timeout: timedelta | None) -> Json:
    """`task` names the Airflow task, of which only one Job may exist at a time."""
    pod, labels = copy.deepcopy(template), {TASK_LABEL: digest(task), "freshrank/stage": command.pod}
    pod["metadata"] = (metadata := pod.get("metadata") or {}) | {"labels": metadata.get("labels", {}) | labels}
    pod["spec"]["restartPolicy"] = "Never"
    container = pod["spec"]["containers"][0]
    container["command"] = ["python", "-P", "-m", REMOTE]
    # Kubernetes would replace $(NAME) in someone's reason with that variable, which may be a secret.
    container["args"] = [each.replace("$", "$$") for each in remote_arguments(pipeline, command)]
    container["terminationMessagePolicy"] = "FallbackToLogsOnError"
    variables: dict[str, Json] = {name: {"value": value} for name, value in command.variables.items()}
    if command.hosts > 1:
        variables["FRESHRANK_TRAIN_ADDRESS"] = {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    container["env"] = _with(container.get("env", []), variables)
    stem = re.sub(r"[^a-z0-9]+", "-", f"{command.pod}-{pipeline.spec.name}".lower())[:_NAME_CHARACTERS].rstrip("-")
    spec = {
        "template": pod,
        "completionMode": "Indexed",
        "completions": command.hosts,
        "parallelism": command.hosts,
        "successPolicy": {"rules": [{"succeededIndexes": "0"}]},
        "backoffLimit": 0,  # The loss of one pod ends all, and it is Airflow that tries again.
        "activeDeadlineSeconds": timeout and int(timeout.total_seconds()) + SPARE_SECONDS,
        "ttlSecondsAfterFinished": KEPT_SECONDS,
    }
    metadata = {"name": f"{stem}-{uuid.uuid4().hex[:8]}", "labels": labels, "annotations": {TASK_LABEL: task}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _with(environment: list[Json], variables: Mapping[str, Json]) -> list[Json]:
    kept = [each for each in environment if each["name"] not in variables]
    return kept + [{"name": name, **value} for name, value in variables.items()]
