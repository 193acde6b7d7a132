"""The tasks of a retraining DAG. Each passes on only the name of what it published."""

from datetime import UTC, datetime
from typing import Any

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import BaseHook, BaseSensorOperator, Context
from airflow.sdk.exceptions import AirflowNotFoundException, AirflowSensorTimeout

from freshrank.errors import InputError, PermanentError
from freshrank.journal import Attempt
from freshrank.sources import has_arrived, list_day, require_day
from freshrank.window import Delivery
from freshrank.workspace import Workspace
from freshrank_airflow.attempts import attempt_stage, stage_arguments
from freshrank_airflow.pipelines import Pipeline
from freshrank_airflow.process import ProcessOperator
from freshrank_airflow.run_params import is_attended, log_day
from freshrank_jobs.local import spark
from freshrank_jobs.stages import runner


class LogsSensor(BaseSensorOperator):
    """Waits for the day's logs, without holding a worker while it does."""

    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        super().__init__(mode="reschedule", **kwargs)
        self.pipeline = pipeline

    def poke(self, context: Context) -> bool:
        logs = self.pipeline.spec.logs
        day = log_day(context, logs)
        if not (is_attended(context) or has_arrived(logs, day, datetime.now(UTC))):
            self.log.info("Waiting for %s", list_day(logs, day).path)
            return False
        attempt_stage(self.pipeline, "wait", context, None, lambda _: require_day(logs, day).path)
        return True

    def execute(self, context: Context) -> None:
        def give_up(attempt: Attempt) -> None:
            path = list_day(self.pipeline.spec.logs, attempt.day).path
            raise InputError(
                f"The logs for {attempt.day} did not arrive at {path} in time. Clear this task once they do."
            )

        try:
            super().execute(context)
        except AirflowSensorTimeout:
            attempt_stage(self.pipeline, "wait", context, None, give_up)


class ExtractOperator(SparkSubmitOperator):
    """Submits the extraction job, unless these very files have been extracted already."""

    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        name = f"freshrank-{pipeline.spec.name}"
        super().__init__(application=runner.__file__, conn_id=pipeline.settings.spark_conn_id, name=name, **kwargs)
        self.pipeline = pipeline

    def execute(self, context: Context) -> Any:
        return attempt_stage(self.pipeline, "extract", context, None, lambda attempt: self._submit(context, attempt))

    def _submit(self, context: Context, attempt: Attempt) -> str | None:
        spec, settings = self.pipeline.spec, self.pipeline.settings
        delivery = Delivery.find(spec, attempt.day)
        if delivery.is_extracted(Workspace.of(settings, spec.name)):
            return delivery.window_name
        spark.require_java()
        try:
            master = BaseHook.get_connection(settings.spark_conn_id).host or ""
        except AirflowNotFoundException:
            # Left to itself, the provider would submit to YARN.
            raise PermanentError(
                f"Airflow has no connection {settings.spark_conn_id!r}. Add one of type Spark, with the master as host."
            ) from None
        if master == "local" or master.startswith("local["):
            self.conf, self.env_vars = spark.conf(delivery.size), dict(spark.ENVIRONMENT)
        self.application_args = stage_arguments(self.pipeline, attempt)
        super().execute(context)
        return None


class StageOperator(ProcessOperator):
    """Runs the stage of the task's name, on what the task before it published."""

    def execute(self, context: Context) -> str | None:
        (before,) = self.upstream_task_ids
        source = context["ti"].xcom_pull(task_ids=before)
        return attempt_stage(self.pipeline, self.task_id, context, source, lambda attempt: self._run(context, attempt))

    def _run(self, context: Context, attempt: Attempt) -> None:
        full = ["--full-retrain"] if context["params"].get("full_retrain") else []
        self.run_module(runner.__name__, [*stage_arguments(self.pipeline, attempt), *full])
