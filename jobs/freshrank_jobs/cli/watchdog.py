"""`freshrank watchdog` checks Airflow and the pipelines from outside, or sends a test page."""

import uuid
from datetime import UTC, datetime

from freshrank.errors import FreshrankError, InputError
from freshrank.operations.alerts.delivery import targets
from freshrank.operations.alerts.messages import Message
from freshrank.operations.alerts.watchdog import airflow_problem, watch
from freshrank.pipelines import known_pipelines
from freshrank.settings import Settings
from freshrank_jobs.cli.console import results


def watch_once(settings: Settings, probe: str | None = None) -> int:
    """Check once and return an exit code. It prints nothing when all is well, since cron mails any output."""
    if not (url := probe or settings.airflow_url):
        raise InputError("There is no Airflow to watch. Set FRESHRANK_AIRFLOW_URL, or run `freshrank up`.")
    pipelines, problems = known_pipelines(settings)
    if not (pipelines or problems):
        raise InputError(
            f"There is no spec in {settings.pipelines}. "
            "Set FRESHRANK_PIPELINES and FRESHRANK_DATABASE_URL as they are set for Airflow."
        )
    specs, outage = [each.spec for each in pipelines], airflow_problem(url.rstrip("/"))
    incidents, delivered = watch(settings, specs, problems, outage, datetime.now(UTC))
    for incident in incidents:
        results.print(f"{incident.messages[0].title}. {incident.alert.cause}")
    if not delivered:
        raise FreshrankError("Some alerts are not delivered. Check FRESHRANK_ALERTS; the next call tries again.")
    return FreshrankError.exit_code if incidents else 0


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
