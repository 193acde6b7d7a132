"""Raises and resolves the alerts that depend on which model is live."""

from datetime import UTC, datetime

from freshrank.lifecycle.versions import Release
from freshrank.operations.alerts.incidents import ABOUT_A_RUN, Incident, Incidents
from freshrank.operations.alerts.messages import Alert
from freshrank.operations.schedule import scheduled_before, span
from freshrank.periods import end_of, period_before
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.releases import ReleaseLog


def announce(settings: Settings, spec: Spec, release: Release) -> None:
    """After a release, resolve the incidents that it ends. After a rollback, send a warning."""
    incidents = Incidents.of(settings, spec.name)
    if release.action == "rollback":
        incidents.report(Alert(kind="rollback", day=release.day, stage="override", cause=release.explanation))
        return

    def is_over(incident: Incident) -> bool:
        kind = incident.alert.kind
        if kind == "stale-model":
            return not is_stale(spec, release, datetime.now(UTC))
        if kind == "rollback":
            return incident.opened < release.at
        return kind in ABOUT_A_RUN and max(incident.days) <= release.day

    incidents.resolve(is_over, f"Version {release.version}, of {release.day}, went live.")


def is_stale(spec: Spec, live: Release, now: datetime) -> bool:
    """Say whether two windows in a row have ended without a new model."""
    last_but_one = scheduled_before(spec, scheduled_before(spec, now - spec.schedule.window_length))
    return live.day < period_before(last_but_one, spec.logs.timezone, spec.logs.hourly)


def check_freshness(settings: Settings, spec: Spec, now: datetime) -> None:
    incidents = Incidents.of(settings, spec.name)
    live = ReleaseLog(incidents.workspace).live
    if live and is_stale(spec, live, now):
        age = span((now - end_of(live.day, spec.logs.timezone)).total_seconds())
        cause = f"The live model's logs ended {age} ago, and at least two windows have passed without a new one."
        incidents.report(Alert(kind="stale-model", day=live.day, stage="deploy", cause=cause))
    else:
        incidents.resolve(lambda incident: incident.alert.kind == "stale-model", "The live model is recent.")
