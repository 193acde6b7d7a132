"""The DAG that renews the live model's counters, sequences and joined tables between runs."""

from datetime import timedelta

from airflow.sdk import DAG, BaseOperator, MultipleCronTriggerTimetable

from freshrank.links import refresh_dag_id
from freshrank.operations.schedule import refresh_crons
from freshrank.pipelines import Pipeline
from freshrank_airflow.execution.refreshing import ReleaseSnapshotOperator, SnapshotPodOperator
from freshrank_airflow.monitoring.failures import resolve_task_failure, warn_task_failed

NOTES = """
Puts a snapshot of the newest logs behind the live weights, without training. It is skipped while no model is live.
Whatever fails, the live model goes on serving with the snapshot that it has, and you are paged once that is stale.

| red task | usual cause | what to do |
|---|---|---|
| `snapshot` | A file of the current period is half written, or many of its rows are unusable. | Its log names the file. The next run tries again. |
| `release` | A model server is down, or the snapshot has outgrown `serving.max_bundle_gb`. | Its log says which. The task is safe to clear. |
"""  # noqa: E501


def refresh_dag(pipeline: Pipeline) -> DAG:
    spec = pipeline.spec
    with DAG(
        refresh_dag_id(spec.name),
        schedule=MultipleCronTriggerTimetable(*refresh_crons(spec), timezone=spec.logs.timezone),
        catchup=False,
        max_active_runs=1,
        is_paused_upon_creation=False,
        default_args={
            "retries": 1,
            "retry_delay": timedelta(minutes=1),
            "execution_timeout": timedelta(hours=1),
            "on_failure_callback": warn_task_failed,
        },
        doc_md=NOTES,
        tags={"freshrank"},
    ) as dag:
        _snapshot_task(pipeline).set_downstream(
            ReleaseSnapshotOperator(task_id="release", pipeline=pipeline, on_success_callback=resolve_task_failure)
        )
    return dag


def _snapshot_task(pipeline: Pipeline) -> BaseOperator:
    if pipeline.settings.pods:
        return SnapshotPodOperator(task_id="snapshot", pipeline=pipeline)
    from freshrank_airflow.execution.spark_submit import SnapshotOperator

    return SnapshotOperator(task_id="snapshot", pipeline=pipeline)
