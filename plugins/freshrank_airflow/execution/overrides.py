"""The form and the task of the DAG that rolls back or promotes."""

from airflow.sdk import Context, Param
from airflow.sdk.exceptions import AirflowFailException

from freshrank_airflow.assets import tell_if_live
from freshrank_airflow.execution.process import ProcessOperator

FORM = {
    "action": Param("rollback", enum=["rollback", "promote"], title="Action"),
    "version": Param(
        None,
        type=["null", "integer"],
        minimum=1,
        title="Version",
        description="The one to put live. For a rollback, leave it empty to take the one before.",
    ),
    "reason": Param(type="string", pattern=r"\S", title="Reason", description="It is kept, with your user name."),
    "keep_days": Param(
        False, type="boolean", title="Keep the days", description="For a rollback: the data was not to blame."
    ),
}


class OverrideOperator(ProcessOperator):
    def execute(self, context: Context) -> None:
        action, version, reason = (context["params"][name] for name in ("action", "version", "reason"))
        if action == "promote" and not version:
            raise AirflowFailException("A promotion needs a version. Trigger the DAG again, and give one.")
        user = getattr(context["dag_run"], "triggering_user_name", None) or "an Airflow user"
        chosen = [] if not version else [str(version)] if action == "promote" else [f"--to={version}"]
        arguments = [action, str(self.pipeline.file), *chosen, f"--reason={reason}", f"--by={user}"]
        arguments += ["--keep-days"] if action == "rollback" and context["params"].get("keep_days") else []
        self.run_module("freshrank_jobs.cli", arguments)
        tell_if_live(self.pipeline, context)
