"""Runs the production stages over past days, in storage of their own."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from freshrank.errors import InputError, RefusedError
from freshrank.evaluation.gate import Verdict
from freshrank.lifecycle.plan import DatasetVersion
from freshrank.lifecycle.quarantine import in_force
from freshrank.lifecycle.versions import Version
from freshrank.periods import Period, day_number, shifted
from freshrank.records.manifest import Slice
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.stages import DATASET, RETRAINING, VERDICT
from freshrank.state.quarantine import Quarantine
from freshrank.state.runs import Run, Versions, lineage_before
from freshrank.state.workspace import Workspace, open_workspace
from freshrank_jobs.context import Context
from freshrank_jobs.stages.extract import extract
from freshrank_jobs.stages.runner import stage_function

Tell = Callable[[str], None]


@dataclass(frozen=True)
class ServedDay:
    """A day's rows, and the run whose model would have been live on it."""

    day: Period
    slices: list[Slice]
    live: Run
    learnt: list[Slice]  # by that model and its ancestors


def sandbox(settings: Settings, spec: Spec, first: Period, folder: Path, full_retrain: bool = False) -> Context:
    """Return the context of the run for the day before `first`, whose state is all in `folder`."""
    alone = {"storage": folder, "database_url": None, "bulk_storage": None, "train_workers": 1, "train_hosts": 1}
    context = Context(settings.model_copy(update=alone), spec, shifted(first, -1), "", full_retrain, is_backtest=True)
    # Only people's decisions are copied. What the live pipeline found out later, a replay must find out for itself.
    quarantine = Quarantine(context.workspace)
    if not quarantine.decisions():
        for decision in Quarantine(open_workspace(settings, spec.name)).decisions():
            if decision.revision is None:
                quarantine.record(decision)
    return context


def extract_days(context: Context, last: Period) -> DatasetVersion:
    """Extract all that the first run would read, and every day after it."""
    try:
        first = context.workspace.documents.require(DatasetVersion, extract(context))
    except InputError as error:
        raise InputError(f"A replay starts with a run for the day before --from, {context.day}. {error}") from None
    span = math.floor(day_number(last) - day_number(min(first.revisions))) + 1
    spec = context.spec.model_copy(update={"train": context.spec.train.model_copy(update={"history": f"{span}d"})})
    return context.workspace.documents.require(DatasetVersion, extract(replace(context, spec=spec, day=last)))


def served_days(context: Context, dataset: DatasetVersion, days: Sequence[Period], tell: Tell) -> Iterator[ServedDay]:
    """Yield each day that has rows and is not excluded, and then run it."""
    workspace = context.workspace
    manifests = {day: found for day, at in dataset.revisions.items() if (found := workspace.manifest(day, at)).kept}
    excluded = in_force(Quarantine(workspace).decisions(), {})
    if not (usable := [day for day in days if day in manifests and day not in excluded]):
        raise InputError(f"There are no usable rows from {days[0]} to {days[-1]}. Pick other days.")
    if refusal := _run_day(context, dataset):
        raise RefusedError(f"There is no model to start from: the run for {context.day} was refused. {refusal}")
    for day in usable:
        live = _live(workspace, day)[0]
        learnt = [part for each in manifests.values() for part in each.slices if live.plan.coverage.has_learnt(part)]
        yield ServedDay(day, manifests[day].slices, live, learnt)
        if day != usable[-1] and (refusal := _run_day(replace(context, day=day), dataset)):
            tell(f"{day}  That day's model was refused. {refusal}")
        needed = {run.checkpoint for run in _live(workspace, shifted(day, 1))}
        for checkpoint in workspace.blobs.find("runs/*/checkpoint").keys() - needed:
            checkpoint.discard()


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
        for stage in RETRAINING.descendants(RETRAINING.producer(DATASET).name):
            if set(stage.needs) <= {"gpu", "workers", "spark"} and published.keys() >= set(stage.inputs):
                published[stage.output] = stage_function(stage)(context.given(stage, published))
            elif stage.output.kind == "dataset":
                published[stage.output] = day
    except RefusedError as refusal:
        return str(refusal)
    verdict, versions = Run(workspace, published[VERDICT]).require(Verdict), Versions(workspace)
    number = 1 + max((version.number for version in versions.around(day)), default=0)
    goes_live = verdict.passed and not verdict.needs_approval  # Nobody approves in a replay.
    versions.add(Version(number, day, published[VERDICT], "promoted" if goes_live else "refused"))
    return None if goes_live else verdict.reason
