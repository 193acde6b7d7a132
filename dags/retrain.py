"""One Airflow DAG for each spec in FRESHRANK_PIPELINES."""

from datetime import timedelta

from airflow.sdk import DAG, chain

from freshrank.links import dag_id
from freshrank.pipelines import Pipeline, find_pipelines
from freshrank.settings import load_settings
from freshrank_airflow import assets, operators
from freshrank_airflow.failures import page_failure
from freshrank_airflow.priority import DeadlineFirst
from freshrank_airflow.run_params import PARAMS
from freshrank_airflow.sensor import LogsSensor
from freshrank_airflow.window import deadline_alert
from freshrank_jobs.local.airflow import GPU_POOL

TRIAGE = """
Learns one day of logs, and releases the model if it passes the gate. Whatever fails, the live model goes on serving.
The *Models* page gives the cause, and any task may be cleared: work that is done is not done twice.

| red task | usual cause | what to do |
|---|---|---|
| `wait` | the logs are late | once they land, clear the task |
| `extract` | a column or format changed | correct the logs or the spec, then clear the task |
| `check` | **the day differs from recent ones** | deliver it again, or `freshrank readmit` it; clear from `extract` |
| `plan` | damaged records, too few rows, or MLflow is down | follow the message, then clear from `extract` |
| `train` | out of memory | lower `FRESHRANK_TABLE_MEMORY`, then clear the task |
| `train` | out of time | lower `train.history`, then clear from `extract` |
| `train` never starts | the `gpu` pool is missing, full or too small | `airflow pools set gpu N GPUs`, one a worker |
| `deploy` | the live model changed meanwhile | clear from `plan` |
| `deploy` | **the gate refused the model** | read `report.html` in its MLflow run |
| `deploy` | a server is down, slow or cannot load it | mend the server, then clear the task |
"""
SHORT_TASK = timedelta(minutes=30)


def retraining_dag(pipeline: Pipeline) -> DAG:
    spec, settings = pipeline.spec, pipeline.settings
    with DAG(
        dag_id(spec.name),
        schedule=assets.trigger(spec),
        catchup=False,
        max_active_runs=1,
        params=PARAMS,
        deadline=[deadline_alert(spec)],
        on_failure_callback=page_failure,
        default_args={
            "retries": 2,
            "retry_delay": timedelta(minutes=1),
            "execution_timeout": max(spec.schedule.window_length, SHORT_TASK),
            "on_failure_callback": page_failure,
            "weight_rule": f"{DeadlineFirst.__module__}.{DeadlineFirst.__name__}",
        },
        doc_md=TRIAGE,
        tags={"freshrank"},
    ) as dag:
        chain(
            LogsSensor(task_id="wait", pipeline=pipeline),
            operators.ExtractOperator(task_id="extract", pipeline=pipeline),
            operators.CheckOperator(task_id="check", pipeline=pipeline),
            operators.PlanOperator(task_id="plan", pipeline=pipeline),
            operators.StageOperator(
                task_id="train",
                pipeline=pipeline,
                pool=GPU_POOL,
                pool_slots=settings.train_slots,
                queue=settings.train_queue,
                executor_config=settings.train_executor_config,
            ),
            operators.StageOperator(task_id="evaluate", pipeline=pipeline),
            operators.StageOperator(task_id="gate", pipeline=pipeline, execution_timeout=SHORT_TASK),
            operators.RegisterOperator(task_id="register", pipeline=pipeline, execution_timeout=SHORT_TASK),
            operators.DeployOperator(task_id="deploy", pipeline=pipeline, execution_timeout=SHORT_TASK),
        )
    return dag


for found in find_pipelines(load_settings())[0]:
    retraining_dag(found)
