"""One Airflow DAG that looks after every pipeline."""

from datetime import timedelta

from airflow.sdk import DAG, CronTriggerTimetable

from freshrank.links import HOUSEKEEPING
from freshrank.pipelines import find_pipelines
from freshrank.settings import load_settings
from freshrank_airflow.failures import resolve_chore, warn_chore_failed
from freshrank_airflow.housekeeping import HousekeepingOperator

TRIAGE = """
Each hour, for each pipeline: pages if the live model is stale, sends the alerts that a target has not taken, and
removes records and checkpoints older than `FRESHRANK_RETENTION_DAYS`, except those that are still needed.

If a task is red, its log names the file that could not be read or removed. Training and serving go on meanwhile, but
the disk fills. The task is safe to clear.
"""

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
        "on_failure_callback": warn_chore_failed,
        "on_success_callback": resolve_chore,
    },
    doc_md=TRIAGE,
    tags={"freshrank"},
):
    for found in find_pipelines(load_settings())[0]:
        HousekeepingOperator(task_id=found.spec.name, pipeline=found)
