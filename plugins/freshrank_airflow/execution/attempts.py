"""Ties one try of a task to one attempt in the pipeline's journal."""

from collections.abc import Callable, Mapping

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowTaskTimeout, TaskDeferred

from freshrank.errors import FreshrankError, error_summary
from freshrank.pipelines import Pipeline
from freshrank.stages.commands import RUNNER, SPEC, Command
from freshrank.stages.declarations import GRAPH
from freshrank.stages.graph import Artifact, Stage
from freshrank.state.attempts import Attempt
from freshrank.state.journal import Journal
from freshrank_airflow.run_params import deadline_for, is_attended, log_day

Work = Callable[[Attempt], str | None]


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


def pull_inputs(stage: Stage, context: Context) -> dict[Artifact, str]:
    """Fetch the name of each input from the task that published it. The logs are found by their day, and have none."""
    names = (artifact for artifact in stage.inputs if artifact.kind != "path")
    return {artifact: context["ti"].xcom_pull(task_ids=GRAPH.producer(artifact).name) or "" for artifact in names}


def stage_command(
    pipeline: Pipeline, context: Context, attempt: Attempt, inputs: Mapping[Artifact, str], engine: str | None = None
) -> Command:
    arguments = [attempt.stage, SPEC, f"--day={attempt.day}", f"--attempt={attempt.id}"]
    arguments += [f"--input={artifact.name}={name}" for artifact, name in inputs.items()]
    arguments += ["--full-retrain"] * bool(context["params"].get("full_retrain"))
    arguments += [f"--engine={engine}"] * bool(engine)
    if deadline := deadline_for(pipeline, context):
        arguments.append(f"--due={deadline.due.isoformat()}")
    if "logs" in (needs := GRAPH[attempt.stage].needs) and not is_attended(context):
        until = (context["dag_run"].start_date or attempt.started) + pipeline.spec.schedule.window_length
        arguments.append(f"--wait-until={until.isoformat()}")
    hosts, workers = pipeline.settings.train_hosts if engine else 1, pipeline.settings.train_workers
    return Command(RUNNER, arguments, attempt.stage, hosts, workers if "gpu" in needs else 1, "servers" in needs)
