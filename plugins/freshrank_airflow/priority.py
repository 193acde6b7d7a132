"""Who gets the next free GPU. At equal weight Airflow takes the oldest date, which is the backfill."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.task.priority_strategy import PriorityWeightStrategy

DUE, ASKED_FOR, BACKFILL = 100, 50, 1


class DeadlineFirst(PriorityWeightStrategy):
    """Airflow asks before a task is tied to its run, so the run's id is all that there is to go by."""

    def get_weight(self, ti: Any) -> int:
        run = ti.run_id or ""
        if found := re.match(r"(?:scheduled|asset_triggered)__(.+?[+-]\d\d:\d\d)", run):
            # An old one has been cleared, or is being reprocessed by a backfill.
            return DUE if datetime.now(UTC) - datetime.fromisoformat(found[1]) < timedelta(days=1) else BACKFILL
        return BACKFILL if run.startswith("backfill__") else ASKED_FOR
