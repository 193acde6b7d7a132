"""Loads a run's model for scoring, in the precision in which it is served."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from freshrank.clients.registry import Registry
from freshrank.errors import DamagedError, InputError
from freshrank.lifecycle.changes import network_code
from freshrank.lifecycle.plan import Plan
from freshrank.settings import Settings
from freshrank.state.runs import Run
from freshrank.storage.scratch import scratch
from freshrank_models.export.saved_model import load_export
from freshrank_models.networks.ranker import Ranker
from freshrank_models.training import checkpoint

log = logging.getLogger("freshrank")


def as_served(run: Run) -> Ranker:
    with run.checkpoint.on_disk() as folder:
        return checkpoint.load(folder, run.plan.spec.table.serve_as)


def from_any_copy(run: Run, version: int, settings: Settings) -> Ranker | None:
    """Load the model from its checkpoint, its export or MLflow's copy. Return None if all are gone or damaged."""

    def from_export(fetch: Callable[[Path], None]) -> Ranker:
        with scratch() as folder:
            fetch(folder)
            return load_export(folder, run.plan.columns, run.plan.spec.model)

    sources: list[Callable[[], Ranker]] = [
        lambda: as_served(run),
        lambda: from_export(run.export.copy_to),
        lambda: from_export(partial(Registry(settings, run.workspace.name).download, version)),
    ]
    for load in sources:
        try:
            return load()
        except DamagedError as error:
            log.info("One copy of version %s cannot be used. %s", version, error)
    return None


def has_its_code(theirs: Plan) -> bool:
    try:
        return network_code(theirs.spec.model) == theirs.network_code
    except InputError:
        return False
