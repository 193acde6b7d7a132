"""The DAG that asks a person about each held version. It is apart from retraining, which must not wait for them."""

from datetime import timedelta

from airflow.sdk import DAG

from freshrank.pipelines import Pipeline
from freshrank_airflow import assets
from freshrank_airflow.execution.approval import AskOperator, DecideOperator
from freshrank_airflow.monitoring.failures import resolve_task_failure, warn_task_failed

NOTES = """
Runs whenever a version is held, and asks under *Required Actions* whether it may go live. A question that nobody
answers lapses after two periods, and one whose version is no longer held changes nothing.

If `decide` is red, its log says why, and it is safe to clear. `freshrank status SPEC` shows what is live and what is held.
"""  # noqa: E501


def approval_dag(pipeline: Pipeline) -> DAG:
    spec = pipeline.spec
    with DAG(
        f"approve_{spec.name}",
        schedule=[assets.challenger(spec)],
        is_paused_upon_creation=False,
        default_args={"on_failure_callback": warn_task_failed},
        doc_md=NOTES,
        tags={"freshrank"},
    ) as dag:
        patience = timedelta(hours=2 if spec.logs.hourly else 48)
        AskOperator(task_id="ask", pipeline=pipeline, response_timeout=patience).set_downstream(
            DecideOperator(
                task_id="decide",
                pipeline=pipeline,
                execution_timeout=timedelta(minutes=30),
                priority_weight=1000,
                outlets=[assets.model_if_live(spec)],
                on_success_callback=resolve_task_failure,
            )
        )
    return dag
