"""Settles what the run learns and is judged on, and checks those records before a GPU is taken."""

import importlib.util
import logging
from collections.abc import Sequence
from pathlib import Path

from freshrank import quarantine
from freshrank.errors import InputError
from freshrank.lineage import Lineage
from freshrank.planner import make_plan
from freshrank.registry import Version
from freshrank.runs import Outcome, Run
from freshrank.spec import Model
from freshrank.storage import digest
from freshrank.window import Window
from freshrank_jobs.release.rollout import rollout
from freshrank_jobs.stages.context import Context

log = logging.getLogger("freshrank")


def plan(context: Context) -> str:
    window, registry = context.window(), context.registry()
    registry.versions()  # If MLflow hangs, let that be before taking the lock that a rollback needs.
    # This mends a release that was killed, and tells MLflow of a rollback that it missed.
    with rollout(context.settings, context.spec) as releasing:
        versions = releasing.ledger.update(registry)
    return plan_run(context, window, versions).name


def plan_run(context: Context, window: Window, versions: Sequence[Version]) -> Run:
    workspace = context.workspace
    manifests = window.manifests(workspace)
    lineage = Lineage.before(context.day, versions, lambda version: Run(workspace, version.run).as_past(version))
    excluded = quarantine.review(workspace, window, quarantine.suspects_of(lineage))
    quarantine.refuse_if_excluded(context.day, excluded)
    planned = make_plan(
        context.spec,
        manifests,
        lineage,
        beyond_history=window.beyond_history,
        undated=window.undated,
        quarantined=excluded,
        network_code=_network_code(context.spec.model),
        full_retrain=context.full_retrain,
    )
    log.info("%s", planned.start)
    for part in (*planned.train, *planned.holdout):
        part.verify(workspace.records)
    run = Run(workspace, planned.run_name)
    while _was_refused_when_shortened(run):
        run = Run(workspace, f"{context.day}-{digest(run.name)[:10]}")
    if not run.plan_file.exists():
        planned.write(run.plan_file)
    run.plan_file.touch()  # Retention counts from the last time that it was wanted.
    return run


def _was_refused_when_shortened(run: Run) -> bool:
    """Then the whole plan has yet to be tried."""
    outcome = Outcome.read_if_present(run.outcome_file)
    return run.shortened_plan_file.exists() and outcome is not None and outcome.outcome == "refused"


def _network_code(model: Model) -> str | None:
    """Weights belong to the code that they were trained in, so an edit to it must start afresh."""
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
