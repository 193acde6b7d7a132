"""Runs commands as Kubernetes Jobs. Only a task imports it, since Kubernetes' clients are slow to load."""

import copy
import json
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from http import HTTPStatus

from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
from airflow.sdk.exceptions import AirflowNotFoundException
from kubernetes import client
from kubernetes.config import ConfigException
from urllib3.exceptions import HTTPError

from freshrank.commands import REMOTE, Command
from freshrank.errors import FreshrankError, InputError, error_summary
from freshrank.pipelines import Pipeline, remote_arguments
from freshrank.settings import Settings
from freshrank.startup import ALLOCATOR
from freshrank.storage.documents import Json, digest
from freshrank_airflow.job_trigger import JobTrigger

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
    variables: dict[str, Json] = {name: {"value": value} for name, value in (ALLOCATOR | command.variables).items()}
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


# What Airflow does in the namespace, as (verb, API group, resource). The chart's role grants exactly these.
PERMISSIONS = (
    ("get", "", "podtemplates"),
    *((verb, "batch", "jobs") for verb in ("create", "get", "list", "delete")),
    ("list", "", "pods"),
    ("get", "", "pods/log"),
    ("list", "", "events"),
)


class Cluster:
    def __init__(self, settings: Settings) -> None:
        self.namespace, self.release = (settings.pods or "").split("/")
        self._connection = settings.kubernetes_conn_id
        with self._translate_errors():
            hook = KubernetesHook(conn_id=self._connection)
            self._api, self.is_in_cluster = hook.api_client, hook.is_in_cluster

    def version(self) -> str:
        with self._translate_errors():
            return str(client.VersionApi(self._api).get_code().git_version)

    def lacking_permissions(self) -> list[str]:
        def is_allowed(verb: str, group: str, path: str) -> bool:
            resource, _, part = path.partition("/")
            action = {"namespace": self.namespace, "verb": verb, "group": group, "resource": resource}
            body = {"spec": {"resourceAttributes": action | {"subresource": part}}}
            return bool(client.AuthorizationV1Api(self._api).create_self_subject_access_review(body).status.allowed)

        with self._translate_errors():
            return [f"{verb} {path}" for verb, group, path in PERMISSIONS if not is_allowed(verb, group, path)]

    def template(self, pod: str) -> Json:
        name = f"{self.release}-{pod}"
        with self._translate_errors(f"the pod template {name}"):
            found = client.CoreV1Api(self._api).read_namespaced_pod_template(name, self.namespace)
        template: Json = self._api.sanitize_for_serialization(found.template)
        return template

    def replace_job(self, manifest: Json) -> None:
        """Start a Job, and delete those of the task's earlier tries. One may have outlived a worker or a triggerer."""
        jobs, task = client.BatchV1Api(self._api), manifest["metadata"]["labels"][TASK_LABEL]
        with self._translate_errors():
            for earlier in jobs.list_namespaced_job(self.namespace, label_selector=f"{TASK_LABEL}={task}").items:
                jobs.delete_namespaced_job(earlier.metadata.name, self.namespace, propagation_policy="Background")
            jobs.create_namespaced_job(self.namespace, manifest)

    @contextmanager
    def _translate_errors(self, wanted: str | None = None) -> Iterator[None]:
        connection = f"Airflow's connection {self._connection!r}"
        try:
            yield
        except (AirflowNotFoundException, ConfigException) as error:
            raise InputError(
                f"{connection} is missing or names no cluster ({error_summary(error)}). Add one of type Kubernetes."
            ) from None
        except HTTPError as error:
            raise FreshrankError(f"Kubernetes does not answer: {error_summary(error)}. Check {connection}.") from None
        except client.ApiException as error:
            if wanted and error.status == HTTPStatus.NOT_FOUND:
                raise InputError(
                    f"The namespace {self.namespace} lacks {wanted}. Install the Helm chart there as {self.release}, "
                    "or correct FRESHRANK_PODS."
                ) from None
            is_json = (error.headers or {}).get("Content-Type") == "application/json"
            cause = json.loads(error.body)["message"] if is_json else error.reason
            remedy = f"Check {connection}, and that the chart's airflow.subjects name its account"
            is_denied = error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
            raise FreshrankError(f"Kubernetes refused: {cause}.{f' {remedy}.' * is_denied}") from None


def start_job(
    pipeline: Pipeline, command: Command, task: str, timeout: timedelta | None, ends_task: bool = False
) -> JobTrigger:
    settings = pipeline.settings
    if not settings.database_url:
        raise InputError("Pods cannot reach SQLite. Give Airflow and the pods the same FRESHRANK_DATABASE_URL.")
    cluster = Cluster(settings)
    cluster.replace_job(manifest := job_manifest(cluster.template(command.pod), pipeline, command, task, timeout))
    job = manifest["metadata"]["name"]
    return JobTrigger(settings.kubernetes_conn_id, cluster.is_in_cluster, cluster.namespace, job, ends_task)
