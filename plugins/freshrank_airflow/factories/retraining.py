"""The DAG that retrains one pipeline. Its tasks and their order follow from the declared stages."""

from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, BaseOperator

from freshrank.links import dag_id
from freshrank.pipelines import Pipeline, find_pipelines
from freshrank.settings import GPU_POOL, load_settings
from freshrank.stages.declarations import GRAPH
from freshrank.stages.graph import Stage
from freshrank_airflow import assets
from freshrank_airflow.execution.operators import StageOperator
from freshrank_airflow.execution.sensor import LogsSensor
from freshrank_airflow.execution.spark_submit import SparkStageOperator
from freshrank_airflow.factories.refresh import refresh_dag
from freshrank_airflow.monitoring.failures import page_failure
from freshrank_airflow.priority import DeadlineFirst
from freshrank_airflow.run_params import PARAMS
from freshrank_airflow.window import deadline_alert

NOTES = """
Learns one day of logs, and releases the model if it passes the gate. Whatever fails, the live model goes on serving.
The *Models* page gives the cause, and any task may be cleared: work that is done is not done twice.

| red task | usual cause | what to do |
|---|---|---|
"""
SHORT_TASK = timedelta(minutes=30)


def retraining_dags() -> list[DAG]:
    """Make the DAG `retrain_NAME` for each spec, and `refresh_NAME` for each that has `features.refresh`."""
    pipelines = find_pipelines(load_settings())[0]
    return [*map(retraining_dag, pipelines), *(refresh_dag(each) for each in pipelines if each.spec.features.refresh)]


def retraining_dag(pipeline: Pipeline) -> DAG:
    spec = pipeline.spec
    triage = (f"| `{stage.name}` | {cause} | {remedy} |\n" for stage in GRAPH for cause, remedy in stage.triage)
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
        doc_md=NOTES + "".join(triage),
        tags={"freshrank"},
    ) as dag:
        tasks = {stage.name: _task(pipeline, stage) for stage in GRAPH}
        for name, task in tasks.items():
            task.set_upstream([tasks[before.name] for before in GRAPH.upstream(name)])
    return dag


def _task(pipeline: Pipeline, stage: Stage) -> BaseOperator:
    options: dict[str, Any] = {"execution_timeout": SHORT_TASK} if stage.is_short else {}
    settings = pipeline.settings
    if "gpu" in stage.needs or ("workers" in stage.needs and settings.train_slots > 1):
        options |= {"pool": GPU_POOL, "pool_slots": settings.train_slots}
        options |= {"queue": settings.train_queue, "executor_config": settings.train_executor_config}
    operator = LogsSensor if "logs" in stage.needs else SparkStageOperator if "spark" in stage.needs else StageOperator
    task: BaseOperator = operator(task_id=stage.name, pipeline=pipeline, **options)
    return task
