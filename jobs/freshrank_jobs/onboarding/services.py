"""Tries each service that the settings name."""

import json
import os
import socket
import tempfile
import uuid
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

from freshrank.clients.registry import Registry
from freshrank.clients.serving import ServingClient
from freshrank.clients.spark import refuse_connect
from freshrank.errors import FreshrankError, error_summary
from freshrank.operations.alerts import targets
from freshrank.operations.service_checks import ServiceCheck, database
from freshrank.operations.watchdog import airflow_problem
from freshrank.settings import Settings
from freshrank.storage.files import scratch
from freshrank.storage.location import Remote
from freshrank_jobs.release.folder import CONFIG, ServingFolder


def checks_of_services(settings: Settings, name: str) -> dict[str, ServiceCheck]:
    checks: dict[str, Callable[[Settings, str], str | None]] = {
        "storage": _storage,
        "database": database,
        "bulk storage": _bulk,
        "Spark master": _spark,
        "MLflow": _mlflow,
        "model server": _serving,
        "serving folder": _serving_folder,
        "Airflow": _airflow,
        "alerts": _alerts,
    }
    return {service: partial(check, settings, name) for service, check in checks.items()}


def _storage(settings: Settings, name: str) -> str:
    settings.storage.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=settings.storage):
        return f"{settings.storage} can be written"


def _bulk(settings: Settings, name: str) -> str | None:
    if not settings.bulk_storage:
        return None
    folder = Remote.parse(settings.bulk_storage) / name / f".check-{uuid.uuid4().hex[:12]}"
    with scratch() as local:
        (local / "probe").write_text("1")
        (folder / "probe").upload(local / "probe")
    folder.remove_folder()
    return f"{settings.bulk_storage} can be written"


def _spark(settings: Settings, name: str) -> str | None:
    """Try the Spark master. This is possible only if its Airflow connection is set in the environment."""
    refuse_connect("SPARK_REMOTE" in os.environ)
    connection = os.environ.get(f"AIRFLOW_CONN_{settings.spark_conn_id.upper()}", "")
    try:
        fields = json.loads(connection)
        master = urlsplit(fields["host"])
        address = master.hostname, master.port or fields.get("port") or 7077
    except (ValueError, KeyError, TypeError):
        return None
    refuse_connect(master.scheme == "sc" or fields.get("conn_type") == "spark_connect")
    if master.scheme != "spark":
        return None
    try:
        socket.create_connection(address, 5).close()
    except OSError as error:
        raise FreshrankError(
            f"Nothing answers at {fields['host']}: {error_summary(error)}. Check the connection."
        ) from None
    return f"{fields['host']} answers"


def _mlflow(settings: Settings, name: str) -> str:
    if not settings.mlflow_uri:
        return "embedded"
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # Somebody is waiting.
    return f"answers, with {'versions' if Registry(settings, name).has_versions() else 'no version'} of {name}"


def _serving(settings: Settings, name: str) -> str:
    if not settings.serving_url:
        return "embedded"
    for server in (servers := ServingClient.each(settings.serving_url, name)):
        server.state(1)
    return f"{settings.serving_url} answers" + f", from {len(servers)} servers" * (len(servers) > 1)


def _serving_folder(settings: Settings, name: str) -> str | None:
    if not settings.serving_url:
        return None
    folder = settings.serving_folder
    if not ServingFolder.exists(settings):
        raise FreshrankError(
            f"{folder} has no {CONFIG}, so it is not the folder that the model servers read. Mount theirs there, or "
            "correct FRESHRANK_SERVING_FOLDER."
        )
    with tempfile.TemporaryFile(dir=folder):
        stable = ServingFolder(settings).entry(name).stable
    for server in ServingClient.each(settings.serving_url, name):
        if (served := server.answering()) != stable:
            raise FreshrankError(
                f"{folder / CONFIG} has version {stable} as stable, and {server.address} serves {served}. "
                "Unless a release is under way, that server reads another folder."
            )
    return f"{folder} can be written, and agrees with the servers"


def _airflow(settings: Settings, name: str) -> str | None:
    if settings.airflow_url and (problem := airflow_problem(settings.airflow_url)):
        raise FreshrankError(problem)
    return settings.airflow_url and f"{settings.airflow_url} is healthy"


def _alerts(settings: Settings, name: str) -> str:
    count = len(targets(settings))
    return f"{count} set; `freshrank watchdog --test` pages them" if count else "none set, so nobody is paged"
