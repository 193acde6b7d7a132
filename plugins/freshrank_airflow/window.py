"""The window of a run that the schedule or an asset started: a warning when it is at risk, a page when it is missed."""

import asyncio
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from airflow.sdk import Context
from airflow.sdk.definitions.callback import AsyncCallback
from airflow.sdk.definitions.deadline import BaseDeadlineReference, DeadlineAlert, deadline_reference

from freshrank.alerts.incidents import Incidents
from freshrank.alerts.messages import Kind, Trouble
from freshrank.deadlines import Deadline, deadlines, span
from freshrank.forecast import Pace, Size
from freshrank.history import UNPLANNED_STAGES
from freshrank.journal import STAGES
from freshrank.ledger import Ledger
from freshrank.periods import period_before
from freshrank.pipelines import Pipeline
from freshrank.runs import Run
from freshrank.settings import Settings, load_settings
from freshrank.sources import list_day
from freshrank.spec import Spec
from freshrank.workspace import Workspace
from freshrank_airflow.run_params import log_day

log = logging.getLogger("freshrank")
# A backfill may reuse a scheduled run and keep its id, so only the type tells them apart.
UNATTENDED = ("scheduled", "asset_triggered")
LATE_AFTER = 0.2  # of the window


@deadline_reference()
class ScheduledTime(BaseDeadlineReference):
    """Airflow's own references page for every day of a backfill, or break Clear."""

    required_kwargs = {"dag_id", "run_id"}

    def _evaluate_with(self, *, session: Any, dag_id: str, run_id: str) -> datetime | None:
        from airflow.models import DagRun

        kind, scheduled = session.query(DagRun.run_type, DagRun.run_after).filter_by(dag_id=dag_id, run_id=run_id).one()
        return scheduled if kind in UNATTENDED else None


def deadline_alert(spec: Spec) -> DeadlineAlert:
    # The callback gets what it needs of the spec, so that a spec that has since been broken cannot silence it.
    known = {"name": spec.name, "timezone": spec.logs.timezone, "hourly": spec.logs.hourly}
    return DeadlineAlert(ScheduledTime(), spec.schedule.window_length, AsyncCallback(page_missed, known), "window")


async def page_missed(context: dict[str, Any], name: str, timezone: str, hourly: bool) -> None:
    run = context["dag_run"]
    if run["state"] == "success" or run["run_type"] not in UNATTENDED:
        return
    settings, scheduled = load_settings(), datetime.fromisoformat(run["run_after"])

    def page() -> None:
        workspace, due = Workspace.of(settings, name), datetime.fromisoformat(str(context["deadline"]["deadline_time"]))
        recorded = next((each for each in deadlines(workspace) if each.airflow_run == run["dag_run_id"]), None)
        day = period_before(scheduled, timezone, hourly)
        deadline = recorded or Deadline(day=day, scheduled=scheduled, due=due, airflow_run=run["dag_run_id"])
        stage, begun = deadline.stage(workspace)
        state = (
            "has failed" if run["state"] == "failed" else "is still going" if begun and recorded else "has not begun"
        )
        cause = (
            f"The window of {span((due - scheduled).total_seconds())} ended at {due:%H:%M} UTC, and {stage} {state}."
        )
        _report(settings, name, deadline, "window-missed", stage, cause)

    await asyncio.to_thread(page)


def deadline_for(pipeline: Pipeline, context: Context) -> Deadline | None:
    run, spec = context["dag_run"], pipeline.spec
    if run.run_type not in UNATTENDED:
        return None
    due = run.run_after + spec.schedule.window_length
    return Deadline(day=log_day(context, spec.logs), scheduled=run.run_after, due=due, airflow_run=run.run_id)


def note_waiting(pipeline: Pipeline, deadline: Deadline, arrived: bool) -> None:
    """For each look at the logs."""
    deadline.record(pipeline.workspace)
    with never_failing():
        # Past the window, the page for not starting stands for the miss as well.
        over = ["late-logs"] * arrived + ["not-started"] * (deadline.seconds_left > 0)
        Incidents.of(pipeline.settings, pipeline.spec.name).resolve(
            lambda incident: incident.trouble.kind in over and max(incident.days) <= deadline.day,
            f"The run for {deadline.day} has {'its logs' if arrived else 'begun'}.",
        )
        if arrived:
            return
        pace, window = Pace.recent(pipeline.workspace), pipeline.spec.schedule.window_length.total_seconds()
        needed = pace.seconds_from("extract", pace.expected()) if pace else 0
        if deadline.seconds_left < max(needed, (1 - LATE_AFTER) * window):
            cause = (
                f"The logs are not complete at {list_day(pipeline.spec.logs, deadline.day).path}, with "
                f"{span(max(deadline.seconds_left, 0))} of the window left."
            )
            usual = f" A usual run needs {span(needed)}." if pace else ""
            _report(pipeline.settings, pipeline.spec.name, deadline, "late-logs", "wait", cause + usual)


@contextmanager
def guarding(pipeline: Pipeline, context: Context, stage: str, source: str | None) -> Iterator[None]:
    """Warns if the rest of the run will not fit, or as soon as this stage has used up what the later ones need."""
    timer = None
    with never_failing():
        deadline = deadline_for(pipeline, context)
        if deadline and (left := warn_if_at_risk(pipeline, deadline, stage, source)):
            cause = f"{stage} is taking longer than forecast, and the stages after it no longer fit the window."
            arguments = pipeline.settings, pipeline.spec.name, deadline, "window-at-risk", stage, cause
            timer = threading.Timer(left, _report, arguments)
            timer.daemon = True
            timer.start()
    try:
        yield
    finally:
        if timer:
            timer.cancel()
            timer.join()


def warn_if_at_risk(pipeline: Pipeline, deadline: Deadline, stage: str, source: str | None) -> float | None:
    """If all is well, and there are stages after this one, returns the seconds that it may take."""
    if stage == "wait" or deadline.seconds_left <= 0 or not (pace := Pace.recent(pipeline.workspace)):
        return None
    if stage in UNPLANNED_STAGES:
        logs = pipeline.spec.logs
        log_bytes = list_day(logs, deadline.day).size
        size = pace.expected(log_bytes if logs.by_day else None, log_bytes)
    else:
        size = Size.of(Run(pipeline.workspace, source or "").plan)
    needed, left = pace.seconds_from(stage, size), deadline.seconds_left
    if needed <= left:
        return left - pace.seconds_from(STAGES[STAGES.index(stage) + 1], size) if stage != STAGES[-1] else None
    cause = f"The run needs about {span(needed)} more, and has {span(left)}."
    if STAGES.index(stage) <= STAGES.index("train"):
        cause += f" Of about {size.train_rows:,.0f} rows, training will learn the newest that fit, if any do."
    _report(pipeline.settings, pipeline.spec.name, deadline, "window-at-risk", stage, cause)
    return None


@contextmanager
def never_failing() -> Iterator[None]:
    """Trouble with a forecast or an alert is no reason to stop a run."""
    try:
        yield
    except Exception:
        log.exception("A forecast or an alert failed")


def _report(settings: Settings, name: str, deadline: Deadline, kind: Kind, stage: str, cause: str) -> None:
    live = Ledger.read(Workspace.of(settings, name)).live
    if not (live and live.day >= deadline.day):
        trouble = Trouble(kind=kind, day=deadline.day, stage=stage, cause=cause, airflow_run=deadline.airflow_run)
        Incidents.of(settings, name).report(trouble)
