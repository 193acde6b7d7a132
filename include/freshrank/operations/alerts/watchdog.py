"""Finds the problems that Airflow cannot report itself. It reads only the open health route and the state."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

import httpx

from freshrank.errors import error_summary
from freshrank.links import HOUSEKEEPING
from freshrank.operations.alerts.incidents import Incident, Incidents
from freshrank.operations.alerts.live_model import check_freshness
from freshrank.operations.alerts.messages import Alert
from freshrank.operations.schedule import scheduled_before
from freshrank.periods import period_before
from freshrank.pipelines import SHARED
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.deadlines import deadline_of
from freshrank.state.opening import open_workspace
from freshrank.state.versions import Versions

GRACE = timedelta(minutes=15)
# The triggerer sends the page for a missed window, and the DAG processor that for a killed task.
COMPONENTS = ("metadatabase", "scheduler", "triggerer", "dag_processor")


def watch(
    settings: Settings, specs: Sequence[Spec], broken: Sequence[str], outage: str | None, now: datetime
) -> tuple[list[Incident], bool]:
    """Check everything once. Return the open incidents, and whether every alert has been delivered."""
    # One outage is one incident, however many pipelines it stops.
    shared = Incidents(settings, open_workspace(settings, SHARED), [spec.name for spec in specs] or ["freshrank"])
    today = now.date().isoformat()
    if outage:
        shared.report(Alert(kind="airflow-down", day=today, stage="scheduling", cause=outage))
    else:
        shared.resolve(lambda incident: incident.alert.kind == "airflow-down", "Airflow is healthy.")
    if broken:
        nameless = replace(shared, pipelines=["freshrank"])
        cause = f"A spec has no DAG. {' '.join(broken)}"
        nameless.report(Alert(kind="not-started", day=today, stage="parsing", cause=cause, dag=HOUSEKEEPING))
    else:
        shared.resolve(lambda incident: incident.alert.kind == "not-started", "Every spec can be read.")
    for spec in specs:
        if not (outage or spec.schedule.asset):
            _check_started(settings, spec, now)
        check_freshness(settings, spec, now)
    trackers = [shared, *(Incidents.of(settings, spec.name) for spec in specs)]
    delivered = [tracker.deliver() for tracker in trackers]
    return [incident for tracker in trackers for incident in tracker.unresolved()], all(delivered)


def airflow_problem(url: str) -> str | None:
    try:
        health = httpx.get(f"{url}/api/v2/monitor/health", timeout=30, trust_env=url.startswith("https")).json()
        unhealthy = [name for name in COMPONENTS if health[name]["status"] != "healthy"]
    except (httpx.HTTPError, httpx.InvalidURL, ValueError, KeyError, TypeError) as error:
        return f"Airflow does not answer at {url} ({error_summary(error)})."
    return f"These parts of Airflow are not healthy: {', '.join(unhealthy)}." if unhealthy else None


def _check_started(settings: Settings, spec: Spec, now: datetime) -> None:
    incidents = Incidents.of(settings, spec.name)
    scheduled = scheduled_before(spec, now - min(GRACE, spec.schedule.window_length))
    day = period_before(scheduled, spec.logs.timezone, spec.logs.hourly)
    if not (deadline_of(incidents.workspace, day) or Versions(incidents.workspace).has_served(day)):
        cause = (
            f"The run of {scheduled:%Y-%m-%d %H:%M} UTC has not begun. "
            "Its DAG is paused or missing, or an earlier run is still going."
        )
        incidents.report(Alert(kind="not-started", day=day, stage="wait", cause=cause))
