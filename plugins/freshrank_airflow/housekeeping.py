"""The hourly task of one pipeline."""

from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.sdk import BaseOperator, Context

from freshrank.alerts.incidents import Incidents
from freshrank.alerts.live_model import check_freshness
from freshrank.pipelines import Pipeline
from freshrank.retention import tidy


class HousekeepingOperator(BaseOperator):
    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pipeline = pipeline

    def execute(self, context: Context) -> None:
        settings, spec, now = self.pipeline.settings, self.pipeline.spec, datetime.now(UTC)
        check_freshness(settings, spec, now)
        Incidents.of(settings, spec.name).deliver()
        retention = timedelta(days=settings.retention_days)
        for path in tidy(self.pipeline.workspace, retention, spec.schedule.window_length, now):
            self.log.info("Removed %s", path)
