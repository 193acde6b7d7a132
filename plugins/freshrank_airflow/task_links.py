"""The buttons on a task's page. Airflow asks for their addresses when the task ends."""

from typing import Any

from airflow.sdk import BaseOperatorLink

from freshrank.links import report_link, run_link
from freshrank.runs import Run


class MlflowRunLink(BaseOperatorLink):
    name = "MLflow run"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return run_link(operator.pipeline.settings, Run(operator.pipeline.workspace, operator.source or "")) or ""


class ReportLink(BaseOperatorLink):
    name = "Report"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return report_link(operator.pipeline.settings, Run(operator.pipeline.workspace, operator.source or "")) or ""
