"""Finds the problems that Airflow cannot report itself. It reads only the open health route and the state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import httpx

from freshrank.errors import FreshrankError, error_summary
from freshrank.links import HOUSEKEEPING
from freshrank.operations.alerts import Alert
from freshrank.operations.incidents import STATE_ERRORS, Incidents
from freshrank.operations.model_alerts import check_freshness
from freshrank.operations.schedule import scheduled_before
from freshrank.periods import period_before
from freshrank.pipelines import SHARED
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.runs import Versions
from freshrank.state.schedule import deadlines_of, existed_at

GRACE = timedelta(minutes=15)
# The triggerer sends the page for a missed window, and the DAG processor that for a killed task.
COMPONENTS = ("metadatabase", "scheduler", "triggerer", "dag_processor")


@dataclass(frozen=True)
class Findings:
    problems: list[str]  # the open incidents, and what kept a pipeline from being checked
    is_delivered: bool


def watch(
    settings: Settings, specs: Sequence[Spec], broken: Sequence[str], outage: str | None, now: datetime
) -> Findings:
    """Check everything once."""
    # One outage is one incident, however many pipelines it stops.
    shared = Incidents(settings, SHARED, [spec.name for spec in specs] or ["freshrank"])
    today = now.date().isoformat()
    if outage:
        shared.report(Alert(kind="airflow-down", day=today, stage="scheduling", cause=outage))
    else:
        shared.resolve_kind("airflow-down", "Airflow is healthy.")
    try:
        with shared.workspace.lease("watchdog"):  # Taking it is a write.
            pass
    except STATE_ERRORS as error:
        shared.report(Alert(kind="state-down", day=today, stage="storing", cause=error_summary(error)))
        return Findings([*filter(None, [outage]), error_summary(error)], shared.deliver())
    shared.resolve_kind("state-down", "The state can be written.")
    if broken:
        nameless = replace(shared, pipelines=["freshrank"])
        cause = f"A spec has no DAG. {' '.join(broken)}"
        nameless.report(Alert(kind="not-started", day=today, stage="parsing", cause=cause, dag=HOUSEKEEPING))
    else:
        shared.resolve_kind("not-started", "Every spec can be read.")
    for spec in specs:
        _check_pipeline(settings, spec, now, is_airflow_up=not outage)
    trackers = [shared, *(Incidents.of(settings, spec.name) for spec in specs)]
    delivered, problems = [tracker.deliver() for tracker in trackers], []
    for tracker in trackers:
        try:
            problems += [f"{incident.messages[0].title}. {incident.alert.cause}" for incident in tracker.unresolved()]
        except STATE_ERRORS as error:
            problems.append(f"{tracker.name}: {error_summary(error)}")
    return Findings(problems, all(delivered))


def _check_pipeline(settings: Settings, spec: Spec, now: datetime, is_airflow_up: bool) -> None:
    """One whose state is damaged pages for that, and keeps no other from being checked."""
    incidents = Incidents.of(settings, spec.name)
    try:
        if is_airflow_up and not spec.schedule.asset:
            _check_started(settings, spec, now)
        check_freshness(settings, spec, now)
    except STATE_ERRORS as error:
        incidents.report(Alert(kind="state-down", day=str(now.date()), stage="reading", cause=error_summary(error)))
    else:
        incidents.resolve_kind("state-down", "The state can be read.")


def beat(url: str) -> None:
    """Feed a dead man's switch, which pages once this stops. Its URL is a secret."""
    try:
        httpx.get(url, timeout=30, trust_env=url.startswith("https")).raise_for_status()
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise FreshrankError(f"FRESHRANK_HEARTBEAT_URL did not take the heartbeat ({type(error).__name__}).") from None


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
    if not existed_at(incidents.workspace, "watchdog", scheduled, now):
        return
    if not (deadlines_of(incidents.workspace, day) or Versions(incidents.workspace).has_served(day)):
        cause = (
            f"The run of {scheduled:%Y-%m-%d %H:%M} UTC has not begun. "
            "Its DAG is paused or missing, or Airflow has no room for it."
        )
        incidents.report(Alert(kind="not-started", day=day, stage="wait", cause=cause))
