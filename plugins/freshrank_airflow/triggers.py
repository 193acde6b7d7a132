"""What the triggerer watches while a run waits, so that the wait starts no worker. The task still decides."""

import asyncio
import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from freshrank.logs.source import Source
from freshrank.spec.logs import Logs

# A waiting task looks for itself so many times in a window, in case the triggerer does not see what it waits for.
LOOKS_A_WINDOW = 10


class _PollingTrigger(BaseTrigger):
    """Wakes the task when the wait seems over, when it cannot tell, and at the latest at `until`, a Unix time."""

    def __init__(self, interval: float, until: float, **subject: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.interval, self.until, self.subject = interval, until, subject

    async def is_over(self) -> bool:
        raise NotImplementedError

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", {"interval": self.interval, "until": self.until, **self.subject}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            while (left := self.until - time.time()) > 0:
                await asyncio.sleep(min(self.interval, left))
                if await self.is_over():
                    break
        except Exception:
            self.log.exception("The triggerer could not look, so the task will")
        yield TriggerEvent("look again")


class LogsTrigger(_PollingTrigger):
    """Its subject is the spec's `logs` as JSON, and the `day`."""

    async def is_over(self) -> bool:
        logs = Logs.model_validate_json(self.subject["logs"])
        return await asyncio.to_thread(Source(logs).has_arrived, self.subject["day"], datetime.now(UTC))


class EarlierRunTrigger(_PollingTrigger):
    """Its subject is the `dag`, and the `logical_date` or the id (`run`) of the run that must end first."""

    async def is_over(self) -> bool:
        from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

        dag, count = self.subject["dag"], sync_to_async(RuntimeTaskInstance.get_dr_count)
        if "run" in self.subject:
            return not await count(dag, run_ids=[self.subject["run"]], states=["running"])
        dates = [datetime.fromisoformat(self.subject["logical_date"])]
        return not await count(dag, logical_dates=dates, states=["running"])
