"""The tasks that run a command or a declared stage, wherever the executor places it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from airflow.sdk import BaseOperator, BaseOperatorLink, Context
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowTaskTimeout, TaskDeferred

from freshrank.commands import RUNNER, SPEC, Command, Ending
from freshrank.errors import FreshrankError, PermanentError, error_summary
from freshrank.lifecycle.versions import BY_THE_CANARY
from freshrank.operations.window import never_failing, warn_if_at_risk
from freshrank.pipelines import Pipeline
from freshrank.stages import CHECKED_DATASET, JOBS, MODEL, MONITORED_DATASET, RELEASE, RETRAINING, Stage
from freshrank.state.journal import Attempt, Journal
from freshrank.state.runs import Run
from freshrank_airflow import assets
from freshrank_airflow.executor import hosts_for, place_of
from freshrank_airflow.run_params import deadline_for, is_attended, log_day
from freshrank_airflow.subprocesses import Subprocess

Work = Callable[[Attempt], str | None]
_OUTLETS = {CHECKED_DATASET: assets.features, MONITORED_DATASET: assets.model_if_live, RELEASE: assets.model_if_live}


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
        """Return how the command ended. For pods, defer instead: `resume` then gets their ending, and `kept`."""
        place, arguments = place_of(self.pipeline.settings, command), command.arguments_with(self.pipeline.file)
        if place == "pods":
            from freshrank_airflow.pods import start_job

            task = f"{context['ti'].dag_id} {context['ti'].run_id} {context['ti'].task_id}"
            trigger = start_job(self.pipeline, command, task, self.execution_timeout, self.ends_with_its_pods)
            raise TaskDeferred(trigger=trigger, method_name="resume", kwargs=kept)
        if place == "spark":
            self.submit(context, command)
            return Ending(exit_code=0)
        if place == "warm process" and Subprocess.warm:
            self._subprocess = Subprocess.warm.send(arguments)
        else:
            self._subprocess = Subprocess(command.module, arguments, "servers" in command.needs)
        return self._subprocess.wait(lambda line: self.log.info("%s", line))

    def submit(self, context: Context, command: Command) -> None:
        raise NotImplementedError

    def on_kill(self) -> None:
        if self._subprocess:
            self._subprocess.stop()


class StageOperator(CommandOperator):
    """Runs a declared stage. Each try at a stage of retraining is one attempt in the pipeline's journal."""

    source: str | None = None  # the name of the stage's first input

    def __init__(self, *, pipeline: Pipeline, job: str, stage_name: str, number: int = 0, **kwargs: Any) -> None:
        self.job, self.stage_name, self.number = job, stage_name, number
        if outlet := _OUTLETS.get(self.stage.output):
            kwargs["outlets"] = [outlet(pipeline.spec)]
        super().__init__(pipeline=pipeline, **kwargs)
        self.ends_with_its_pods = self.stage.output == MODEL
        if "success" in self.stage.reports_on:
            self.operator_extra_links = (MlflowRunLink(), ReportLink())

    @property
    def stage(self) -> Stage:
        return JOBS[self.job][self.stage_name]

    def inputs(self, context: Context) -> dict[str, str]:
        """Fetch the name of each input from the task that published it."""
        names = {}
        for artifact in (artifact for artifact in self.stage.inputs if artifact.kind != "path"):
            # The task that makes an experiment's folder returns the replays' numbers.
            key = artifact.name if artifact.kind == "folder" else "return_value"
            names[artifact.name] = context["ti"].xcom_pull(JOBS[self.job].producer(artifact).name, key=key) or ""
        return names

    def command(self, context: Context) -> Command:
        stage, inputs = self.stage, self.inputs(context)
        self.source = next(iter(inputs.values()), None)
        arguments = [stage.name, SPEC, f"--job={self.job}", f"--number={self.number}"]
        arguments += [f"--input={artifact}={name}" for artifact, name in inputs.items()]
        return Command(RUNNER, arguments, stage.pod or stage.name, stage.needs)

    def execute(self, context: Context) -> str | None:
        return self.run_stage(context) if self.job == RETRAINING.job else super().execute(context)

    def run_stage(self, context: Context) -> str | None:
        command = self.command(context)

        def work(attempt: Attempt) -> str | None:
            if self.pipeline.settings.pods and self.ends_with_its_pods:  # Training publishes under its run's name.
                context["ti"].xcom_push("return_value", self.source)
            if not (published := self.published_before(attempt)):
                self.launch(
                    context, self._for_attempt(context, command, attempt), attempt=attempt.key
                ).require_success()
            return published

        return self._announced(context, attempt_stage(self.pipeline, self.stage_name, context, self.source, work))

    def published_before(self, attempt: Attempt) -> str | None:
        """Return the stage's output, if it is known to exist without running the stage."""
        return None

    def resume(self, context: Context, event: dict[str, Any], attempt: str = "") -> str | None:
        if not attempt:
            super().resume(context, event)
            return None
        begun = self.pipeline.workspace.documents.require(Attempt, attempt)
        self.source = begun.source
        ending = Ending(exit_code=0) if begun.published else Ending(**event)  # Its Job may have been cleared away.
        published = finish_attempt(self.pipeline, context, begun, lambda _: ending.require_success())
        return None if self.ends_with_its_pods else self._announced(context, published)

    def _for_attempt(self, context: Context, command: Command, attempt: Attempt) -> Command:
        settings, hosts = self.pipeline.settings, hosts_for(self.pipeline, self.stage, self.source)
        arguments = [*command.arguments, f"--day={attempt.day}", f"--attempt={attempt.id}"]
        arguments += ["--full-retrain"] * bool(context["params"].get("full_retrain"))
        arguments += [f"--engine={'indexed-job' if settings.pods else 'spark'}"] * (hosts > 1)
        if deadline := deadline_for(self.pipeline, context):
            arguments.append(f"--due={deadline.due.isoformat()}")
        if "logs" in command.needs and not is_attended(context):
            until = (context["dag_run"].start_date or attempt.started) + self.pipeline.spec.schedule.window_length
            arguments.append(f"--wait-until={until.isoformat()}")
        workers = settings.train_workers if "gpu" in command.needs else 1
        return replace(command, arguments=arguments, hosts=hosts, workers=workers)

    def _announced(self, context: Context, published: str | None) -> str | None:
        stage = self.stage
        if stage.output == CHECKED_DATASET:
            assets.tell_of_features(self.pipeline, context, published or "")
        elif stage.output == MONITORED_DATASET:
            assets.tell_if_live(self.pipeline, context, by=BY_THE_CANARY)
        elif stage.output == RELEASE:
            assets.tell_if_live(self.pipeline, context, published)
            assets.tell_if_held(self.pipeline, context, published)
        # A stage may wait long for a GPU, so its forecast is checked before it starts to wait.
        for following in (later for later in RETRAINING.downstream(stage.name) if "gpu" in later.needs):
            with never_failing():
                if deadline := deadline_for(self.pipeline, context):
                    warn_if_at_risk(self.pipeline.settings, self.pipeline.spec, deadline, following.name, published)
        return published


