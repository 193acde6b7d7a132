"""Decides which rows the run trains and is evaluated on, and verifies those records before a GPU is taken."""

import importlib.util
import logging
from pathlib import Path

from freshrank.errors import InputError
from freshrank.lifecycle.plan import Plan
from freshrank.lifecycle.planner import make_plan
from freshrank.lifecycle.quarantine import refuse_if_excluded, suspects_of
from freshrank.spec import Model
from freshrank.state.quarantine import Quarantine
from freshrank.state.runs import Outcome, Run, lineage_before
from freshrank.state.snapshots import bundle_of
from freshrank.storage.documents import digest
from freshrank_jobs.context import Context
from freshrank_jobs.release.rollout import reconcile

log = logging.getLogger("freshrank")


def plan(context: Context) -> str:
    workspace, dataset = context.workspace, context.dataset()
    if not context.is_backtest:
        reconcile(context.settings, context.spec)
    lineage = lineage_before(workspace, context.day)
    # A rolled-back version of a later day is not in the lineage, but it may have been the first to learn these days.
    Quarantine(workspace).record_pending(dataset.revisions)
    excluded = Quarantine(workspace).review(dataset, suspects_of(lineage))
    refuse_if_excluded(context.day, excluded)
    planned = make_plan(
        context.spec,
        dataset,
        workspace.manifest,
        lineage,
        quarantined=excluded,
        network_code=_network_code(context.spec.model),
        full_retrain=context.full_retrain,
    )
    log.info("%s", planned.start)
    if not context.is_backtest:
        bundle_of(workspace, planned).require_within(context.spec.serving.most_gb)
    records = workspace.records
    for part in (*planned.train, *planned.holdout):
        part.verify(records)
    run = Run(workspace, planned.run_name)
    while _was_refused_when_shortened(run):
        run = Run(workspace, f"{context.day}-{digest(run.name)[:10]}")
    with workspace.transaction():
        if not workspace.documents.touch(Plan, run.name):  # Retention counts from the last time that it was wanted.
            run.put(planned)
    return run.name


def _was_refused_when_shortened(run: Run) -> bool:
    """Tell whether the whole plan has yet to be tried, which then needs a run of its own."""
    outcome = run.get(Outcome)
    return outcome is not None and outcome.outcome == "refused" and run.is_shortened


def _network_code(model: Model) -> str | None:
    """Return a digest of a custom network's module. Weights belong to their code, so an edit must start afresh."""
    if model.network is None:
        return None
    module = model.network.partition(":")[0]
    try:
        found = importlib.util.find_spec(module)
    except ImportError:
        found = None
    if found is None or found.origin is None or not found.has_location:
        raise InputError(f"model.network: there is no module {module!r}. Install it, or put its folder on PYTHONPATH.")
    return digest(Path(found.origin).read_bytes())
