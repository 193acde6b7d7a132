"""The operator that runs a command where the settings say: as a subprocess, or deferred, in pods."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowFailException, TaskDeferred

from freshrank.errors import PermanentError
from freshrank.pipelines import Pipeline
from freshrank.stages.commands import Command, Ending
from freshrank_airflow.execution.process import Subprocess


class CommandOperator(BaseOperator):
    # Whether pods that succeed end the task at once. A task that resumes must queue for its pool again, and in the
    # GPUs' pool it could wait for the whole of another training.
    ends_with_its_pods = False

    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pipeline = pipeline
        self._subprocess: Subprocess | None = None

    def command(self, context: Context) -> Command:
        raise NotImplementedError

    def succeeded(self, context: Context) -> None:
        """Do what follows the command's success. After a pod, this runs in a new process."""

    def execute(self, context: Context) -> Any:
        with _without_futile_retries():
            ending = self.launch(context, self.command(context))
        return self.resume(context, ending.model_dump())

    def resume(self, context: Context, event: dict[str, Any]) -> Any:
        with _without_futile_retries():
            Ending(**event).require_success()
        self.succeeded(context)

    def launch(self, context: Context, command: Command, **kept: Any) -> Ending:
        """Return how a subprocess ended. For pods, defer instead: `resume` then gets their ending, and `kept`."""
        if not self.pipeline.settings.pods:
            self._subprocess = Subprocess(self.pipeline, command)
            return self._subprocess.wait(lambda line: self.log.info("%s", line))
        from freshrank_airflow.pods import start_job

        ti = context["ti"]
        task = f"{ti.dag_id} {ti.run_id} {ti.task_id}"
        trigger = start_job(self.pipeline, command, task, self.execution_timeout, self.ends_with_its_pods)
        raise TaskDeferred(trigger=trigger, method_name="resume", kwargs=kept)

    def on_kill(self) -> None:
        if self._subprocess:
            self._subprocess.stop()


@contextmanager
def _without_futile_retries() -> Iterator[None]:
    try:
        yield
    except PermanentError as error:
        raise AirflowFailException(str(error)) from None
