"""The form and the task of the DAG that rolls back, promotes, approves or rejects."""

from airflow.sdk import Context, Param
from airflow.sdk.exceptions import AirflowFailException

from freshrank.stages.commands import CLI, SPEC, Command
from freshrank_airflow.assets import tell_if_live
from freshrank_airflow.execution.commands import CommandOperator

FORM = {
    "action": Param("rollback", enum=["rollback", "promote", "approve", "reject"], title="Action"),
    "version": Param(
        None,
        type=["null", "integer"],
        minimum=1,
        title="Version",
        description="The one to put live or to reject. For a rollback, leave it empty to take the one before.",
    ),
    "reason": Param(type="string", pattern=r"\S", title="Reason", description="It is kept, with your user name."),
    "keep_days": Param(
        False, type="boolean", title="Keep the days", description="For a rollback: the data was not to blame."
    ),
}


class OverrideOperator(CommandOperator):
    def command(self, context: Context) -> Command:
        action, version, reason = (context["params"][name] for name in ("action", "version", "reason"))
        if action != "rollback" and not version:
            raise AirflowFailException(f"To {action}, it needs a version. Trigger the DAG again, and give one.")
        chosen = [] if not version else [f"--to={version}"] if action == "rollback" else [str(version)]
        chosen += ["--keep-days"] if action == "rollback" and context["params"].get("keep_days") else []
        return override_command(action, chosen, reason, getattr(context["dag_run"], "triggering_user_name", None))

    def succeeded(self, context: Context) -> None:
        tell_if_live(self.pipeline, context)


def override_command(action: str, chosen: list[str], reason: str, user: str | None) -> Command:
    options = [f"--reason={reason}", f"--by={user or 'an Airflow user'}"]
    return Command(CLI, [action, SPEC, *chosen, *options], "deploy", changes_servers=True)
