"""`freshrank worker`: a host that stands by for trainings, where there is neither Kubernetes nor Spark to start one."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress

import sqlalchemy as sa

from freshrank.errors import FreshrankError
from freshrank.settings import Settings
from freshrank.state import tables
from freshrank.state.opening import open_database, open_workspace
from freshrank_jobs.training.launcher import require_address, take_part
from freshrank_jobs.training.rendezvous import Rendezvous, TrainingRequest

log = logging.getLogger("freshrank")


def join_trainings(settings: Settings) -> None:
    require_address(settings)
    log.info("Waiting for a training in %s that needs another host.", open_database(settings, "").address)
    while True:
        with suppress(OSError, FreshrankError):  # It has just ended, or another host was quicker.
            for rendezvous, host in _vacancies(settings):
                take_part(rendezvous, host, settings)
                log.info("Left %s.", rendezvous.request.run)
        time.sleep(1)


def _vacancies(settings: Settings) -> Iterator[tuple[Rendezvous, int]]:
    for (pipeline,) in open_database(settings, "").rows(sa.select(tables.pipelines.c.pipeline)):
        workspace = open_workspace(settings, pipeline)
        for name, request in workspace.documents.all(TrainingRequest).items():
            rendezvous = Rendezvous(workspace, name)
            free = [host for host in range(request.hosts) if not rendezvous.has_joined(host)]
            if free and rendezvous.is_open and not request.has_engine:
                yield rendezvous, free[0]
