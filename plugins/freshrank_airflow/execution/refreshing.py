"""The tasks of a refresh."""

from typing import Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException

from freshrank.state.snapshots import can_be_refreshed
from freshrank_airflow.execution.process import ProcessOperator
from freshrank_airflow.execution.spark_submit import SparkOperator

STEPS = "freshrank_jobs.stages.refreshing"


class SnapshotOperator(SparkOperator):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(module=STEPS, **kwargs)

    def execute(self, context: Context) -> None:
        if not can_be_refreshed(self.pipeline.workspace):
            raise AirflowSkipException("No model with counters, sequences or joined tables is live.")
        self.submit(context, ["snapshot", str(self.pipeline.file)], input_bytes=0)


class ReleaseSnapshotOperator(ProcessOperator):
    def execute(self, context: Context) -> None:
        self.run_module(STEPS, ["release", str(self.pipeline.file)])
