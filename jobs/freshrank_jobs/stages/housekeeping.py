"""The hourly work for one pipeline."""

from datetime import UTC, datetime

from freshrank.operations.incidents import Incidents
from freshrank.operations.model_alerts import check_freshness
from freshrank.operations.retention import apply_retention
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank_jobs.context import Context


def housekeeping(context: Context) -> str:
    keep_house(context.settings, context.spec, datetime.now(UTC))
    return ""


def keep_house(settings: Settings, spec: Spec, now: datetime) -> None:
    try:
        # This comes first, because on a full disk the alerts cannot be stored until it has made room.
        for removed in apply_retention(settings, spec, now):
            print("Removed", removed)
    finally:
        check_freshness(settings, spec, now)
        Incidents.of(settings, spec.name).deliver()
