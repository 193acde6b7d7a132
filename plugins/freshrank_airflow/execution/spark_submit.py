"""The tasks that run through spark-submit. Pods need none of them, since a pod is Spark's driver itself."""

import os
import subprocess
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import Context

from freshrank.clients import spark
from freshrank.logs.input_files import InputFiles
from freshrank.pipelines import Pipeline, remote_arguments
from freshrank.preloaded import SPARK_STANDBY, module_command
from freshrank.stages.commands import REMOTE, Command, Ending
from freshrank.stages.declarations import DATASET, GRAPH
from freshrank.stages.graph import Artifact
from freshrank.state.attempts import Attempt
from freshrank.state.datasets import find_input_files, is_extracted, unextracted_baseline
from freshrank.state.experiments import DESCRIPTION, Experiment
from freshrank_airflow.execution.attempts import attempt_stage, pull_inputs, stage_command
from freshrank_airflow.execution.experiments import folder_of, step_command
from freshrank_airflow.execution.refreshing import snapshot_command
from freshrank_airflow.execution.spark_connection import SparkConnection

# The Dockerfile puts the sources here. Kubernetes takes a driver's file only from its image or from a shared store.
REMOTE_IN_THE_IMAGE = "local:///opt/freshrank/jobs/freshrank_jobs/remote/main.py"


class SparkOperator(SparkSubmitOperator):
    """Submits a command to the master that the pipeline's connection names."""

    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        # A retry begins a new attempt, so it must not adopt the driver of the last.
        name = f"freshrank-{pipeline.spec.name}"
        super().__init__(conn_id=pipeline.settings.spark_conn_id, name=name, durable=False, **kwargs)
        self.pipeline = pipeline

    def submit(self, context: Context, command: Command, input_bytes: int = 0, conf: Mapping[str, str] = {}) -> None:
        spark.require_java()
        connection = SparkConnection.of(self.pipeline.settings)
        self.application, self.application_args = _file_of(command.module), command.arguments_with(self.pipeline.file)
        if connection.is_local:
            self.conf, self.env_vars = spark.conf(input_bytes), dict(spark.ENVIRONMENT)
        elif connection.is_cluster_mode:
            self.application = REMOTE_IN_THE_IMAGE if connection.is_kubernetes else _file_of(REMOTE)
            self.application_args = remote_arguments(self.pipeline, command)
            self.conf, self.env_vars = {"spark.yarn.maxAppAttempts": "1"}, command.variables
        else:
            self.conf, self.env_vars = dict(spark.CLUSTER_CONF), dict(spark.CLUSTER_ENVIRONMENT)
        self.conf.update(conf)
        super().execute(context)


class SparkStageOperator(SparkOperator):
    """Submits the declared stage that has the task's name. Extraction is skipped if these files have been extracted."""

    def execute(self, context: Context) -> Any:
        inputs = pull_inputs(stage := GRAPH[self.task_id], context)
        work = partial(self._in_barrier_mode if "gpu" in stage.needs else self._on_the_logs, context, inputs)
        return attempt_stage(self.pipeline, self.task_id, context, next(iter(inputs.values()), None), work)

    def _on_the_logs(self, context: Context, inputs: Mapping[Artifact, str], attempt: Attempt) -> str | None:
        workspace, spec = self.pipeline.workspace, self.pipeline.spec
        input_files = find_input_files(workspace, spec, attempt.day)
        is_done = is_extracted(workspace, input_files) and not unextracted_baseline(workspace, spec, input_files)
        if GRAPH[self.task_id].output == DATASET and is_done:
            return input_files.dataset_name
        command = stage_command(self.pipeline, context, attempt, inputs)
        if SPARK_STANDBY in os.environ:  # `freshrank run` has started a local Spark already.
            spark.require_java()
            line = module_command(command.module, *command.arguments_with(self.pipeline.file), through=SPARK_STANDBY)
            Ending(exit_code=subprocess.call(line)).require_success()
        else:
            self.submit(context, command, spark.jvm_bytes(spec.logs, input_files.size))
        return None

    def _in_barrier_mode(self, context: Context, inputs: Mapping[Artifact, str], attempt: Attempt) -> None:
        settings = self.pipeline.settings
        conf = {"spark.dynamicAllocation.enabled": "false", "spark.executor.instances": str(settings.train_hosts)}
        conf |= {key: str(value) for key, value in settings.train_spark_conf.items()}
        self.submit(context, stage_command(self.pipeline, context, attempt, inputs, "spark"), conf=conf)


class SnapshotOperator(SparkOperator):
    def execute(self, context: Context) -> None:
        self.submit(context, snapshot_command(self.pipeline))


class ExtractExperimentOperator(SparkOperator):
    def execute(self, context: Context) -> None:
        experiment = Experiment.read(Path(folder_of(context)) / DESCRIPTION)
        log_bytes = InputFiles.find(experiment.spec, experiment.days[-1]).size
        self.submit(context, step_command(context, "extract"), log_bytes)


def _file_of(module: str) -> str:
    """Locate a module's file, which spark-submit needs, without importing its package."""
    package, *inside = module.split(".")
    found = find_spec(package)
    assert found
    return str(Path(found.origin or "").parent.joinpath(*inside).with_suffix(".py"))
