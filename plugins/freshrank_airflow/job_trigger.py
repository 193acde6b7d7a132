"""Watches a Job from the triggerer, copies its pods' output to the task's log, and tells how it has ended.

The provider's own triggers will not do: that for a pod knows no Job, and that for a Job shows no output until the end.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from http import HTTPStatus
from typing import Any

from aiohttp import ClientError
from airflow.providers.cncf.kubernetes.hooks.kubernetes import AsyncKubernetesHook
from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.triggers.base import BaseTrigger, TaskSuccessEvent, TriggerEvent
from asgiref.sync import sync_to_async
from kubernetes_asyncio import client
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from freshrank.commands import Ending
from freshrank.errors import FreshrankError
from freshrank.storage.documents import Json
from freshrank_airflow.run_params import SHORTEST_WAIT

INDEX = "batch.kubernetes.io/job-completion-index"
# Kubernetes would try for ever to start such a container.
STUCK = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError")
STUCK_AFTER = timedelta(minutes=2)


POLL_SECONDS = 2
# The pods go on while the API server is away, as it is during an upgrade.
PATIENCE_SECONDS = 600
_OUTAGES = (client.ApiException, ClientError, TimeoutError)


class JobTrigger(BaseTrigger):
    def __init__(self, connection: str, in_cluster: bool, namespace: str, job: str, ends_task: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.connection, self.namespace, self.job, self.ends_task = connection, namespace, job, ends_task
        self.in_cluster = in_cluster  # Unlike the task's hook, the triggerer's does not find that out for itself.
        self._shown_until: dict[str, str] = {}  # each pod's last timestamp
        self._read_at: dict[str, float] = {}
        self._warnings: list[str] = []

    def serialize(self) -> tuple[str, dict[str, Any]]:
        names = ("connection", "in_cluster", "namespace", "job", "ends_task")
        return f"{__name__}.{type(self).__name__}", {name: getattr(self, name) for name in names}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        earliest = time.monotonic() + SHORTEST_WAIT
        vigil = asyncio.create_task(self._delete_once_cleared())
        try:
            ending = await self.follow(lambda line: self.log.info("%s", line))
        finally:
            vigil.cancel()
        if ending.exit_code:
            self.log.error("The Job failed: %s", ending.cause)
        await asyncio.sleep(earliest - time.monotonic())
        yield TaskSuccessEvent() if self.ends_task and not ending.exit_code else TriggerEvent(ending.model_dump())

    async def follow(self, say: Callable[[str], object]) -> Ending:
        say(f"Watching the Job {self.job} in the namespace {self.namespace}.")
        patiently = AsyncRetrying(
            retry=retry_if_exception_type(_OUTAGES),
            stop=stop_after_delay(PATIENCE_SECONDS),
            wait=wait_fixed(5 * POLL_SECONDS),
            before_sleep=lambda _: self.log.warning("Kubernetes does not answer. Trying again."),
            reraise=True,
        )
        look = patiently.wraps(self._look)
        while (ending := await look(say)) is None:
            await asyncio.sleep(POLL_SECONDS)
        return ending

    async def on_kill(self) -> None:
        """Airflow calls this when someone clears the task or marks it, and not when the triggerer restarts."""
        async with self._hook.get_conn() as api:
            await client.BatchV1Api(api).delete_namespaced_job(
                self.job, self.namespace, propagation_policy="Background"
            )

    async def cleanup(self) -> None:
        if close := getattr(self._hook, "close", None):  # Only newer providers keep a client open.
            await close()

    async def _delete_once_cleared(self) -> None:
        """Airflow calls `on_kill` for a cleared task only once it is scheduled again, so never in a paused DAG."""
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        ti: Any = self.task_instance
        ask = partial(RuntimeTaskInstance.get_task_states, ti.dag_id, task_ids=[ti.task_id], run_ids=[ti.run_id])
        while True:
            await asyncio.sleep(5 * POLL_SECONDS)
            with suppress(AirflowRuntimeError):
                if (await sync_to_async(ask)()).get(ti.run_id, {}).get(ti.task_id) != "deferred":
                    return await self.on_kill()

    @cached_property
    def _hook(self) -> AsyncKubernetesHook:
        return AsyncKubernetesHook(conn_id=self.connection, in_cluster=self.in_cluster or None)

    async def _look(self, say: Callable[[str], object]) -> Ending | None:
        async with self._hook.get_conn() as api:
            core, as_json = client.CoreV1Api(api), api.sanitize_for_serialization
            try:
                job = as_json(await client.BatchV1Api(api).read_namespaced_job(self.job, self.namespace))
            except client.ApiException as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                return Ending(exit_code=FreshrankError.exit_code, cause=f"its Job {self.job} was deleted.")
            pods = as_json(await core.list_namespaced_pod(self.namespace, label_selector=f"job-name={self.job}"))[
                "items"
            ]
            started = [pod for pod in pods if container_state(pod).keys() & {"running", "terminated"}]
            for pod in sorted(started, key=index_of):
                with suppress(*_OUTAGES):  # The pod or its node has gone.
                    await self._show_output(core, pod, say)
            is_waiting = len(started) < job["spec"]["completions"]
            if is_waiting:
                for name in (self.job, *(pod["metadata"]["name"] for pod in pods if pod not in started)):
                    await self._show_warnings(core, name, say)
        ending = ending_of(job, pods, datetime.now(UTC), "".join(self._warnings[-1:]) if is_waiting else "")
        if ending and ending.exit_code and any(pod["status"]["phase"] == "Pending" for pod in pods):
            await self.on_kill()  # It would go on waiting, and might start much later.
        return ending

    async def _show_output(self, core: client.CoreV1Api, pod: Json, say: Callable[[str], object]) -> None:
        name, began = pod["metadata"]["name"], time.monotonic()
        # The reads overlap, and the timestamps tell which lines are new.
        recent = {"since_seconds": math.ceil(began - self._read_at[name]) + 10} if name in self._read_at else {}
        options = {"container": pod["spec"]["containers"][0]["name"], "timestamps": True, "_preload_content": False}
        reply: Any = await core.read_namespaced_pod_log(name, self.namespace, **options, **recent)
        output, last = (await reply.read()).decode(errors="replace"), self._shown_until.get(name, "")
        reply.raise_for_status()
        for stamp, _, text in (line.partition(" ") for line in output.split("\n") if line):
            if stamp > last:
                say(f"Host {index_of(pod)}: {text}" if index_of(pod) else text)
                self._shown_until[name] = max(stamp, self._shown_until.get(name, ""))
        self._read_at[name] = began

    async def _show_warnings(self, core: client.CoreV1Api, name: str, say: Callable[[str], object]) -> None:
        """Say why a pod has not started: no node has room, a quota is used up, or a volume is missing."""
        selector = f"involvedObject.name={name},type=Warning"
        for event in (await core.list_namespaced_event(self.namespace, field_selector=selector)).items:
            if event.message not in self._warnings:
                self._warnings.append(event.message)
                say(f"Kubernetes: {event.message}")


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
