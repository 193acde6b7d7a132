"""The one DAG that looks after every pipeline."""

from datetime import timedelta

from airflow.sdk import DAG, CronTriggerTimetable

from freshrank.links import HOUSEKEEPING
from freshrank_airflow.execution.housekeeping import HousekeepingOperator
from freshrank_airflow.factories.specs import Specs, pipelines_in
from freshrank_airflow.monitoring.failures import resolve_task_failure, warn_task_failed

NOTES = """
Each hour, for each pipeline: removes the records, checkpoints and models that are past their retention and no longer
needed, pages if the live model is stale, and sends the alerts that a target has not taken.

If a task is red, its log names what could not be read or removed. Training and serving go on meanwhile, but the disk
fills. The task is safe to clear.
"""


def housekeeping_dag(specs: Specs = None) -> DAG:
    """Make the DAG `freshrank_housekeeping`, which has a task for each spec."""
    with DAG(
        HOUSEKEEPING,
        schedule=CronTriggerTimetable("40 * * * *", timezone="UTC"),
        catchup=False,
        max_active_runs=1,
        is_paused_upon_creation=False,
        default_args={
            "retries": 2,
            "retry_delay": timedelta(minutes=1),
            "execution_timeout": timedelta(minutes=30),
            "on_failure_callback": warn_task_failed,
            "on_success_callback": resolve_task_failure,
        },
        doc_md=NOTES,
        tags={"freshrank"},
    ) as dag:
        for pipeline in pipelines_in(specs):
            HousekeepingOperator(task_id=pipeline.spec.name, pipeline=pipeline)
    return dag
