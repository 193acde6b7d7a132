"""The forms and the tasks by which a person changes what is live, or decides on a held version."""

import re
from datetime import timedelta
from typing import Any

from airflow.providers.standard.operators.hitl import HITLOperator
from airflow.sdk import Context, Param
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException, TaskAwaitingInput

from freshrank.commands import CLI, SPEC, Command
from freshrank.pipelines import Pipeline
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run, Versions
from freshrank_airflow.assets import tell_if_live
from freshrank_airflow.operators import CommandOperator

RELEASES_SEARCHED = 1000
FORM = {
    "action": Param("rollback", enum=["rollback", "promote", "approve", "reject", "readmit"], title="Action"),
    "version": Param(
        None,
        type=["null", "integer"],
        minimum=1,
        title="Version",
        description="The one to put live or to reject. A rollback goes TO it, or if it is empty to the one before.",
    ),
    "reason": Param(type="string", pattern=r"\S", title="Reason", description="It is kept, with your user name."),
    "keep_days": Param(
        False, type="boolean", title="Keep the days", description="For a rollback: the data was not to blame."
    ),
    "if_live": Param(
        None,
        type=["null", "integer"],
        minimum=1,
        title="Only if this version is live",
        description="For a rollback or a promotion. If it is empty, it is the one that is live when you send this.",
    ),
    "day": Param(None, type=["null", "string"], title="Day of logs", description="The one to readmit."),
}


class OverrideOperator(CommandOperator):
    def command(self, context: Context) -> Command:
        action, version, reason = (context["params"][name] for name in ("action", "version", "reason"))
        day, user = context["params"].get("day"), getattr(context["dag_run"], "triggering_user_name", None)
        needed, given = ("a day", day) if action == "readmit" else ("a version", version)
        if action != "rollback" and not given:
            raise AirflowFailException(f"To {action}, it needs {needed}. Trigger the DAG again, and give one.")
        option = {"rollback": "--to=", "readmit": "--day="}.get(action, "")
        chosen = [f"{option}{given}"] if given else []
        chosen += ["--keep-days"] if action == "rollback" and context["params"].get("keep_days") else []
        if action in ("rollback", "promote") and (
            seen := context["params"].get("if_live") or self._live_when_asked(context)
        ):
            chosen.append(f"--if-live={seen}")
        return override_command(action, chosen, reason, user)

    def _live_when_asked(self, context: Context) -> int | None:
        """Find the version that was live when the form was sent. The run may have queued, or been cleared, since."""
        releases = ReleaseLog(self.pipeline.workspace).newest(RELEASES_SEARCHED).values()
        earlier = [each for each in releases if each.at <= context["dag_run"].run_after]
        return max(earlier, key=lambda each: each.at).version if earlier else None

    def succeeded(self, context: Context) -> None:
        tell_if_live(self.pipeline, context)


def override_command(action: str, chosen: list[str], reason: str, user: str | None) -> Command:
    options = [f"--reason={reason}", f"--by={user or 'an Airflow user'}"]
    return Command(CLI, [action, SPEC, *chosen, *options], "deploy", ("servers",))


class AskOperator(HITLOperator):
    def __init__(self, *, pipeline: Pipeline, response_timeout: timedelta, **kwargs: Any) -> None:
        reason = Param("", type=["string", "null"], title="Reason", description="It is kept, with your user name.")
        super().__init__(
            subject="A held version",
            options=["Approve", "Reject"],
            params={"reason": reason},
            response_timeout=response_timeout,
            **kwargs,
        )
        self.pipeline = pipeline

    def execute(self, context: Context) -> None:
        if (held := Versions(self.pipeline.workspace).held()) is None:
            raise AirflowSkipException("No version is held any more.")
        links = Run(self.pipeline.workspace, held.run).links(self.pipeline.settings)
        self.subject = f"May version {held.number} of {self.pipeline.spec.name}, of {held.day}, go live?"
        # The reason names the user's columns, and the form reads Markdown.
        reason = re.sub(r"([^\w\s]|_)", r"\\\1", " ".join(held.reason.replace("`", "").split()), flags=re.ASCII)
        self.body = f"{reason}\n\n" + " · ".join(f"[{name}]({link})" for name, link in links.items())
        try:
            super().execute(context)
        except TaskAwaitingInput as pause:  # The answer is for this version, whichever is held by then.
            pause.kwargs = {"version": held.number}
            raise

    def execute_complete(self, context: Context, event: dict[str, Any], version: int = 0) -> dict[str, Any]:
        if event.get("error_type") == "timeout":
            raise AirflowSkipException("Nobody has answered.")
        answer = super().execute_complete(context, event)
        return {
            "action": answer["chosen_options"][0].lower(),
            "version": version,
            "reason": (answer["params_input"].get("reason") or "").strip() or "no reason given",
            "user": (answer["responded_by_user"] or {}).get("name"),
        }


class DecideOperator(OverrideOperator):
    def command(self, context: Context) -> Command:
        answer = context["ti"].xcom_pull(task_ids="ask")
        return override_command(answer["action"], [str(answer["version"])], answer["reason"], answer["user"])
