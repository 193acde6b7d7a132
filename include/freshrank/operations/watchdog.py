"""Finds the problems that Airflow cannot report itself, and gives the pipelines' health to Prometheus.

It reads only Airflow's open health route and the state.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import httpx
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from freshrank.errors import FreshrankError, error_summary
from freshrank.links import HOUSEKEEPING
from freshrank.operations.alerts import Alert
from freshrank.operations.incidents import STATE_ERRORS, Incidents
from freshrank.operations.model_alerts import check_freshness
from freshrank.operations.schedule import scheduled_before
from freshrank.periods import end_of, period_before
from freshrank.pipelines import SHARED, Pipeline, known_pipelines
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.journal import recent_history, recent_quality
from freshrank.state.releases import ReleaseLog, live_snapshot
from freshrank.state.runs import Versions
from freshrank.state.schedule import deadlines_of, existed_at

GRACE = timedelta(minutes=15)
# The triggerer sends the page for a missed window, and the DAG processor that for a killed task.
COMPONENTS = ("metadatabase", "scheduler", "triggerer", "dag_processor")
log = logging.getLogger("freshrank")
# Each gauge has the label `pipeline`, and the others that are given here.
GAUGES = {
    "state_readable": ("Whether the pipeline's state could be read.", []),
    "live_version": ("The version that is live.", []),
    "live_since_timestamp_seconds": ("When it went live.", []),
    "live_logs_timestamp_seconds": ("The end of the logs that it was made from.", []),
    "live_features_timestamp_seconds": ("The cutoff of its counters and sequences.", []),
    "live_quality": ("How it did on the newest period that it had not learnt.", ["metric"]),
    "stage_duration_seconds": ("Each stage's time in the newest run that has ended.", ["stage"]),
    "open_incidents": ("The alerts that have not been resolved.", ["kind"]),
}
Sample = tuple[str, list[str], float]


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


class PipelineMetrics(Collector):
    """The pipelines' freshness, stage times, live quality and incidents, read from the state at each scrape."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def describe(self) -> list[GaugeMetricFamily]:
        return list(_gauges().values())

    def collect(self) -> Iterator[GaugeMetricFamily]:
        gauges = _gauges()
        for pipeline in known_pipelines(self._settings)[0]:
            try:
                samples: list[Sample] = [*_samples(pipeline), ("state_readable", [], 1)]
            except STATE_ERRORS as error:
                log.warning("%s", error)
                samples = [("state_readable", [], 0)]
            for name, labels, value in samples:
                gauges[name].add_metric([pipeline.spec.name, *labels], value)
        yield from gauges.values()


def _gauges() -> dict[str, GaugeMetricFamily]:
    return {
        name: GaugeMetricFamily(f"freshrank_{name}", meaning, labels=["pipeline", *labels])
        for name, (meaning, labels) in GAUGES.items()
    }


def _samples(pipeline: Pipeline) -> Iterator[Sample]:
    workspace, spec = pipeline.workspace, pipeline.spec
    if live := ReleaseLog(workspace).live:
        yield "live_version", [], live.version
        yield "live_since_timestamp_seconds", [], live.at.timestamp()
        yield "live_logs_timestamp_seconds", [], end_of(live.day, spec.logs.timezone).timestamp()
    if (snapshot := live_snapshot(workspace)) and snapshot.history:
        yield "live_features_timestamp_seconds", [], snapshot.cutoff.timestamp()
    for quality in recent_quality(workspace)[-1:]:
        yield from (("live_quality", [name.removeprefix("live.")], value) for name, value in quality.metrics.items())
    for run in recent_history(workspace, 1)[-1:]:
        yield from (("stage_duration_seconds", [stage], seconds) for stage, seconds in run.seconds.items())
    kinds = Counter[str](incident.alert.kind for incident in Incidents.of(pipeline.settings, spec.name).unresolved())
    yield from (("open_incidents", [kind], count) for kind, count in kinds.items())
