"""Settles what the run learns and is judged on, and checks those records before a GPU is taken."""

import importlib.util
import logging
from collections.abc import Sequence
from pathlib import Path

from freshrank import quarantine
from freshrank.errors import InputError, PermanentError, RefusedError
from freshrank.lineage import Lineage
from freshrank.planner import make_plan
from freshrank.registry import Version
from freshrank.runs import Run
from freshrank.spec import Model
from freshrank.storage import digest
from freshrank.window import Window, extraction_settings
from freshrank_jobs.stages.context import Context

log = logging.getLogger("freshrank")


def plan(context: Context) -> str:
    return plan_run(context, Window.read(context.workspace.window(context.source)), context.registry().versions()).name


def plan_run(context: Context, window: Window, versions: Sequence[Version]) -> Run:
    workspace = context.workspace
    if window.settings != extraction_settings(context.spec):
        raise PermanentError("The spec has changed since these records were extracted. Run again, from `extract`.")
    manifests = window.manifests(workspace)
    lineage = Lineage.before(context.day, versions, lambda version: Run(workspace, version.run).as_past(version))
    with workspace.lock("quarantine"):
        for decision in quarantine.newly_suspect(lineage, quarantine.decisions(workspace)):
            log.warning("%s is quarantined: %s.", decision.day, decision.reason)
            decision.record(workspace)
        for decision in quarantine.carried_over(quarantine.decisions(workspace), window):
            decision.record(workspace)
        for decision in quarantine.mostly_rejected(manifests, quarantine.decisions(workspace)):
            log.warning("%s is quarantined: %s.", decision.day, decision.reason)
            decision.record(workspace)
    excluded = quarantine.in_force(quarantine.decisions(workspace), window.revisions)
    if own := excluded.get(context.day):
        raise RefusedError(f"{own.day} was excluded by {own.by}: {own.reason}. `freshrank readmit` lets it back in.")
    planned = make_plan(
        context.spec,
        manifests,
        lineage,
        beyond_history=window.beyond_history,
        quarantined=excluded,
        network_code=_network_code(context.spec.model),
        full_retrain=context.full_retrain,
    )
    log.info("%s", planned.start)
    for part in (*planned.train, *planned.holdout):
        part.verify(workspace.records)
    run = Run(workspace, planned.run_name)
    if not run.plan_file.exists():
        planned.write(run.plan_file)
    return run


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
