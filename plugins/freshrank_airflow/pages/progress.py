"""What the pages read from Airflow: a user's rights, paused DAGs, and the progress of the runs that are under way."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.base_user import BaseUser
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.session import create_session
from sqlalchemy import select

from freshrank.errors import InputError
from freshrank.operations.schedule import RuntimeEstimator, Size
from freshrank.periods import Period, parse_period, period_before
from freshrank.pipelines import Pipeline
from freshrank.settings import GPU_POOL
from freshrank.stages import RETRAINING, STAGES
from freshrank.state.journal import attempts
from freshrank.state.runs import Run
from freshrank.state.schedule import Waits, deadline_of_run
from freshrank_airflow.run_params import UNATTENDED


@dataclass(frozen=True)
class Task:
    state: str | None
    started: datetime | None
    pool: str


@dataclass(frozen=True)
class ActiveRun:
    dag: str
    id: str
    kind: str
    is_queued: bool
    asked: datetime
    logical_date: datetime | None
    conf: dict[str, Any]
    by: str | None
    tasks: dict[str, Task]


def is_paused(dag: str) -> bool | None:
    """Return None if Airflow does not have the DAG."""
    with create_session() as session:
        return session.scalar(select(DagModel.is_paused).where(DagModel.dag_id == dag, ~DagModel.is_stale))


def active_runs(dag: str, count: int) -> list[ActiveRun]:
    """Return the runs that have a window first, then the running and the queued ones, in the order of asking."""
    query = select(DagRun).where(DagRun.dag_id == dag, DagRun.state.in_(["queued", "running"]))
    order = DagRun.run_type.in_(UNATTENDED).desc(), DagRun.state.desc(), DagRun.run_after
    columns = select(TaskInstance.task_id, TaskInstance.state, TaskInstance.start_date, TaskInstance.pool)
    with create_session() as session:
        return [
            ActiveRun(
                dag=dag,
                id=run.run_id,
                kind=run.run_type,
                is_queued=run.state == "queued",
                asked=run.run_after,
                logical_date=run.logical_date,
                conf=dict(run.conf or {}),
                by=run.triggering_user_name,
                tasks={
                    name: Task(state, started, pool)
                    for name, state, started, pool in session.execute(columns.filter_by(dag_id=dag, run_id=run.run_id))
                },
            )
            for run in session.scalars(query.order_by(*order).limit(count)).all()
        ]


def may_trigger(user: BaseUser, dag: str) -> bool:
    details = DagDetails(id=dag, team_name=DagModel.get_team_name(dag))
    manager = get_auth_manager()
    return manager.is_authorized_dag(method="POST", access_entity=DagAccessEntity.RUN, details=details, user=user)


@dataclass(frozen=True)
class Progress:
    run: ActiveRun
    day: Period
    stage: str
    sentence: str
    is_waiting: bool
    due: datetime | None  # the end of its window
    forecast: datetime | None  # of its end, if it waits no longer

    @property
    def is_at_risk(self) -> bool:
        return self.due is not None and (self.forecast or datetime.now(UTC)) > self.due


def progress_of(pipeline: Pipeline, run: ActiveRun, estimator: RuntimeEstimator | None) -> Progress:
    workspace, now = pipeline.workspace, datetime.now(UTC)
    done = {name for name, task in run.tasks.items() if task.state == "success"}
    stage = next((name for name in STAGES if name not in done), STAGES[-1])
    task, day, wait = run.tasks.get(stage), _day_of(pipeline, run), Waits(workspace).of(run.id)
    state = task.state if task else None
    tried = [attempt for attempt in attempts(workspace, day) if attempt.owner == run.id]
    if is_waiting := bool(wait and stage == STAGES[0]):
        assert wait
        sentence = wait.explanation
    elif is_waiting := run.is_queued:
        sentence = "Airflow has queued the run. It starts when the DAG is not paused and earlier runs have made room."
    elif is_waiting := bool(task and state == "scheduled" and task.pool == GPU_POOL):
        sentence = f"The run waits for a slot in Airflow's pool {GPU_POOL}. If none comes free, check that pool's size."
    elif state == "up_for_retry":
        cause = tried[-1].failure.message if tried and tried[-1].failure else ""
        sentence = f"The stage {stage} has failed, and is about to be tried again. {cause}"
    elif state in ("running", "deferred"):
        sentence = f"The run is {RETRAINING[stage].activity}."
    else:
        sentence = f"Airflow has yet to start the stage {stage}."
    forecast = None
    if estimator:
        planned = [attempt.source for attempt in tried if RETRAINING[attempt.stage].has_run and attempt.source]
        size = Size.of(Run(workspace, planned[-1]).brief_plan) if planned else estimator.expected()
        is_working = stage != STAGES[0] and state in ("running", "deferred")
        began = task.started if task and task.started and is_working else now
        later = max(
            (estimator.seconds_from(following.name, size) for following in RETRAINING.downstream(stage)), default=0
        )
        if stage == STAGES[0]:  # Earlier runs' waits say nothing about this one's.
            forecast = now + timedelta(seconds=later)
        else:
            whole = timedelta(seconds=estimator.seconds_from(stage, size))
            forecast = max(began + whole, now + timedelta(seconds=later))
    due = run.asked + pipeline.spec.schedule.window_length if run.kind in UNATTENDED else None
    return Progress(run, day, stage, sentence, is_waiting, due, forecast)


def _day_of(pipeline: Pipeline, run: ActiveRun) -> Period:
    logs = pipeline.spec.logs
    if run.kind == "asset_triggered" and (deadline := deadline_of_run(pipeline.workspace, run.id)):
        return deadline.day
    try:
        return parse_period(str(run.conf.get("day")).strip())
    except InputError:
        return period_before(run.logical_date or run.asked, logs.timezone, logs.hourly)
