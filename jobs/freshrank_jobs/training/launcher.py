"""Starts a host's workers and watches them. When one dies the others would wait for ever, so all are stopped."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from freshrank.errors import FreshrankError, InputError
from freshrank.settings import Settings
from freshrank.startup import PARENT
from freshrank.state.opening import open_database
from freshrank.state.runs import Run
from freshrank_jobs.training.rendezvous import POLL_SECONDS, Rendezvous, WorkerStage

log = logging.getLogger("freshrank")
SECONDS_TO_JOIN = 600
PASSED_ON = {"storage", "bulk_storage", "train_address", "table_memory", "cache_size", "checkpoint_seconds", "profile"}
Workers = dict[int, subprocess.Popen[bytes]]


def lead(stage: WorkerStage, run: Run, settings: Settings, lease_token: str, is_published: Callable[[], bool]) -> None:
    """Do a stage's work on several workers, and return once its result is published."""
    if settings.train_hosts > 1:
        _require_address(settings)
        log.info("Waiting for `freshrank worker` on %s more hosts.", settings.train_hosts - 1)
    give_up = time.monotonic() + SECONDS_TO_JOIN
    with (
        Rendezvous.open(stage, run, settings, lease_token) as rendezvous,
        _launched(rendezvous, 0, settings) as workers,
    ):
        while True:
            problem = _death(workers) or _absence(rendezvous, time.monotonic() > give_up)
            if is_published():
                return
            if problem:
                retry = "goes on from the last checkpoint" if stage == "train" else "scores the holdout anew"
                raise rendezvous.failure() or FreshrankError(f"{problem} A retry {retry}.")
            time.sleep(POLL_SECONDS)


def join_trainings(settings: Settings) -> None:
    """Join each training that lacks a host, one at a time and without end."""
    _require_address(settings)
    log.info("Waiting for a training in %s that needs another host.", open_database(settings, "").address)
    while True:
        with suppress(OSError, FreshrankError):  # It has just ended, or another host was quicker.
            for rendezvous in Rendezvous.under_way(settings):
                if free := [host for host in range(rendezvous.request.hosts) if not rendezvous.has_joined(host)]:
                    _take_part(rendezvous, free[0], settings)
        time.sleep(1)


def _take_part(rendezvous: Rendezvous, host: int, settings: Settings) -> None:
    with rendezvous.joined_as(host), _launched(rendezvous, host, settings) as workers:
        log.info("Joined %s of %s, as host %s.", rendezvous.request.run, rendezvous.workspace.name, host)
        while rendezvous.is_present(0) and not _death(workers):
            time.sleep(POLL_SECONDS)
    log.info("Left %s.", rendezvous.request.run)


@contextmanager
def _launched(rendezvous: Rendezvous, host: int, settings: Settings) -> Iterator[Workers]:
    workers, count = Workers(), rendezvous.request.workers
    # URLs with passwords go in the environment, because other users can read a command line.
    url = settings.database_url.get_secret_value() if settings.database_url else ""
    urls = {"FRESHRANK_DATABASE_URL": url, "FRESHRANK_MLFLOW_URI": settings.mlflow_store}
    environment = os.environ | urls | {PARENT: str(os.getpid())}
    try:
        for rank in range(host * count, (host + 1) * count):
            command = [
                sys.executable,
                "-P",
                "-m",
                f"{__package__}.worker",
                rendezvous.workspace.name,
                rendezvous.id,
                str(rank),
                settings.model_dump_json(include=PASSED_ON),
            ]
            workers[rank] = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)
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


def _absence(rendezvous: Rendezvous, overdue: bool) -> str | None:
    for host in range(1, rendezvous.request.hosts):
        if not rendezvous.has_joined(host):
            if overdue:
                return f"Only {host} of {rendezvous.request.hosts} hosts came. Run `freshrank worker` on the others."
        elif not rendezvous.is_present(host):
            return f"Host {host} left the training. See the output of its `freshrank worker`."
    return None


def _require_address(settings: Settings) -> None:
    if not settings.train_address:
        raise InputError(
            "Training across hosts needs FRESHRANK_TRAIN_ADDRESS: the name by which others reach this one."
        )
