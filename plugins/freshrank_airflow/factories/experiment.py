"""The DAG whose form compares variants of a spec, or tunes it."""

from datetime import timedelta
from typing import Any

from airflow.sdk import DAG

from freshrank.pipelines import Pipeline
from freshrank_airflow.execution.experiments import (
    FORM,
    PLAN,
    ConcludeOperator,
    ExperimentPodOperator,
    PlanExperimentOperator,
    ReplayOperator,
)
from freshrank_airflow.factories.placement import on_gpus
from freshrank_airflow.factories.specs import Specs, pipelines_in
from freshrank_airflow.monitoring.failures import resolve_task_failure, warn_task_failed

NOTES = """
Trigger this DAG to replay past days with changes to the spec (`compare`), or to search for better settings (`tune`).
It touches nothing that is live. The log of `conclude` has the verdict, and MLflow's experiment `NAME.experiments` the report.

Each `replay` takes one slot of the `gpu` pool, and a waiting retraining goes first.
If a task is red, its log says why. Clear it, and the work that is done is not done twice.
"""  # noqa: E501
# A search learns from the trials that have ended, so only a few run at once.
REPLAYS_AT_ONCE = 4


def experiment_dags(specs: Specs = None) -> list[DAG]:
    """Make the DAG `experiment_NAME` for each spec."""
    return [_experiment_dag(pipeline) for pipeline in pipelines_in(specs)]


def _experiment_dag(pipeline: Pipeline) -> DAG:
    on_a_gpu = on_gpus(pipeline.settings) | {"pipeline": pipeline}
    with DAG(
        f"experiment_{pipeline.spec.name}",
        schedule=None,
        max_active_runs=1,
        is_paused_upon_creation=False,
        params=FORM,
        default_args={
            "retries": 1,
            "retry_delay": timedelta(minutes=1),
            "execution_timeout": timedelta(days=1),
            "on_failure_callback": warn_task_failed,
            "weight_rule": "absolute",
            "priority_weight": -1000,
        },
        doc_md=NOTES,
        tags={"freshrank"},
    ) as dag:
        if pipeline.settings.pods:
            ExperimentPodOperator(task_id="conclude", on_success_callback=resolve_task_failure, **on_a_gpu)
        else:
            _add_steps(pipeline, on_a_gpu)
    return dag


def _add_steps(pipeline: Pipeline, on_a_gpu: dict[str, Any]) -> None:
    from freshrank_airflow.execution.spark_submit import ExtractExperimentOperator

    plan = PlanExperimentOperator(task_id=PLAN, pipeline=pipeline)
    replays = ReplayOperator.partial(task_id="replay", max_active_tis_per_dag=REPLAYS_AT_ONCE, **on_a_gpu)
    conclude = ConcludeOperator(task_id="conclude", on_success_callback=resolve_task_failure, **on_a_gpu)
    extract = ExtractExperimentOperator(task_id="extract", pipeline=pipeline)
    plan >> extract >> replays.expand(number=plan.output) >> conclude
