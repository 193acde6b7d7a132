"""One Airflow DAG for each spec in FRESHRANK_PIPELINES."""

from datetime import timedelta

from airflow.sdk import DAG, CronTriggerTimetable, chain

from freshrank.settings import load_settings
from freshrank_airflow.operators import ExtractOperator, LogsSensor, StageOperator
from freshrank_airflow.pipelines import Pipeline, find_pipelines
from freshrank_airflow.run_params import PARAMS
from freshrank_jobs.local.airflow import GPU_POOL, dag_id

TRIAGE = """
Learns one day of logs, and releases the model if it passes the gate. Whatever fails, the live model goes on serving.
`freshrank status SPEC` gives the cause, and any task may be cleared: work that is done is not done twice.

| red task | usual cause | what to do |
|---|---|---|
| `wait` | the logs are late | once they land, clear the task |
| `extract` | a column or format changed | correct the logs or the spec, then clear the task |
| `check` | **the day differs from recent ones** | deliver it again, or `freshrank readmit` it; clear from `extract` |
| `plan` | damaged records, too few rows, or MLflow is down | follow the message, then clear from `extract` |
| `train` | out of memory | lower `FRESHRANK_TABLE_MEMORY`, then clear the task |
| `train` | out of time | lower `train.history`, then clear from `extract` |
| `train` never starts | the `gpu` pool is missing or full | `airflow pools set gpu 1 GPUs` |
| `deploy` | a backfill ran days at once | clear from `plan`; give backfills one active run |
| `deploy` | **the gate refused the model** | read `report.html` in its MLflow run |
| `deploy` | a server is down, slow or cannot load it | mend the server, then clear the task |
"""
SHORT_TASK = timedelta(minutes=30)


def retraining_dag(pipeline: Pipeline) -> DAG:
    spec, settings = pipeline.spec, pipeline.settings
    window = spec.schedule.window_length
    with DAG(
        dag_id(spec.name),
        schedule=CronTriggerTimetable(spec.cron, timezone=spec.logs.timezone),
        catchup=False,
        max_active_runs=1,
        params=PARAMS,
        default_args={"retries": 2, "retry_delay": timedelta(minutes=1), "execution_timeout": max(window, SHORT_TASK)},
        doc_md=TRIAGE,
        tags={"freshrank"},
    ) as dag:
        chain(
            LogsSensor(task_id="wait", pipeline=pipeline, poke_interval=60, timeout=window),
            ExtractOperator(task_id="extract", pipeline=pipeline),
            StageOperator(task_id="check", pipeline=pipeline),
            StageOperator(task_id="plan", pipeline=pipeline),
            StageOperator(
                task_id="train",
                pipeline=pipeline,
                pool=GPU_POOL,
                queue=settings.train_queue,
                executor_config=settings.train_executor_config,
            ),
            StageOperator(task_id="evaluate", pipeline=pipeline),
            StageOperator(task_id="gate", pipeline=pipeline, execution_timeout=SHORT_TASK),
            StageOperator(task_id="register", pipeline=pipeline, execution_timeout=SHORT_TASK),
            StageOperator(task_id="deploy", pipeline=pipeline, execution_timeout=SHORT_TASK),
        )
    return dag


for found in find_pipelines(load_settings()):
    retraining_dag(found)
