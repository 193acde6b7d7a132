"""Ties one try of a task to one attempt in the pipeline's journal."""

from collections.abc import Callable, Mapping

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowTaskTimeout

from freshrank.errors import FreshrankError, error_summary
from freshrank.pipelines import Pipeline
from freshrank.stages.declarations import GRAPH
from freshrank.stages.graph import Artifact, Stage
from freshrank.state.attempts import Attempt
from freshrank.state.journal import Journal
from freshrank_airflow.monitoring.forecasts import deadline_for, watching_window
from freshrank_airflow.run_params import is_attended, log_day

RUNNER = "freshrank_jobs.stages.runner"


def attempt_stage(
    pipeline: Pipeline, stage: str, context: Context, source: str | None, work: Callable[[Attempt], str | None]
) -> str | None:
    """Do `work` and return what was published. A stage's process ends the attempt itself, unless it is killed."""
    journal = Journal(pipeline.workspace)
    attempt = journal.begin(log_day(context, pipeline.spec.logs), stage, source, context["dag_run"].run_id)
    try:
        with watching_window(pipeline, context, stage, source):
            published = work(attempt)
    except BaseException as error:  # Airflow's timeout is no Exception.
        what = "it ran past the task's timeout." if isinstance(error, AirflowTaskTimeout) else error_summary(error)
        unforeseen = FreshrankError(f"The {stage} stage ended early: {what}")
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


def pull_inputs(stage: Stage, context: Context) -> dict[Artifact, str]:
    """Fetch the name of each input from the task that published it. The logs are found by their day, and have none."""
    names = (artifact for artifact in stage.inputs if artifact.kind != "path")
    return {artifact: context["ti"].xcom_pull(task_ids=GRAPH.producer(artifact).name) or "" for artifact in names}


def stage_arguments(
    pipeline: Pipeline, context: Context, attempt: Attempt, inputs: Mapping[Artifact, str]
) -> list[str]:
    """Build the runner's command line."""
    arguments = [attempt.stage, str(pipeline.file), f"--day={attempt.day}", f"--attempt={attempt.id}"]
    arguments += [f"--input={artifact.name}={name}" for artifact, name in inputs.items()]
    if context["params"].get("full_retrain"):
        arguments.append("--full-retrain")
    if deadline := deadline_for(pipeline, context):
        arguments.append(f"--due={deadline.due.isoformat()}")
    return arguments
