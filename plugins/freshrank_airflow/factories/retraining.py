"""The DAG that retrains one pipeline. Its tasks and their order follow from the declared stages."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, BaseOperator

from freshrank.links import dag_id
from freshrank.pipelines import Pipeline
from freshrank.settings import Settings
from freshrank.stages.declarations import GRAPH
from freshrank.stages.graph import Stage
from freshrank_airflow import assets
from freshrank_airflow.execution.operators import StageOperator
from freshrank_airflow.execution.sensor import LogsPodOperator, LogsSensor
from freshrank_airflow.factories.placement import on_gpus
from freshrank_airflow.factories.refresh import refresh_dag
from freshrank_airflow.factories.specs import Specs, pipelines_in
from freshrank_airflow.monitoring.failures import page_failure
from freshrank_airflow.priority import DeadlineFirst
from freshrank_airflow.run_params import PARAMS
from freshrank_airflow.window import deadline_alert

NOTES = """
Learns one day of logs, and releases the model if it passes the gate. Whatever fails, the live model goes on serving.
The *Models* page gives the cause, and any task may be cleared: work that is done is not done twice.

To learn several past days, use *Learn days* on the Models page, which takes the days of the logs. Airflow's own backfill
form takes the times of runs instead, and each run learns the day before its time.

| red task | usual cause | what to do |
|---|---|---|
"""  # noqa: E501
SHORT_TASK = timedelta(minutes=30)
# Any of them may wait for its logs, but they take turns to work.
RUNS_AT_ONCE = 16


def retraining_dags(specs: Specs = None) -> list[DAG]:
    """Make the DAG `retrain_NAME` for each spec, and `refresh_NAME` for each that has `features.refresh`."""
    pipelines = pipelines_in(specs)
    return [*map(retraining_dag, pipelines), *(refresh_dag(each) for each in pipelines if each.spec.features.refresh)]


def retraining_dag(pipeline: Pipeline) -> DAG:
    spec = pipeline.spec
    triage = (f"| `{stage.name}` | {cause} | {remedy} |\n" for stage in GRAPH for cause, remedy in stage.triage)
    with DAG(
        dag_id(spec.name),
        schedule=assets.trigger(spec),
        catchup=False,
        max_active_runs=RUNS_AT_ONCE,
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
    if "gpu" in stage.needs or ("workers" in stage.needs and settings.train_slots > 1 and not settings.pods):
        options |= on_gpus(settings, settings.train_slots)
    return _operator(settings, stage)(task_id=stage.name, pipeline=pipeline, **options)


def _operator(settings: Settings, stage: Stage) -> Callable[..., BaseOperator]:
    if "logs" in stage.needs:
        return LogsPodOperator if settings.pods else LogsSensor
    # A host that has an address of its own waits for `freshrank worker` on the others.
    in_barrier_mode = "gpu" in stage.needs and settings.train_hosts > 1 and not settings.train_address
    if settings.pods or not ("spark" in stage.needs or in_barrier_mode):
        return StageOperator
    from freshrank_airflow.execution.spark_submit import SparkStageOperator

    return SparkStageOperator
