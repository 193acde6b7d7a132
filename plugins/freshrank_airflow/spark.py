"""The task of a stage that may go to Spark. Only a DAG without pods imports it, since it needs the Spark provider."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import Context

from freshrank.clients import spark
from freshrank.commands import REMOTE, Command
from freshrank.pipelines import Pipeline, remote_arguments
from freshrank.stages import DATASET
from freshrank.state.datasets import find_input_files, is_extracted, unextracted_baseline
from freshrank.state.journal import Attempt
from freshrank_airflow.executor import SparkConnection
from freshrank_airflow.operators import StageOperator

# The Dockerfile puts the sources here. Kubernetes takes a driver's file only from its image or from a shared store.
REMOTE_IN_THE_IMAGE = "local:///opt/freshrank/jobs/freshrank_jobs/remote/main.py"


class SparkStageOperator(StageOperator, SparkSubmitOperator):  # type: ignore[misc]  # Only ours returns a name.
    input_bytes = 0  # of the logs to extract

    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        # A retry begins a new attempt, so it must not adopt the driver of the last.
        name = f"freshrank-{pipeline.spec.name}"
        super().__init__(pipeline=pipeline, conn_id=pipeline.settings.spark_conn_id, name=name, durable=False, **kwargs)

    def published_before(self, attempt: Attempt) -> str | None:
        """Spare the cluster an application that would find its records made."""
        if self.stage.output != DATASET:
            return None
        workspace, spec = self.pipeline.workspace, self.pipeline.spec
        input_files = find_input_files(workspace, spec, attempt.day)
        self.input_bytes = input_files.size
        is_done = is_extracted(workspace, input_files) and not unextracted_baseline(workspace, spec, input_files)
        return input_files.dataset_name if is_done else None

    def submit(self, context: Context, command: Command) -> None:
        spark.require_java()
        connection = SparkConnection.of(settings := self.pipeline.settings)
        self.application, self.application_args = _file_of(command.module), command.arguments_with(self.pipeline.file)
        if connection.is_local:
            self.conf = spark.conf(spark.jvm_bytes(self.pipeline.spec.logs, self.input_bytes))
            self.env_vars = dict(spark.ENVIRONMENT)
        elif connection.is_cluster_mode:
            self.application = REMOTE_IN_THE_IMAGE if connection.is_kubernetes else _file_of(REMOTE)
            self.application_args = remote_arguments(self.pipeline, command)
            self.conf, self.env_vars = {"spark.yarn.maxAppAttempts": "1"}, command.variables
        else:
            self.conf, self.env_vars = dict(spark.CLUSTER_CONF), dict(spark.CLUSTER_ENVIRONMENT)
        if command.hosts > 1:
            self.conf |= {"spark.dynamicAllocation.enabled": "false", "spark.executor.instances": str(command.hosts)}
            self.conf |= {key: str(value) for key, value in settings.train_spark_conf.items()}
        SparkSubmitOperator.execute(self, context)

    def on_kill(self) -> None:
        (StageOperator if self._subprocess else SparkSubmitOperator).on_kill(self)


def _file_of(module: str) -> str:
    """Locate a module's file, which spark-submit needs, without importing its package."""
    package, *inside = module.split(".")
    package_spec = find_spec(package)
    assert package_spec
    return str(Path(package_spec.origin or "").parent.joinpath(*inside).with_suffix(".py"))
