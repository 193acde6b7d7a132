"""Warns when the logs are late, or when a run that the schedule or an asset started may miss its window."""

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

from freshrank.errors import InputError
from freshrank.logs.source import Source
from freshrank.operations.alerts import Alert, Kind
from freshrank.operations.incidents import STATE_ERRORS, Incidents, IncidentStore
from freshrank.operations.schedule import RuntimeEstimator, Size, span
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.stages import DATASET, MODEL, RETRAINING
from freshrank.state.runs import Run, Versions
from freshrank.state.schedule import Deadline, Wait, Waits, existed_at
from freshrank.state.workspace import Workspace, open_workspace

log = logging.getLogger("freshrank")
LATE_AFTER = 0.2  # of the window
STARTING_TIME = timedelta(minutes=5)  # that a scheduler may take to start a run


def note_waiting(settings: Settings, spec: Spec, deadline: Deadline, arrived: bool) -> float:
    """Record the deadline, and warn if the logs are late. Return the seconds until they would become so."""
    deadline.record(workspace := open_workspace(settings, spec.name))
    with never_failing():
        # Past the window, the page for not starting stands for the miss as well.
        over = ["late-logs"] * arrived + ["not-started"] * (deadline.seconds_left > 0)
        Incidents.of(settings, spec.name).resolve(
            lambda incident: incident.alert.kind in over and max(incident.days) <= deadline.day,
            f"The run for {deadline.day} has {'its logs' if arrived else 'begun'}.",
        )
        if arrived:
            return math.inf
        spare, needed = _time_to_wait(workspace, spec, deadline)
        if spare >= 0:
            return spare
        cause = (
            f"The logs are not complete at {Source(spec.logs).listing(deadline.day).path}, with "
            f"{span(max(deadline.seconds_left, 0))} of the window left."
        )
        usual = f" A usual run needs {span(needed)}." if needed else ""
        report_window(settings, spec.name, deadline, "late-logs", "wait", cause + usual)
    return math.inf


def warn_if_held_up(settings: Settings, spec: Spec, deadline: Deadline, explanation: str) -> None:
    """Warn if a run that has its logs has waited as long for another run as would make its logs late."""
    with never_failing():
        if _time_to_wait(open_workspace(settings, spec.name), spec, deadline)[0] < 0:
            report_window(settings, spec.name, deadline, "window-at-risk", "wait", explanation)


def _time_to_wait(workspace: Workspace, spec: Spec, deadline: Deadline) -> tuple[float, float]:
    """Return the seconds that a run may still wait without a warning, and those that a usual run then needs."""
    estimator, window = RuntimeEstimator.recent(workspace), spec.schedule.window_length.total_seconds()
    needed = estimator.seconds_from(RETRAINING.producer(DATASET).name, estimator.expected()) if estimator else 0
    return deadline.seconds_left - max(needed, (1 - LATE_AFTER) * window), needed


def announce_wait(workspace: Workspace, spec: Spec, day: Period, until: datetime, airflow_run: str | None) -> str:
    """Say what a run without logs is waiting for, and record that for the Models page."""
    cause = Source(spec.logs).shortfall(day, datetime.now(UTC)) or "They are not marked as complete."
    explanation = (
        f"The run waits for the logs of {day} until {until.astimezone(UTC):%Y-%m-%d %H:%M} UTC, and then fails. "
        f"{cause} It goes on by itself when they arrive. If the day is a mistake, mark the run as failed."
    )
    if airflow_run:
        with never_failing():
            wait = Wait(airflow_run=airflow_run, day=day, needs="logs", explanation=explanation, until=until)
            Waits(workspace).begin(wait)
    return explanation


def is_before_its_time(workspace: Workspace, scheduled: datetime, made: datetime, window: timedelta) -> bool:
    """Tell whether Airflow made this scheduled run for a time at which the DAG had never been switched on.

    If the watchdog has paged for a run that did not start, the DAG was switched on in order to get that run.
    """
    is_wanted = any(incident.alert.kind == "not-started" for incident in IncidentStore(workspace).worth_showing())
    since = scheduled if is_wanted else made - min(STARTING_TIME, window / 2)
    return not existed_at(workspace, "scheduler", scheduled, since)


def never_arrived(spec: Spec, day: Period) -> InputError:
    source = Source(spec.logs)
    path, cause = source.listing(day).path, source.shortfall(day, datetime.now(UTC)) or ""
    return InputError(
        f"The logs for {day} did not arrive at {path} in time. Clear this task once they do. {cause}".strip()
    )


def seconds_between_looks(spec: Spec) -> float:
    return min(spec.schedule.window_length.total_seconds() / 10, 60)


@contextmanager
def watching_window(
    settings: Settings, spec: Spec, deadline: Deadline | None, stage: str, source: str | None
) -> Iterator[None]:
    """Warn if the rest of the run will not fit, or as soon as this stage has used up the later ones' time."""
    timer = None
    with never_failing():
        if deadline and (left := warn_if_at_risk(settings, spec, deadline, stage, source)):
            cause = f"{stage} is taking longer than forecast, and the stages after it no longer fit the window."
            arguments = settings, spec.name, deadline, "window-at-risk", stage, cause
            timer = threading.Timer(left, report_window, arguments)
            timer.daemon = True
            timer.start()
    try:
        yield
    finally:
        if timer:
            timer.cancel()
            timer.join()


def warn_if_at_risk(settings: Settings, spec: Spec, deadline: Deadline, stage: str, source: str | None) -> float | None:
    """Warn if the run will not fit its window. If it will, return the seconds that this stage may take.

    Return None if there is no forecast, or no stage follows.
    """
    workspace = open_workspace(settings, spec.name)
    if (
        "logs" in RETRAINING[stage].needs
        or deadline.seconds_left <= 0
        or not (estimator := RuntimeEstimator.recent(workspace))
    ):
        return None
    if not RETRAINING[stage].has_run:
        logs = spec.logs
        log_bytes = Source(logs).listing(deadline.day).size
        size = estimator.expected(log_bytes if logs.by_day else None, log_bytes)
    else:
        size = Size.of(Run(workspace, source or "").brief_plan)
    needed, left = estimator.seconds_from(stage, size), deadline.seconds_left
    if needed <= left:
        later = [estimator.seconds_from(following.name, size) for following in RETRAINING.downstream(stage)]
        return left - max(later) if later else None
    cause = f"The run needs about {span(needed)} more, and has {span(left)}."
    if RETRAINING.producer(MODEL) in (RETRAINING[stage], *RETRAINING.descendants(stage)):
        cause += f" Of about {size.train_rows:,.0f} rows, training will learn the newest that fit, if any do."
    report_window(settings, spec.name, deadline, "window-at-risk", stage, cause)
    return None


@contextmanager
def never_failing() -> Iterator[None]:
    """Log errors without raising them, because a failed forecast or alert is no reason to stop a run."""
    try:
        yield
    except Exception:
        log.exception("A forecast or an alert failed")


def report_window(settings: Settings, name: str, deadline: Deadline, kind: Kind, stage: str, cause: str) -> None:
    with suppress(*STATE_ERRORS):
        if Versions(open_workspace(settings, name)).has_served(deadline.day):
            return
    alert = Alert(kind=kind, day=deadline.day, stage=stage, cause=cause, airflow_run=deadline.airflow_run)
    Incidents.of(settings, name).report(alert)
