"""Callbacks for a task that has used up its retries. A DAG has them too, since either kind can go uncalled."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from airflow.sdk import Context

from freshrank.alerts.incidents import Incidents
from freshrank.alerts.messages import Kind, Trouble
from freshrank.deadlines import Deadline, deadlines
from freshrank.errors import FreshrankError, RefusedError, gist
from freshrank.ledger import Ledger
from freshrank.periods import period_before
from freshrank.pipelines import Pipeline
from freshrank_airflow.window import UNATTENDED


def page_failure(context: Context) -> None:
    """Whoever starts a backfill or a manual run is watching it, so those page nobody."""
    run = context["dag_run"]
    if run.run_type not in UNATTENDED:
        return
    pipeline = _pipeline(context["dag"].tasks[0])
    workspace, logs = pipeline.workspace, pipeline.spec.logs
    day = period_before(run.run_after, logs.timezone, logs.hourly)
    unrecorded = Deadline(day=day, scheduled=run.run_after, due=run.run_after, airflow_run=run.run_id)
    deadline = next((each for each in deadlines(workspace) if each.airflow_run == run.run_id), unrecorded)
    deadline.model_copy(update={"given_up": True}).record(workspace)
    kind: Kind = "failure"
    stage, cause = deadline.stage(workspace)[0], _exception(context)
    with suppress(FreshrankError):
        if (live := Ledger.read(workspace).live) and live.day > deadline.day:
            return
    for last in deadline.attempts(workspace)[-1:]:
        if last.seconds is None:
            killed = FreshrankError(
                f"The {stage} task was killed or lost, as happens when a machine runs out of memory."
            )
            last = last.fail(workspace, killed)
        if last.failure:
            kind = "refusal" if last.failure.exit_code == RefusedError.exit_code else "failure"
            cause = last.failure.message
    trouble = Trouble(kind=kind, day=deadline.day, stage=stage, cause=cause, airflow_run=run.run_id)
    Incidents.of(pipeline.settings, pipeline.spec.name).report(trouble)


def warn_chore_failed(context: Context) -> None:
    pipeline, run = _pipeline(context["task"]), context["dag_run"]
    day = datetime.now(UTC).date().isoformat()
    trouble = Trouble(
        kind="chore-failed",
        day=day,
        stage=run.dag_id,
        cause=_exception(context),
        dag=run.dag_id,
        airflow_run=run.run_id,
    )
    Incidents.of(pipeline.settings, pipeline.spec.name).report(trouble)


def resolve_chore(context: Context) -> None:
    pipeline, dag = _pipeline(context["task"]), context["dag_run"].dag_id
    incidents = Incidents.of(pipeline.settings, pipeline.spec.name)
    incidents.resolve(lambda incident: incident.trouble.dag == dag, "The task has succeeded since.")


def _pipeline(task: Any) -> Pipeline:
    found: Pipeline = task.pipeline
    return found


def _exception(context: Context) -> str:
    error = context.get("exception")
    return gist(error) if isinstance(error, BaseException) else "Airflow marked it as failed. See the task's log."
