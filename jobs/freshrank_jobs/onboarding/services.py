"""Tries each service that the settings name."""

import json
import os
import socket
import tempfile
import uuid
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

from freshrank.clients.registry import Registry
from freshrank.clients.serving import ServingClient
from freshrank.errors import FreshrankError, error_summary
from freshrank.operations.alerts.delivery import targets
from freshrank.operations.alerts.watchdog import airflow_problem
from freshrank.settings import Settings
from freshrank.state.opening import open_workspace
from freshrank.storage.location import Remote
from freshrank.storage.scratch import scratch


def tried(settings: Settings, name: str) -> Iterator[tuple[str, bool, str]]:
    """Yield each service's name, whether it works, and what was found."""
    trials: dict[str, Callable[[Settings, str], str | None]] = {
        "storage": _storage,
        "database": _database,
        "bulk storage": _bulk,
        "Spark master": _spark,
        "MLflow": _mlflow,
        "model server": _serving,
        "Airflow": _airflow,
        "alerts": _alerts,
    }
    for service, trial in trials.items():
        try:
            if found := trial(settings, name):
                yield service, True, found
        except (FreshrankError, OSError) as error:
            yield service, False, error_summary(error)


def _storage(settings: Settings, name: str) -> str:
    settings.storage.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=settings.storage):
        return f"{settings.storage} can be written"


def _database(settings: Settings, name: str) -> str:
    workspace = open_workspace(settings, name)
    with workspace.lease("check"):
        return f"{workspace.database.address} can be written"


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
    connection = os.environ.get(f"AIRFLOW_CONN_{settings.spark_conn_id.upper()}", "")
    try:
        fields = json.loads(connection)
        master = urlsplit(fields["host"])
        address = master.hostname, master.port or fields.get("port") or 7077
    except (ValueError, KeyError, TypeError):
        return None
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
    for server in ServingClient.each(settings.serving_url, name):
        server.state(1)
    return f"{settings.serving_url} answers"


def _airflow(settings: Settings, name: str) -> str | None:
    if settings.airflow_url and (problem := airflow_problem(settings.airflow_url)):
        raise FreshrankError(problem)
    return settings.airflow_url and f"{settings.airflow_url} is healthy"


def _alerts(settings: Settings, name: str) -> str:
    count = len(targets(settings))
    return f"{count} set; `freshrank watchdog --test` pages them" if count else "none set, so nobody is paged"
