"""The alerts that follow from what is live."""

from datetime import UTC, datetime

from freshrank.lifecycle.versions import Release
from freshrank.operations.alerts.incidents import ABOUT_A_RUN, Incident, Incidents
from freshrank.operations.alerts.messages import Alert
from freshrank.operations.schedule import scheduled_before, span
from freshrank.periods import end_of, period_before
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.releases import ReleaseLog


def announce(settings: Settings, spec: Spec, change: Release) -> None:
    """Call it once the change is made."""
    incidents = Incidents.of(settings, spec.name)
    if change.action == "rollback":
        incidents.report(Alert(kind="rollback", day=change.day, stage="override", cause=change.explanation))
        return

    def is_over(incident: Incident) -> bool:
        kind = incident.alert.kind
        if kind == "stale-model":
            return not is_stale(spec, change, datetime.now(UTC))
        if kind == "rollback":
            return incident.opened < change.at
        return kind in ABOUT_A_RUN and max(incident.days) <= change.day

    incidents.resolve(is_over, f"Version {change.version}, of {change.day}, went live.")


def is_stale(spec: Spec, live: Release, now: datetime) -> bool:
    """Whether two windows in a row have ended without a new model."""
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
