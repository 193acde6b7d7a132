"""Decides which rows the run trains and is evaluated on, and verifies those records before a GPU is taken."""

import logging
from dataclasses import replace

from freshrank.lifecycle.changes import has_other_inputs, network_code
from freshrank.lifecycle.plan import DatasetVersion, Plan
from freshrank.lifecycle.planner import make_plan
from freshrank.lifecycle.quarantine import refuse_if_excluded, suspects_of
from freshrank.lifecycle.versions import LOST, Lineage, Unlearning
from freshrank.spec import Spec
from freshrank.state.bundles import bundle_of
from freshrank.state.datasets import BaselineDataset, baseline_dataset_name
from freshrank.state.quarantine import Quarantine, record_corrections, unlearning_for
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Outcome, Run, lineage_before
from freshrank.storage.documents import digest
from freshrank_jobs.context import Context
from freshrank_jobs.release.rollout import reconcile

log = logging.getLogger("freshrank")


def plan(context: Context) -> str:
    workspace, dataset = context.workspace, context.dataset()
    context = replace(context, spec=context.spec.with_found_crosses(dataset.found_crosses))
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
        unlearning=_unlearning(context, dataset, lineage),
        network_code=network_code(context.spec.model),
        full_retrain=context.full_retrain,
    )
    if lineage.baseline and has_other_inputs(lineage.baseline.plan.spec, context.spec):
        planned = _with_baseline_holdout(context, planned, lineage.baseline.plan.spec)
    log.info("%s", planned.start)
    if not context.is_backtest:
        bundle_of(workspace, planned).require_within(context.spec.serving.most_gb)
    records = workspace.records
    for part in (*planned.train, *planned.holdout, *planned.baseline_holdout):
        part.verify(records)
    run = Run(workspace, planned.run_name)
    while _was_refused_when_shortened(run):
        run = Run(workspace, f"{context.day}-{digest(run.name)[:10]}")
    with workspace.transaction():
        if not workspace.documents.touch(Plan, run.name):  # Retention counts from the last time that it was wanted.
            run.put(planned)
    return run.name


def _unlearning(context: Context, dataset: DatasetVersion, lineage: Lineage) -> Unlearning:
    workspace, spec = context.workspace, context.spec
    # Running an old day again is the only way to learn of a correction to a day that later runs no longer read.
    if (live := ReleaseLog(workspace).live) and live.day > context.day and (run := Run(workspace, live.run)).has(Plan):
        for day in sorted(record_corrections(workspace, run.plan, spec, [dataset])):
            log.info("The live model learnt %s before it was corrected. The next day's run unlearns it.", day)
    if lineage.baseline is None:
        return Unlearning()
    reshaped = workspace.documents.get(
        BaselineDataset, baseline_dataset_name(context.source, lineage.baseline.plan.spec)
    )
    others = [workspace.documents.require(DatasetVersion, reshaped.dataset)] if reshaped and reshaped.dataset else []
    return unlearning_for(workspace, lineage.baseline.plan, spec, [dataset, *others])


def _was_refused_when_shortened(run: Run) -> bool:
    """Tell whether the whole plan has yet to be tried, which then needs a run of its own."""
    outcome = run.get(Outcome)
    return outcome is not None and outcome.outcome in LOST and run.is_shortened


def _with_baseline_holdout(context: Context, planned: Plan, baseline_spec: Spec) -> Plan:
    """Add the holdout's slices as the baseline's spec shapes them. A day is always cut at the same rows."""
    workspace = context.workspace
    reshaped = workspace.documents.get(BaselineDataset, baseline_dataset_name(context.source, baseline_spec))
    if reshaped is None or reshaped.dataset is None:
        return planned.model_copy(update={"no_baseline_holdout": reshaped.problem if reshaped else ""})
    revisions, held = workspace.documents.require(DatasetVersion, reshaped.dataset).revisions, planned.holdout
    days = sorted({part.day for part in held} & revisions.keys())
    stored = (
        workspace.manifest(day, revisions[day]) for day in days if workspace.revision(day, revisions[day]).exists()
    )
    slices = [part for manifest in stored for part in manifest.slices if part.id in {wanted.id for wanted in held}]
    return planned.model_copy(update={"baseline_holdout": slices})
