"""What the pages read from Airflow itself: which DAGs are paused, which runs are active, and what a user may do."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.base_user import BaseUser
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.utils.session import create_session
from sqlalchemy import select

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
