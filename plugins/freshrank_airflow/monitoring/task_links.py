"""The buttons on a task's page. Airflow asks for their addresses when the task ends."""

from typing import Any

from airflow.sdk import BaseOperatorLink

from freshrank.state.runs import Run


class MlflowRunLink(BaseOperatorLink):
    name = "MLflow run"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return _links(operator).get("MLflow", "")


class ReportLink(BaseOperatorLink):
    name = "Report"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return _links(operator).get("report", "")


def _links(operator: Any) -> dict[str, str]:
    return Run(operator.pipeline.workspace, operator.source or "").links(operator.pipeline.settings)
