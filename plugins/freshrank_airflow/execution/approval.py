"""The tasks that ask a person about a held version in Airflow's approval form, and act on the answer."""

import re
from datetime import timedelta
from typing import Any

from airflow.providers.standard.operators.hitl import HITLOperator
from airflow.sdk import Context, Param
from airflow.sdk.exceptions import AirflowSkipException, TaskAwaitingInput

from freshrank.pipelines import Pipeline
from freshrank.stages.commands import Command
from freshrank.state.runs import Run
from freshrank.state.versions import Versions
from freshrank_airflow.execution.overrides import OverrideOperator, override_command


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
