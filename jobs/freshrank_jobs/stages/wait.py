"""Waits for the day's logs, in a pod. Where stages are subprocesses, a sensor does this without holding a worker."""

import logging
import time
from datetime import UTC, datetime

from freshrank.logs.source import Source
from freshrank.operations.window import announce_wait, never_arrived, note_waiting, seconds_between_looks
from freshrank_jobs.context import Context

log = logging.getLogger("freshrank")


def wait(context: Context) -> str:
    spec, day = context.spec, context.day
    Source(spec.logs).require_begun(day)
    give_up = context.wait_until and context.wait_until.astimezone(UTC)
    owner = context.attempt.owner if context.attempt else None
    while not _has_logs(context) and give_up:
        if datetime.now(UTC) > give_up:
            raise never_arrived(spec, day)
        log.info("%s", announce_wait(context.workspace, spec, day, give_up, owner))
        time.sleep(seconds_between_looks(spec))
    return Source(spec.logs).require(day).path


def _has_logs(context: Context) -> bool:
    arrived = not context.wait_until or Source(context.spec.logs).has_arrived(context.day, datetime.now(UTC))
    if deadline := context.deadline:
        note_waiting(context.settings, context.spec, deadline, arrived)
    return arrived
