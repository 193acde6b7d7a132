"""The hourly task of one pipeline."""

from airflow.sdk import Context

from freshrank.operations.window import never_failing
from freshrank.pipelines import record_catalog
from freshrank.stages.commands import SPEC, Command
from freshrank_airflow.execution.commands import CommandOperator


class HousekeepingOperator(CommandOperator):
    def command(self, context: Context) -> Command:
        with never_failing():  # On a full disk, nothing can be written until the command has made room.
            record_catalog(self.pipeline.settings)
        return Command("freshrank_jobs.stages.housekeeping", [SPEC], "housekeeping")
