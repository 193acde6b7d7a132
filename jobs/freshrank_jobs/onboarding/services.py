"""Tries each service that the settings name."""

import json
import os
import socket
import uuid
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

from freshrank.alerts.delivery import targets
from freshrank.alerts.watchdog import airflow_trouble
from freshrank.errors import FreshrankError, gist
from freshrank.registry import Registry
from freshrank.remote import Remote
from freshrank.scratch import scratch
from freshrank.serving_client import ServingClient
from freshrank.settings import Settings
from freshrank.storage import staged_file
from freshrank.workspace import Workspace


def tried(settings: Settings, name: str) -> Iterator[tuple[str, bool, str]]:
    """For each: its name, whether it works, and what was found."""
    trials: dict[str, Callable[[Settings, str], str | None]] = {
        "storage": _storage,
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
            yield service, False, gist(error)


def _storage(settings: Settings, name: str) -> str:
    workspace = Workspace.of(settings, name)
    with workspace.lock("check"):
        with staged_file(probe := workspace.root / "locks" / "probe") as attempt:
            attempt.touch()
        probe.unlink()
    return f"{settings.storage} can be written and locked"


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
    """Only a connection in the environment can be seen from here."""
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
        raise FreshrankError(f"Nothing answers at {fields['host']}: {gist(error)}. Check the connection.") from None
    return f"{fields['host']} answers"


def _mlflow(settings: Settings, name: str) -> str:
    if not settings.mlflow_uri:
        return "embedded"
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # Somebody is waiting.
    return f"answers, with {len(Registry(settings, name).versions())} versions of {name}"


def _serving(settings: Settings, name: str) -> str:
    if not settings.serving_url:
        return "embedded"
    for server in ServingClient.each(settings.serving_url, name):
        server.state(1)
    return f"{settings.serving_url} answers"


def _airflow(settings: Settings, name: str) -> str | None:
    if settings.airflow_url and (trouble := airflow_trouble(settings.airflow_url)):
        raise FreshrankError(trouble)
    return settings.airflow_url and f"{settings.airflow_url} is healthy"


def _alerts(settings: Settings, name: str) -> str:
    count = len(targets(settings))
    return f"{count} set; `freshrank watchdog --test` pages them" if count else "none set, so nobody is paged"
