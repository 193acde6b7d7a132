"""The tasks of a refresh."""

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException

from freshrank.pipelines import Pipeline
from freshrank.stages.commands import SPEC, Command
from freshrank.state.snapshots import can_be_refreshed
from freshrank_airflow.execution.commands import CommandOperator

STEPS = "freshrank_jobs.stages.refreshing"


def snapshot_command(pipeline: Pipeline) -> Command:
    if not can_be_refreshed(pipeline.workspace):
        raise AirflowSkipException("No model with counters, sequences or joined tables is live.")
    return Command(STEPS, ["snapshot", SPEC], "extract")


class SnapshotPodOperator(CommandOperator):
    def command(self, context: Context) -> Command:
        return snapshot_command(self.pipeline)


class ReleaseSnapshotOperator(CommandOperator):
    def command(self, context: Context) -> Command:
        return Command(STEPS, ["release", SPEC], "deploy", changes_servers=True)
