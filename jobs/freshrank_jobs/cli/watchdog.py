"""`freshrank watchdog` checks Airflow and the pipelines from outside, or sends a test page."""

import time
import uuid
from datetime import UTC, datetime

from prometheus_client import CollectorRegistry, start_http_server

from freshrank.errors import FreshrankError, InputError
from freshrank.operations.alerts import Message, targets
from freshrank.operations.incidents import STATE_ERRORS
from freshrank.operations.watchdog import PipelineMetrics, airflow_problem, beat, watch
from freshrank.pipelines import Pipeline, known_pipelines
from freshrank.settings import Settings
from freshrank_jobs.cli.console import progress, results

SECONDS_BETWEEN_ROUNDS = 300


def watch_once(settings: Settings, probe: str | None = None) -> int:
    """Check once and return an exit code. It prints nothing when all is well, since cron mails any output."""
    if not (url := probe or settings.airflow_url):
        raise InputError("There is no Airflow to watch. Set FRESHRANK_AIRFLOW_URL, or run `freshrank up`.")
    pipelines, broken, unreadable = list[Pipeline](), list[str](), False
    try:
        pipelines, broken = known_pipelines(settings)
    except STATE_ERRORS:  # The specs are in the state, and the check of that pages.
        unreadable = True
    if not (pipelines or broken or unreadable):
        raise InputError(
            f"There is no spec in {settings.pipelines}. "
            "Set FRESHRANK_PIPELINES and FRESHRANK_DATABASE_URL as they are set for Airflow."
        )
    found = watch(
        settings, [each.spec for each in pipelines], broken, airflow_problem(url.rstrip("/")), datetime.now(UTC)
    )
    for problem in found.problems:
        results.print(problem)
    if not found.is_delivered:
        raise FreshrankError("Some alerts are not delivered. Check FRESHRANK_ALERTS; the next call tries again.")
    if unreadable and not found.problems:
        raise FreshrankError("The specs that Airflow recorded cannot be read. Its next housekeeping writes them anew.")
    if settings.heartbeat_url:
        beat(settings.heartbeat_url.get_secret_value())
    return FreshrankError.exit_code if found.problems else 0


def keep_watching(settings: Settings, probe: str | None, address: str) -> None:
    """Check every five minutes, and serve the pipelines' metrics meanwhile."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdigit() and int(port) < 1 << 16):
        raise InputError(f"--listen {address} is not HOST:PORT. Write it as 127.0.0.1:9464, say.")
    registry = CollectorRegistry()
    registry.register(PipelineMetrics(settings))
    server, _ = start_http_server(int(port), host, registry)
    progress.print(f"Metrics are at http://{host}:{server.server_port}/metrics.")
    while True:
        try:
            watch_once(settings, probe)
        except STATE_ERRORS as error:
            progress.print(str(error))
        time.sleep(SECONDS_BETWEEN_ROUNDS)


def page_everyone(settings: Settings) -> None:
    if not (everyone := targets(settings)):
        raise InputError("FRESHRANK_ALERTS is not set. docs/alerts.md says how to write it.")
    incident, body = uuid.uuid4().hex, "Someone ran `freshrank watchdog --test`. Nothing is wrong."
    page = Message(level="failure", title="freshrank: a test", body=body)
    resolution = Message(level="success", title=f"Resolved: {page.title}", body=body)
    failed = [target for target in everyone if not (target.send(incident, page) and target.send(incident, resolution))]
    if failed:
        raise FreshrankError(f"{len(failed)} of {len(everyone)} targets did not take the test. Check FRESHRANK_ALERTS.")
    results.print("Every target took a page and its resolution.")
