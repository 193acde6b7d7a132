"""Gives the next free GPU to the run that is due. By itself, Airflow would prefer a backfill's older dates."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.task.priority_strategy import PriorityWeightStrategy

DUE, ASKED_FOR, BACKFILL = 100, 50, 1


class DeadlineFirst(PriorityWeightStrategy):
    """Weighs a task by its run's id, because Airflow asks before the task is tied to its run."""

    def get_weight(self, ti: Any) -> int:
        run = ti.run_id or ""
        if found := re.match(r"(?:scheduled|asset_triggered)__(.+?[+-]\d\d:\d\d)", run):
            # An old one has been cleared, or is being reprocessed by a backfill.
            return DUE if datetime.now(UTC) - datetime.fromisoformat(found[1]) < timedelta(days=1) else BACKFILL
        return BACKFILL if run.startswith("backfill__") else ASKED_FOR