def attempt_stage(pipeline: Pipeline, stage: str, context: Context, source: str | None, work: Work) -> str | None:
    """Begin an attempt, do `work` and return what was published."""
    day, run = log_day(context, pipeline.spec.logs), context["dag_run"].run_id
    return finish_attempt(pipeline, context, Journal(pipeline.workspace).begin(day, stage, source, run), work)


def finish_attempt(pipeline: Pipeline, context: Context, attempt: Attempt, work: Work) -> str | None:
    """A stage's process ends the attempt itself, unless it is killed or never starts."""
    journal = Journal(pipeline.workspace)
    try:
        published = work(attempt)
    except TaskDeferred:
        raise
    except BaseException as error:  # Airflow's timeout is no Exception.
        what = "it ran past the task's timeout." if isinstance(error, AirflowTaskTimeout) else error_summary(error)
        unforeseen = FreshrankError(f"The {attempt.stage} stage ended early: {what}")
        attempt = journal.fail(attempt, error if isinstance(error, FreshrankError) else unforeseen)
        if not isinstance(error, Exception):
            raise
    else:
        attempt = journal.reread(attempt)
        if attempt.seconds is None:
            attempt = journal.succeed(attempt, published)
    if attempt.failure is None:
        return attempt.published
    retry = attempt.failure.retryable and not is_attended(context)
    raise (AirflowException if retry else AirflowFailException)(attempt.failure.message)


@contextmanager
def _without_futile_retries() -> Iterator[None]:
    try:
        yield
    except PermanentError as error:
        raise AirflowFailException(str(error)) from None


class MlflowRunLink(BaseOperatorLink):
    """A button on a task's page. Airflow asks for its address when the task ends."""

    name = "MLflow run"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return _links(operator).get("MLflow", "")


class ReportLink(BaseOperatorLink):
    name = "Report"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return _links(operator).get("report", "")


def _links(operator: Any) -> dict[str, str]:
    return Run(operator.pipeline.workspace, operator.source or "").links(operator.pipeline.settings)
