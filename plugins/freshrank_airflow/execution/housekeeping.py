"""The hourly task of one pipeline."""

from datetime import UTC, datetime
from typing import Any

from airflow.sdk import BaseOperator, Context

from freshrank.operations.alerts.incidents import Incidents
from freshrank.operations.alerts.live_model import check_freshness
from freshrank.operations.retention import apply_retention
from freshrank.pipelines import Pipeline


class HousekeepingOperator(BaseOperator):
    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pipeline = pipeline

    def execute(self, context: Context) -> None:
        settings, spec, now = self.pipeline.settings, self.pipeline.spec, datetime.now(UTC)
        try:
            # This comes first, because on a full disk the alerts cannot be stored until it has made room.
            for removed in apply_retention(settings, spec, now):
                self.log.info("Removed %s", removed)
        finally:
            check_freshness(settings, spec, now)
            Incidents.of(settings, spec.name).deliver()
