"""Tells from a Job and its pods, as the API gives them, whether it has ended and why."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from freshrank.errors import FreshrankError
from freshrank.stages.commands import Ending
from freshrank.storage.documents import Json

INDEX = "batch.kubernetes.io/job-completion-index"
# Kubernetes would try for ever to start such a container.
STUCK = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError")
STUCK_AFTER = timedelta(minutes=2)


def ending_of(job: Json, pods: Sequence[Json], now: datetime, waiting_for: str = "") -> Ending | None:
    """Return None while it may still succeed. `waiting_for` is the last obstacle that Kubernetes has reported."""
    stage = job["metadata"]["labels"]["freshrank/stage"]
    ended = {index_of(pod): state for pod in pods if (state := container_state(pod).get("terminated"))}
    if ended.get(0, {}).get("exitCode") == 0:
        return Ending(exit_code=0)
    for pod in pods:
        if container_state(pod).get("terminated", {}).get("reason") == "OOMKilled":
            limit = pod["spec"]["containers"][0].get("resources", {}).get("limits", {}).get("memory")
            cause = (
                f"The pod {pod['metadata']['name']} ran out of memory{f' at its limit of {limit}' * bool(limit)}, and "
                f"was killed. Raise stages.{stage}.resources in the chart's values, then clear the task."
            )
            return Ending(exit_code=FreshrankError.exit_code, cause=cause, is_out_of_memory=True)
    if mishap := _lost(job, pods, waiting_for) or _stuck(pods, now):
        return Ending(exit_code=FreshrankError.exit_code, cause=mishap)
    staying = {index_of(pod) for pod in pods if "deletionTimestamp" not in pod["metadata"]}
    for state in (state for index, state in sorted(ended.items()) if state["exitCode"] and index in staying):
        last_line = state.get("message", "").strip().rpartition("\n")[2]
        return Ending(exit_code=state["exitCode"], cause=last_line)
    if _condition(job, "Failed") or _condition(job, "FailureTarget"):
        return Ending(exit_code=FreshrankError.exit_code, cause="one of its pods was deleted.")
    return Ending(exit_code=0) if _condition(job, "Complete") else None


def index_of(pod: Json) -> int:
    return int(pod["metadata"]["annotations"][INDEX])


def container_state(pod: Json) -> Json:
    """Return the state of the first container. Any others are the cluster's sidecars."""
    name, statuses = pod["spec"]["containers"][0]["name"], pod["status"].get("containerStatuses", [])
    return next((each["state"] for each in statuses if each["name"] == name), {})


def _lost(job: Json, pods: Sequence[Json], waiting_for: str) -> str | None:
    failure = _condition(job, "Failed") or _condition(job, "FailureTarget") or {}
    if failure.get("reason") == "DeadlineExceeded":
        return f"it ran past the task's timeout.{f' Kubernetes last said: {waiting_for}' * bool(waiting_for)}"
    for pod in pods:
        refusal = pod["status"] if pod["status"].get("phase") == "Failed" and "reason" in pod["status"] else None
        if taken := _condition(pod, "DisruptionTarget") or refusal:
            return f"Kubernetes ended the pod {pod['metadata']['name']}: {taken.get('message') or taken['reason']}"
    return None


def _stuck(pods: Sequence[Json], now: datetime) -> str | None:
    for pod in pods:
        waiting = container_state(pod).get("waiting", {})
        if waiting.get("reason") in STUCK and now - datetime.fromisoformat(pod["status"]["startTime"]) > STUCK_AFTER:
            return f"the pod {pod['metadata']['name']} cannot start: {waiting.get('message') or waiting['reason']}"
    return None


def _condition(resource: Json, kind: str) -> Json | None:
    conditions = resource.get("status", {}).get("conditions", [])
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, "True")), None)
