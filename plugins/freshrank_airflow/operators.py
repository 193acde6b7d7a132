"""The tasks that do a stage's work. Each passes on only the name of what it published."""

from typing import Any

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import BaseHook, Context
from airflow.sdk.exceptions import AirflowNotFoundException

from freshrank.bulk import files_of
from freshrank.errors import PermanentError
from freshrank.journal import Attempt
from freshrank.pipelines import Pipeline
from freshrank.window import Delivery, Window
from freshrank_airflow import assets
from freshrank_airflow.attempts import attempt_stage, stage_arguments
from freshrank_airflow.process import ProcessOperator
from freshrank_airflow.task_links import MlflowRunLink, ReportLink
from freshrank_airflow.window import deadline_for, never_failing, warn_if_at_risk
from freshrank_jobs.local import spark
from freshrank_jobs.stages import runner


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
        if delivery.is_extracted(self.pipeline.workspace):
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
        else:
            self.conf, self.env_vars = dict(spark.CLUSTER_CONF), dict(spark.CLUSTER_ENVIRONMENT)
        self.application_args = stage_arguments(self.pipeline, attempt)
        super().execute(context)
        return None


class StageOperator(ProcessOperator):
    """Runs the stage of the task's name, on what the task before it published."""

    source: str | None = None

    def execute(self, context: Context) -> str | None:
        (before,) = self.upstream_task_ids
        self.source = source = context["ti"].xcom_pull(task_ids=before)
        return attempt_stage(self.pipeline, self.task_id, context, source, lambda attempt: self._run(context, attempt))

    def _run(self, context: Context, attempt: Attempt) -> None:
        arguments = stage_arguments(self.pipeline, attempt)
        if context["params"].get("full_retrain"):
            arguments.append("--full-retrain")
        if deadline := deadline_for(self.pipeline, context):
            arguments.append(f"--due={deadline.due.isoformat()}")
        self.run_module(runner.__name__, arguments)


class CheckOperator(StageOperator):
    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        super().__init__(pipeline=pipeline, outlets=[assets.features(pipeline.spec)], **kwargs)

    def execute(self, context: Context) -> str | None:
        published, workspace = super().execute(context), self.pipeline.workspace
        window = Window.read(workspace.window(published or ""))
        records = workspace.revision(window.day, window.revisions[window.day])
        event = context["outlet_events"][assets.features(self.pipeline.spec)]
        event.extra = {"day": window.day, "records": str(files_of(records))}
        return published


class PlanOperator(StageOperator):
    def execute(self, context: Context) -> str | None:
        run = super().execute(context)
        # The number of rows is known now, and `train` may wait long for a GPU.
        with never_failing():
            if deadline := deadline_for(self.pipeline, context):
                warn_if_at_risk(self.pipeline, deadline, "train", run)
        return run


class RegisterOperator(StageOperator):
    operator_extra_links = (MlflowRunLink(), ReportLink())


class DeployOperator(StageOperator):
    operator_extra_links = (MlflowRunLink(), ReportLink())

    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        super().__init__(pipeline=pipeline, outlets=[assets.model_if_live(pipeline.spec)], **kwargs)

    def execute(self, context: Context) -> str | None:
        run = super().execute(context)
        assets.tell_if_live(self.pipeline, context, run)
        return run
