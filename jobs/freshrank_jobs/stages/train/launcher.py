"""Starts a host's workers and watches them. When one dies the others would wait for ever, so all are stopped."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from freshrank.errors import FreshrankError, InputError
from freshrank.runs import Run
from freshrank.settings import Settings
from freshrank.startup import PARENT
from freshrank_jobs.stages.train.meeting import POLL_SECONDS, Meeting

log = logging.getLogger("freshrank")
SECONDS_TO_JOIN = 600
PASSED_ON = {"storage", "bulk_storage", "train_address", "table_memory", "cache_size", "checkpoint_seconds", "profile"}
Workers = dict[int, subprocess.Popen[bytes]]


def lead(run: Run, settings: Settings) -> None:
    """Returns once the checkpoint is published."""
    if settings.train_hosts > 1:
        _require_address(settings)
        log.info("Waiting for `freshrank worker` on %s more hosts.", settings.train_hosts - 1)
    give_up = time.monotonic() + SECONDS_TO_JOIN
    with Meeting.called(run, settings) as meeting, _launched(meeting, 0, settings) as workers:
        while True:
            trouble = _death(workers) or _absence(meeting, time.monotonic() > give_up)
            if run.checkpoint.exists():
                return
            if trouble:
                raise meeting.complaint() or FreshrankError(f"{trouble} A retry goes on from the last checkpoint.")
            time.sleep(POLL_SECONDS)


def help_out(settings: Settings) -> None:
    """Joins each training that lacks a host, one at a time and without end."""
    _require_address(settings)
    log.info("Waiting for a training in %s that needs another host.", settings.storage)
    while True:
        with suppress(OSError, FreshrankError):  # It has just ended, or another host was quicker.
            for meeting in Meeting.under_way(settings):
                if free := [host for host in range(meeting.call.hosts) if not meeting.was_taken(host)]:
                    _attend(meeting, free[0], settings)
        time.sleep(1)


def _attend(meeting: Meeting, host: int, settings: Settings) -> None:
    with meeting.seat(host), _launched(meeting, host, settings) as workers:
        log.info("Joined %s of %s, as host %s.", meeting.call.run, meeting.call.pipeline, host)
        while meeting.is_attended(0) and not _death(workers):
            time.sleep(POLL_SECONDS)
    log.info("Left %s.", meeting.call.run)


@contextmanager
def _launched(meeting: Meeting, host: int, settings: Settings) -> Iterator[Workers]:
    workers, count = Workers(), meeting.call.workers
    try:
        for rank in range(host * count, (host + 1) * count):
            command = [
                sys.executable,
                "-P",
                "-m",
                f"{__package__}.worker",
                str(meeting.folder),
                str(rank),
                settings.model_dump_json(include=PASSED_ON),
            ]
            workers[rank] = subprocess.Popen(
                command, env=os.environ | {PARENT: str(os.getpid())}, stdin=subprocess.DEVNULL
            )
        yield workers
    finally:
        for process in workers.values():
            process.kill()
        for process in workers.values():
            process.wait()


def _death(workers: Workers) -> str | None:
    codes = {rank: code for rank, process in workers.items() if (code := process.poll()) is not None}
    if not codes:
        return None
    rank = min(codes, key=codes.__getitem__)
    how = f"was killed by signal {-codes[rank]}" if codes[rank] < 0 else f"exited with {codes[rank]}"
    return f"Training worker {rank} {how}."


def _absence(meeting: Meeting, overdue: bool) -> str | None:
    for host in range(1, meeting.call.hosts):
        if not meeting.was_taken(host):
            if overdue:
                return f"Only {host} of {meeting.call.hosts} hosts came. Run `freshrank worker` on the others."
        elif not meeting.is_attended(host):
            return f"Host {host} left the training. See the output of its `freshrank worker`."
    return None


def _require_address(settings: Settings) -> None:
    if not settings.train_address:
        raise InputError(
            "Training across hosts needs FRESHRANK_TRAIN_ADDRESS: the name by which others reach this one."
        )
