"""Scores each day with the model that would have been live, and with one frozen before the first day."""

import math
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from freshrank.data_checks.inspection import inspect
from freshrank.errors import InputError, RefusedError
from freshrank.gate import Verdict
from freshrank.lineage import rival_for
from freshrank.periods import Period, day_number, shifted
from freshrank.quarantine import decisions, in_force
from freshrank.registry import Version
from freshrank.runs import Run
from freshrank.scoreboard import auc
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.window import Window
from freshrank.workspace import Workspace
from freshrank_jobs.stages.context import Context
from freshrank_jobs.stages.evaluate import as_served, evaluate
from freshrank_jobs.stages.extract import extract
from freshrank_jobs.stages.gate import gate
from freshrank_jobs.stages.plan import plan_run
from freshrank_jobs.stages.train.learning import learn_plan
from freshrank_models import scoring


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
    settings: Settings, spec: Spec, days: Sequence[Period], full_retrain: bool, tell: Callable[[str], None]
) -> Backtest:
    """Needs a Spark session in this process."""
    settings.storage.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".replay-", dir=settings.storage) as scratch:
        apart = settings.model_copy(update={"storage": Path(scratch), "bulk_storage": None})
        context = Context(apart, spec, shifted(days[0], -1), full_retrain=full_retrain)
        # People's decisions only: what the live pipeline found out later, a replay must find out for itself.
        for decision in decisions(Workspace.of(settings, spec.name)):
            if decision.revision is None:
                decision.record(context.workspace)
        tell("extracting records with Spark")
        return _walk(context, _extract(context, days[-1]), days, tell)


def _extract(context: Context, last: Period) -> Window:
    """All that the first run would read, and every day after it."""
    try:
        first = Window.read(context.workspace.window(extract(context)))
    except InputError as error:
        raise InputError(f"A replay starts with a run for the day before --from, {context.day}. {error}") from None
    span = math.floor(day_number(last) - day_number(min(first.revisions))) + 1
    spec = context.spec.model_copy(update={"train": context.spec.train.model_copy(update={"history": f"{span}d"})})
    return Window.read(context.workspace.window(extract(replace(context, spec=spec, day=last))))


def _walk(context: Context, window: Window, days: Sequence[Period], tell: Callable[[str], None]) -> Backtest:
    workspace, versions = context.workspace, list[Version]()
    manifests = {manifest.day: manifest for manifest in window.manifests(workspace) if manifest.kept}
    excluded = in_force(decisions(workspace), {})
    if refusal := _run_day(context, window, versions):
        raise RefusedError(f"There is no model to start from: the run for {context.day} was refused. {refusal}")
    frozen = as_served(Run(workspace, versions[0].run))
    results, pooled = [], []
    for day in (day for day in days if day in manifests and day not in excluded):
        live = Run(workspace, (rival_for(day, versions) or versions[0]).run)
        slices = manifests[day].slices
        ours, theirs = (scoring.score(model, workspace.records, slices) for model in (as_served(live), frozen))
        pooled.append(np.stack([ours.labels[:, 0], ours.scores[:, 0], theirs.scores[:, 0], ours.weights]))
        learnt = sum(p.rows for m in manifests.values() for p in m.slices if live.plan.coverage.has_learnt(p))
        results.append(DayResult(day, len(ours.labels), *_aucs(pooled[-1]), live.plan.day, learnt))
        refusal = _run_day(replace(context, day=day), window, versions) if day != days[-1] else None
        tell(f"{day}  AUC {results[-1].auc:.4f}" + (f"; that day's model was refused. {refusal}" if refusal else ""))
        _drop_old_checkpoints(workspace, versions, shifted(day, 1))
    if not results:
        raise InputError(f"There are no usable rows from {days[0]} to {days[-1]}. Pick other days.")
    return Backtest(results, *_aucs(np.concatenate(pooled, 1)))


def _drop_old_checkpoints(workspace: Workspace, versions: Sequence[Version], next_day: Period) -> None:
    rival = rival_for(next_day, versions) or versions[0]
    anchor = Run(workspace, rival.run).as_past(rival).anchor_for_successors()
    for version in versions:
        if version.run not in (rival.run, anchor and anchor.run):
            shutil.rmtree(Run(workspace, version.run).checkpoint, ignore_errors=True)


def _run_day(context: Context, window: Window, versions: list[Version]) -> str | None:
    """Adds the day's version, with a list for a registry and no export. Returns the reason if it is refused."""
    window = window.until(context.spec, context.day)
    inspect(context.workspace, context.spec, window)
    try:
        run = plan_run(context, window, versions)
    except RefusedError as refusal:
        return str(refusal)
    learn_plan(run, context.settings)
    gate(replace(context, source=evaluate(replace(context, source=run.name))))
    verdict = Verdict.read(run.verdict_file)
    versions.append(Version(len(versions) + 1, context.day, run.name, "promoted" if verdict.passed else "refused", ""))
    return None if verdict.passed else verdict.reason


def _aucs(columns: np.ndarray) -> tuple[float, float]:
    labels, ours, frozen, weights = columns
    return auc(labels, ours, weights), auc(labels, frozen, weights)
