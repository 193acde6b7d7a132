"""Waits for the day's logs, in a pod. Where stages are subprocesses, a sensor does this without holding a worker."""

import logging
import time
from datetime import UTC, datetime

from freshrank.logs.arrival import has_arrived
from freshrank.logs.sources import require_begun, require_day
from freshrank.operations.window import announce_wait, never_arrived, note_waiting, seconds_between_looks
from freshrank_jobs.context import Context

log = logging.getLogger("freshrank")


def wait(context: Context) -> str:
    spec, day = context.spec, context.day
    require_begun(spec.logs, day)
    give_up = context.wait_until and context.wait_until.astimezone(UTC)
    owner = context.attempt.owner if context.attempt else None
    while not _has_logs(context) and give_up:
        if datetime.now(UTC) > give_up:
            raise never_arrived(spec, day)
        log.info("%s", announce_wait(context.workspace, spec, day, give_up, owner))
        time.sleep(seconds_between_looks(spec))
    return require_day(spec.logs, day).path


def _has_logs(context: Context) -> bool:
    arrived = not context.wait_until or has_arrived(context.spec.logs, context.day, datetime.now(UTC))
    if deadline := context.deadline:
        note_waiting(context.settings, context.spec, deadline, arrived)
    return arrived
