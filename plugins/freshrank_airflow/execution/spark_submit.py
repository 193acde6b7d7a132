"""The tasks that run through spark-submit."""

import os
import subprocess
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import BaseHook, Context
from airflow.sdk.exceptions import AirflowNotFoundException

from freshrank.clients import spark
from freshrank.errors import PermanentError
from freshrank.pipelines import Pipeline
from freshrank.preloaded import SPARK_STANDBY, module_command
from freshrank.stages.declarations import DATASET, GRAPH
from freshrank.stages.graph import Artifact
from freshrank.state.attempts import Attempt
from freshrank.state.datasets import find_input_files, is_extracted, unextracted_baseline
from freshrank_airflow.execution.attempts import RUNNER, attempt_stage, pull_inputs, stage_arguments
from freshrank_airflow.execution.process import require_success


class SparkOperator(SparkSubmitOperator):
    """Submits a module of the jobs to the master that the pipeline's connection names."""

    def __init__(self, *, module: str, pipeline: Pipeline, **kwargs: Any) -> None:
        name = f"freshrank-{pipeline.spec.name}"
        super().__init__(application=_file_of(module), conn_id=pipeline.settings.spark_conn_id, name=name, **kwargs)
        self.pipeline = pipeline

    def submit(self, context: Context, arguments: list[str], input_bytes: int) -> None:
        connection = self.pipeline.settings.spark_conn_id
        spark.require_java()
        try:
            master = BaseHook.get_connection(connection).host or ""
        except AirflowNotFoundException:
            # Left to itself, the provider would submit to YARN.
            raise PermanentError(
                f"Airflow has no connection {connection!r}. Add one of type Spark, with the master as host."
            ) from None
        if master == "local" or master.startswith("local["):
            self.conf, self.env_vars = spark.conf(input_bytes), dict(spark.ENVIRONMENT)
        else:
            self.conf, self.env_vars = dict(spark.CLUSTER_CONF), dict(spark.CLUSTER_ENVIRONMENT)
        self.application_args = arguments
        super().execute(context)


class SparkStageOperator(SparkOperator):
    """Submits the declared stage that has the task's name. Extraction is skipped if these files have been extracted."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(module=RUNNER, **kwargs)

    def execute(self, context: Context) -> Any:
        inputs = pull_inputs(GRAPH[self.task_id], context)
        work = partial(self._submit, context, inputs)
        return attempt_stage(self.pipeline, self.task_id, context, next(iter(inputs.values()), None), work)

    def _submit(self, context: Context, inputs: Mapping[Artifact, str], attempt: Attempt) -> str | None:
        workspace, spec = self.pipeline.workspace, self.pipeline.spec
        input_files = find_input_files(workspace, spec, attempt.day)
        is_done = is_extracted(workspace, input_files) and not unextracted_baseline(workspace, spec, input_files)
        if GRAPH[self.task_id].output == DATASET and is_done:
            return input_files.dataset_name
        arguments = stage_arguments(self.pipeline, context, attempt, inputs)
        if SPARK_STANDBY in os.environ:  # `freshrank run` has started a local Spark already.
            spark.require_java()
            require_success(subprocess.call(module_command(RUNNER, *arguments, through=SPARK_STANDBY)))
        else:
            self.submit(context, arguments, input_files.size)
        return None


def _file_of(module: str) -> str:
    """Locate a module's file, which spark-submit needs, without importing its package."""
    package, *inside = module.split(".")
    found = find_spec(package)
    if not (found and found.origin):
        raise PermanentError(f"{package} is not installed beside the Airflow plugin. Install freshrank again.")
    return str(Path(found.origin).parent.joinpath(*inside).with_suffix(".py"))
