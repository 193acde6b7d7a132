"""Ties one try of a task to one entry in the pipeline's journal."""

from collections.abc import Callable

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowTaskTimeout

from freshrank.errors import FreshrankError, gist
from freshrank.journal import Attempt
from freshrank.pipelines import Pipeline
from freshrank_airflow.run_params import is_attended, log_day
from freshrank_airflow.window import guarding


def attempt_stage(
    pipeline: Pipeline, stage: str, context: Context, source: str | None, work: Callable[[Attempt], str | None]
) -> str | None:
    """Do `work` and return what was published. A stage's process ends the entry itself, unless it is killed."""
    workspace = pipeline.workspace
    attempt = Attempt.begin(workspace, log_day(context, pipeline.spec.logs), stage, source, context["dag_run"].run_id)
    try:
        with guarding(pipeline, context, stage, source):
            published = work(attempt)
    except BaseException as error:  # Airflow's timeout is no Exception.
        what = "it ran past the task's timeout." if isinstance(error, AirflowTaskTimeout) else gist(error)
        attempt = Attempt.read(attempt.path(workspace))
        if attempt.failure is None:
            unforeseen = FreshrankError(f"The {stage} stage ended early: {what}")
            attempt = attempt.fail(workspace, error if isinstance(error, FreshrankError) else unforeseen)
        if not isinstance(error, Exception):
            raise
    else:
        attempt = Attempt.read(attempt.path(workspace))
        if attempt.seconds is None:
            attempt = attempt.succeed(workspace, published)
    if attempt.failure is None:
        return attempt.published
    retry = attempt.failure.retryable and not is_attended(context)
    raise (AirflowException if retry else AirflowFailException)(attempt.failure.message)


def stage_arguments(pipeline: Pipeline, attempt: Attempt) -> list[str]:
    entry = attempt.path(pipeline.workspace)
    day, source = attempt.day, attempt.source or ""
    return [attempt.stage, str(pipeline.file), f"--day={day}", f"--source={source}", f"--attempt={entry}"]
