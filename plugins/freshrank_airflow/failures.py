"""Callbacks for a task that has used up its retries. A DAG has them too, since either kind can go uncalled."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from airflow.sdk import Context

from freshrank.errors import FreshrankError, error_summary
from freshrank.operations.alerts import Alert, Kind
from freshrank.operations.incidents import STATE_ERRORS, Incidents
from freshrank.periods import period_before
from freshrank.pipelines import Pipeline
from freshrank.state.journal import Event, Journal
from freshrank.state.releases import ReleaseLog
from freshrank.state.schedule import Deadline, deadline_of_run
from freshrank.state.workspace import Workspace
from freshrank_airflow.run_params import UNATTENDED


def page_failure(context: Context) -> None:
    """Page for a failed run. Backfills and manual runs page nobody, since whoever started one is watching it."""
    run = context["dag_run"]
    if run.run_type not in UNATTENDED:
        return
    pipeline = pipeline_of(context["dag"].tasks[0])
    day = period_before(run.run_after, pipeline.spec.logs.timezone, pipeline.spec.logs.hourly)
    unrecorded = Deadline(day=day, scheduled=run.run_after, due=run.run_after, airflow_run=run.run_id)
    try:
        alert = _explained(pipeline.workspace, unrecorded, _exception(context))
    except STATE_ERRORS as error:
        cause = f"The run has failed, and its record cannot be read or written. {error_summary(error)}"
        alert = Alert(kind="failure", day=day, stage="unknown", cause=cause, airflow_run=run.run_id)
    if alert:
        Incidents.of(pipeline.settings, pipeline.spec.name).report(alert)


def _explained(workspace: Workspace, unrecorded: Deadline, cause: str) -> Alert | None:
    """Find the stage and its own message. Return None if a later day is live by now."""
    deadline = deadline_of_run(workspace, unrecorded.airflow_run) or unrecorded
    with suppress(FreshrankError):  # The disk may be full.
        deadline.model_copy(update={"given_up": True}).record(workspace)
    kind: Kind = "failure"
    stage = deadline.stage(workspace)[0]
    with suppress(FreshrankError):
        if (live := ReleaseLog(workspace).live) and live.day > deadline.day:
            return None
    for last in [attempt for attempt in deadline.attempts(workspace) if attempt.stage == stage][-1:]:
        if last.seconds is None:
            killed = FreshrankError(
                f"The {stage} task was killed or lost, as happens when a machine runs out of memory."
            )
            last = Journal(workspace).fail(last, killed)
        if last.failure:
            kind = "refusal" if last.failure.is_refusal else "failure"
            cause = last.failure.message
    return Alert(kind=kind, day=deadline.day, stage=stage, cause=cause, airflow_run=deadline.airflow_run)


def warn_task_failed(context: Context) -> None:
    pipeline, run = pipeline_of(context["task"]), context["dag_run"]
    day = datetime.now(UTC).date().isoformat()
    alert = Alert(
        kind="task-failed",
        day=day,
        stage=run.dag_id,
        cause=_exception(context),
        dag=run.dag_id,
        airflow_run=run.run_id,
    )
    with suppress(*STATE_ERRORS):
        title, by = f"A run of {run.dag_id} failed", getattr(run, "triggering_user_name", None)
        Event(kind="failure", title=title, detail=alert.cause, by=by, airflow_run=run.run_id).record(pipeline.workspace)
    Incidents.of(pipeline.settings, pipeline.spec.name).report(alert)


def resolve_task_failure(context: Context) -> None:
    pipeline, dag = pipeline_of(context["task"]), context["dag_run"].dag_id
    incidents = Incidents.of(pipeline.settings, pipeline.spec.name)
    incidents.resolve(
        lambda incident: (incident.alert.kind, incident.alert.dag) == ("task-failed", dag),
        "The task has succeeded since.",
    )


def pipeline_of(task: Any) -> Pipeline:
    pipeline: Pipeline = task.pipeline
    return pipeline


def _exception(context: Context) -> str:
    error = context.get("exception")
    return (
        error_summary(error) if isinstance(error, BaseException) else "Airflow marked it as failed. See the task's log."
    )
