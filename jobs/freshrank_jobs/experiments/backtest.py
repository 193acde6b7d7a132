"""Scores each day with the model that would have been live, and with one frozen before the first day."""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from freshrank.errors import InputError, RefusedError
from freshrank.evaluation.gate import Verdict
from freshrank.evaluation.scoreboard import auc
from freshrank.lifecycle.datasets import DatasetVersion
from freshrank.lifecycle.quarantine import in_force
from freshrank.lifecycle.versions import Version
from freshrank.periods import Period, day_number, shifted
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.stages.declarations import DATASET, GRAPH, VERDICT
from freshrank.state.opening import open_workspace
from freshrank.state.quarantine import Quarantine
from freshrank.state.runs import Run, lineage_before
from freshrank.state.versions import Versions
from freshrank.state.workspace import Workspace
from freshrank_jobs.context import Context
from freshrank_jobs.experiments.scores import KeepScores
from freshrank_jobs.stages.extract import extract
from freshrank_jobs.stages.runner import stage_function
from freshrank_jobs.training.loading import as_served
from freshrank_models.training import scoring


@dataclass(frozen=True)
class DayResult:
    day: Period
    rows: int
    auc: float
    frozen_auc: float
    model_day: Period
    model_rows: int  # how many rows that model and its ancestors have learnt


@dataclass(frozen=True)
class Backtest:
    """AUCs are on the main label. The pooled ones are over all days' rows at once."""

    days: list[DayResult]
    pooled_auc: float
    pooled_frozen_auc: float


def backtest(
    settings: Settings,
    spec: Spec,
    days: Sequence[Period],
    full_retrain: bool,
    tell: Callable[[str], None],
    keep: KeepScores = lambda *_: None,
) -> Backtest:
    """Replay the days, and give `keep` the scores of each. This needs a Spark session in this process."""
    settings.storage.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".replay-", dir=settings.storage) as scratch:
        alone = {"database_url": None, "bulk_storage": None, "train_workers": 1, "train_hosts": 1}
        apart = settings.model_copy(update={"storage": Path(scratch), **alone})
        context = Context(apart, spec, shifted(days[0], -1), full_retrain=full_retrain, is_backtest=True)
        # Only people's decisions are copied. What the live pipeline found out later, a replay must find out for itself.
        for decision in Quarantine(open_workspace(settings, spec.name)).decisions():
            if decision.revision is None:
                Quarantine(context.workspace).record(decision)
        tell("extracting records with Spark")
        return _walk(context, _extract(context, days[-1]), days, tell, keep)


def _extract(context: Context, last: Period) -> DatasetVersion:
    """Extract all that the first run would read, and every day after it."""
    try:
        first = context.workspace.documents.require(DatasetVersion, extract(context))
    except InputError as error:
        raise InputError(f"A replay starts with a run for the day before --from, {context.day}. {error}") from None
    span = math.floor(day_number(last) - day_number(min(first.revisions))) + 1
    spec = context.spec.model_copy(update={"train": context.spec.train.model_copy(update={"history": f"{span}d"})})
    return context.workspace.documents.require(DatasetVersion, extract(replace(context, spec=spec, day=last)))


def _walk(
    context: Context, dataset: DatasetVersion, days: Sequence[Period], tell: Callable[[str], None], keep: KeepScores
) -> Backtest:
    workspace = context.workspace
    manifests = {day: found for day, at in dataset.revisions.items() if (found := workspace.manifest(day, at)).kept}
    excluded = in_force(Quarantine(workspace).decisions(), {})
    if refusal := _run_day(context, dataset):
        raise RefusedError(f"There is no model to start from: the run for {context.day} was refused. {refusal}")
    frozen = as_served(_live(workspace, days[0])[0])
    results, pooled = [], []
    for day in (day for day in days if day in manifests and day not in excluded):
        live = _live(workspace, day)[0]
        slices = manifests[day].slices
        ours, theirs = (scoring.score(model, workspace.records, slices) for model in (as_served(live), frozen))
        keep(day, ours)
        pooled.append(np.stack([ours.labels[:, 0], ours.scores[:, 0], theirs.scores[:, 0], ours.weights]))
        learnt = sum(p.rows for m in manifests.values() for p in m.slices if live.plan.coverage.has_learnt(p))
        results.append(DayResult(day, len(ours.labels), *_aucs(pooled[-1]), live.plan.day, learnt))
        refusal = _run_day(replace(context, day=day), dataset) if day != days[-1] else None
        tell(f"{day}  AUC {results[-1].auc:.4f}" + (f"; that day's model was refused. {refusal}" if refusal else ""))
        needed = {run.checkpoint for run in _live(workspace, shifted(day, 1))}
        for checkpoint in workspace.blobs.find("runs/*/checkpoint").keys() - needed:
            checkpoint.discard()
    if not results:
        raise InputError(f"There are no usable rows from {days[0]} to {days[-1]}. Pick other days.")
    return Backtest(results, *_aucs(np.concatenate(pooled, 1)))


def _live(workspace: Workspace, day: Period) -> list[Run]:
    """Return the run that would have been live on this day, and then the best baseline, if that is another."""
    live = lineage_before(workspace, day).baseline
    assert live is not None
    best = live.best_baseline_for_successors()
    return [Run(workspace, live.version.run), *([Run(workspace, best.run)] if best else [])]


def _run_day(context: Context, dataset: DatasetVersion) -> str | None:
    """Run every stage that needs no outside service, and record the version. Return the reason if it is refused."""
    workspace, day = context.workspace, context.day
    workspace.documents.put(day, dataset.until(context.spec, day))
    published = {DATASET: day}
    try:
        for stage in GRAPH.descendants(GRAPH.producer(DATASET).name):
            if set(stage.needs) <= {"gpu", "workers", "spark"} and published.keys() >= set(stage.inputs):
                published[stage.output] = stage_function(stage.name)(context.given(stage, published))
    except RefusedError as refusal:
        return str(refusal)
    verdict, versions = Run(workspace, published[VERDICT]).require(Verdict), Versions(workspace)
    number = 1 + max((version.number for version in versions.around(day)), default=0)
    versions.add(Version(number, day, published[VERDICT], "promoted" if verdict.passed else "refused"))
    return None if verdict.passed else verdict.reason


def _aucs(columns: np.ndarray) -> tuple[float, float]:
    labels, ours, frozen, weights = columns
    return auc(labels, ours, weights), auc(labels, frozen, weights)
