"""Starts a host's workers and watches them. When one dies the others would wait for ever, so all are stopped."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from freshrank.errors import FreshrankError, InputError
from freshrank.evaluation.results import Evaluation
from freshrank.settings import Settings
from freshrank.startup import PARENT
from freshrank.state.runs import Run
from freshrank_jobs.training.rendezvous import POLL_SECONDS, Rendezvous, WorkerStage

log = logging.getLogger("freshrank")
SECONDS_TO_JOIN = 600
PASSED_ON = {
    "storage",
    "bulk_storage",
    "train_address",
    "train_confined",
    "table_memory",
    "cache_size",
    "checkpoint_seconds",
    "profile",
}
Workers = dict[int, subprocess.Popen[bytes]]


def lead(stage: WorkerStage, run: Run, settings: Settings, lease_token: str, name: str | None = None) -> None:
    """Do a stage's work as host 0, and return once its result is published. An engine names the rendezvous."""
    if settings.train_hosts > 1:
        require_address(settings)
        log.info("Waiting for %s more hosts.", settings.train_hosts - 1)
    give_up = time.monotonic() + SECONDS_TO_JOIN
    with (
        Rendezvous.open(stage, run, settings, lease_token, name) as rendezvous,
        _launched(rendezvous, 0, settings) as workers,
    ):
        while True:
            problem = _death(workers) or _absence(rendezvous, time.monotonic() > give_up)
            if run.checkpoint.exists() if stage == "train" else run.has(Evaluation):
                return
            if problem:
                retry = "goes on from the last checkpoint" if stage == "train" else "scores the holdout anew"
                raise rendezvous.failure() or FreshrankError(f"{problem} A retry {retry}.")
            time.sleep(POLL_SECONDS)


def take_part(rendezvous: Rendezvous, host: int, settings: Settings) -> str | None:
    """Be one of the other hosts, until host 0 has finished. Return how a worker here has died, if one has."""
    with rendezvous.joined_as(host), _launched(rendezvous, host, settings) as workers:
        log.info("Joined %s of %s, as host %s.", rendezvous.request.run, rendezvous.workspace.name, host)
        while rendezvous.is_present(0):
            if death := _death(workers):
                log.warning("%s", death)
                return death
            time.sleep(POLL_SECONDS)
    return None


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
                request = rendezvous.request
                remedy = "The cluster may lack room." if request.has_engine else "Run `freshrank worker` on the others."
                return f"Only {host} of {request.hosts} hosts came. {remedy}"
        elif not rendezvous.is_present(host):
            return f"Host {host} left the training. Its own output says why."
    return None


def require_address(settings: Settings) -> None:
    if not settings.train_address:
        raise InputError(
            "Training across hosts needs FRESHRANK_TRAIN_ADDRESS: the name by which others reach this one."
        )
