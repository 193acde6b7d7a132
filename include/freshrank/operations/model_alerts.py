"""Raises and resolves the alerts that depend on which model is live."""

from datetime import UTC, datetime

from freshrank.evaluation.live_quality import LiveQuality
from freshrank.history.clock import EPOCH, Clock, micros, moment
from freshrank.lifecycle.versions import Release, Version
from freshrank.links import override_dag_id, refresh_dag_id
from freshrank.operations.alerts import Alert, Kind
from freshrank.operations.incidents import ABOUT_A_RUN, Incident, Incidents
from freshrank.operations.schedule import scheduled_before, span
from freshrank.periods import Period, end_of, period_before
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.releases import ReleaseLog, challenger_of, live_snapshot
from freshrank.state.runs import Run, Versions
from freshrank.state.schedule import existed_at
from freshrank.state.workspace import Workspace


def announce(settings: Settings, spec: Spec, release: Release) -> None:
    """After a release, resolve the incidents that it ends. After a rollback, send a warning."""
    incidents = Incidents.of(settings, spec.name)
    announce_hold(settings, spec)
    incidents.resolve(
        lambda incident: incident.alert.dag == override_dag_id(spec.name) and incident.opened < release.at,
        f"Version {release.version} has gone live since.",
    )
    if release.action == "rollback":
        incidents.report(Alert(kind="rollback", day=release.day, stage="override", cause=release.explanation))
        return

    def is_over(incident: Incident) -> bool:
        kind = incident.alert.kind
        if kind == "stale-model":
            return not _is_late(spec, release.day, datetime.now(UTC))
        if kind in ("rollback", "withdrawn"):
            return incident.opened < release.at
        return kind in ABOUT_A_RUN and max(incident.days) <= release.day

    incidents.resolve(is_over, f"Version {release.version}, of {release.day}, went live.")
    resolve_fresh_features(incidents, datetime.now(UTC))


def announce_hold(settings: Settings, spec: Spec) -> None:
    """Warn of a held version that needs a person, and resolve what its run or the end of an earlier hold has ended."""
    incidents = Incidents.of(settings, spec.name)
    held = challenger_of(incidents.workspace)

    def has_ended(incident: Incident) -> bool:
        alert = incident.alert  # Those that earlier releases stored name no version.
        is_current = held and alert.day == held.version.day and alert.version in (None, held.number)
        return alert.kind == "held" and not is_current

    incidents.resolve(has_ended, "That hold has ended.")
    if held:
        day, cause = held.version.day, f"Version {held.number} is held. {held.hold.reason}"
        incidents.resolve(
            lambda incident: incident.alert.kind in ABOUT_A_RUN and max(incident.days) <= day,
            f"Version {held.number}, of {day}, passed the gate and is held.",
        )
        if held.hold.changes or held.hold.in_doubt or spec.release.mode != "canary":
            incidents.report(Alert(kind="held", day=day, stage="deploy", cause=cause, version=held.number))


def report_quality(settings: Settings, spec: Spec, quality: LiveQuality) -> None:
    """Page for a fall or for skew. Either is resolved only by a day on which it was measured and is gone."""
    incidents = Incidents.of(settings, spec.name)

    def follow(kind: Kind, cause: str | None, was_measured: bool) -> None:
        if cause:
            incidents.report(Alert(kind=kind, day=quality.day, stage="monitor", cause=cause))
        elif was_measured:
            incidents.resolve_kind(kind, f"On {quality.day} it was as usual.")

    follow("live-quality", quality.fall, quality.scores is not None)
    follow("skew", quality.skew, bool(quality.skews) or not spec.logs.served_score)


def is_stale(spec: Spec, live: Release, now: datetime, held: Version | None = None) -> bool:
    """Say whether two windows in a row have ended without a new model. A held one counts, for as long as a canary."""
    is_excused = (
        held and not _is_late(spec, held.day, now) and not _is_late(spec, live.day, now - spec.release.canary_length)
    )
    return _is_late(spec, live.day, now) and not is_excused


def _is_late(spec: Spec, day: Period, now: datetime) -> bool:
    return day < period_before(_last_but_one(spec, now), spec.logs.timezone, spec.logs.hourly)


def _last_but_one(spec: Spec, now: datetime) -> datetime:
    """Return when the earlier of the last two windows that have ended began."""
    return scheduled_before(spec, scheduled_before(spec, now - spec.schedule.window_length))


def check_freshness(settings: Settings, spec: Spec, now: datetime) -> None:
    incidents = Incidents.of(settings, spec.name)
    live = ReleaseLog(incidents.workspace).live
    is_established = existed_at(incidents.workspace, "watchdog", _last_but_one(spec, now), now)
    held = Versions(incidents.workspace).held()
    if not (live and is_stale(spec, live, now, held)):
        incidents.resolve_kind("stale-model", "The live model is recent.")
    elif is_established:
        age = span((now - end_of(live.day, spec.logs.timezone)).total_seconds())
        cause = f"The live model's logs ended {age} ago, and at least two windows have passed without a new one."
        cause += f" Version {held.number} is held." if held else ""
        incidents.report(Alert(kind="stale-model", day=live.day, stage="deploy", cause=cause))
    if live and (cutoff := _stale_cutoff(incidents.workspace, now)):
        age, dag = span((now - cutoff).total_seconds()), refresh_dag_id(spec.name) if spec.features.refresh else None
        cause = f"The live model's counters and sequences ended {age} ago, and it was trained on fresher ones."
        incidents.report(Alert(kind="stale-features", day=live.day, stage="refresh", cause=cause, dag=dag))
    resolve_fresh_features(incidents, now)


def resolve_fresh_features(incidents: Incidents, now: datetime) -> None:
    def is_over(incident: Incident) -> bool:
        return incident.alert.kind == "stale-features" and not _stale_cutoff(incidents.workspace, now)

    incidents.resolve(is_over, "The live features are recent.")


def _stale_cutoff(workspace: Workspace, now: datetime) -> datetime | None:
    """Return the live snapshot's cutoff if the two after it should both have been live by now."""
    live, snapshot = ReleaseLog(workspace).live, live_snapshot(workspace)
    if not (live and snapshot and snapshot.history):
        return None
    clock = Clock.of(Run(workspace, live.run).brief_plan.spec)
    due = clock.last_cutoff(micros(now - EPOCH) - clock.lag)
    first_missed = moment(clock.last_cutoff(due - 1))
    is_stale = snapshot.cutoff < first_missed and existed_at(workspace, "watchdog", first_missed, now)
    return snapshot.cutoff if is_stale else None
