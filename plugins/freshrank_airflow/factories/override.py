"""The DAG whose form rolls the live model back or promotes a version."""

from datetime import timedelta

from airflow.sdk import DAG

from freshrank.links import override_dag_id
from freshrank.pipelines import Pipeline
from freshrank_airflow.assets import model_if_live
from freshrank_airflow.execution.overrides import FORM, OverrideOperator
from freshrank_airflow.factories.approval import approval_dag
from freshrank_airflow.factories.specs import Specs, pipelines_in
from freshrank_airflow.monitoring.failures import resolve_task_failure, warn_task_failed

NOTES = """
Trigger this DAG to change the live model by hand. `rollback` puts back a version that was live before, and the next
run goes on from that one. `promote` puts any version live, whatever the gate said, once the servers have verified it.
`approve` puts the held version live, and `reject` takes it off the servers. `readmit` lets an excluded day back into training.
The *Models* page has buttons for these, which first show what will happen.

If the task is red, its log says why, and whether the change was made. `freshrank status SPEC` shows what is live.
A rollback or a promotion changes nothing, and fails, if the live version has changed since the form was sent.
"""  # noqa: E501


def override_dags(specs: Specs = None) -> list[DAG]:
    """Make the DAG `override_NAME` for each spec, and `approve_NAME` for each whose releases need approval."""
    pipelines = pipelines_in(specs)
    return [
        *map(_override_dag, pipelines),
        *(approval_dag(each) for each in pipelines if each.spec.release.mode == "approve"),
    ]


def _override_dag(pipeline: Pipeline) -> DAG:
    with DAG(
        override_dag_id(pipeline.spec.name),
        schedule=None,
        max_active_runs=1,
        is_paused_upon_creation=False,
        params=FORM,
        doc_md=NOTES,
        tags={"freshrank"},
    ) as dag:
        OverrideOperator(
            task_id="override",
            pipeline=pipeline,
            retries=0,  # Someone is watching, and should see the cause at once.
            execution_timeout=timedelta(minutes=30),
            priority_weight=1000,
            outlets=[model_if_live(pipeline.spec)],
            on_failure_callback=warn_task_failed,
            on_success_callback=resolve_task_failure,
        )
    return dag
