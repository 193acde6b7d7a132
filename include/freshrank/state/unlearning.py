"""Finds the days that a model should not have learnt, and the checkpoint from before them."""

from collections.abc import Collection, Sequence

from freshrank.lifecycle.corrections import corrected_days
from freshrank.lifecycle.datasets import DatasetVersion
from freshrank.lifecycle.lineage import PastRun, Unlearning
from freshrank.lifecycle.plan import Fault, Plan
from freshrank.lifecycle.quarantine import in_force
from freshrank.periods import Period
from freshrank.records.manifest import delivery_of
from freshrank.spec import Spec
from freshrank.state.quarantine import Quarantine
from freshrank.state.runs import Retirement, Run
from freshrank.state.versions import Versions
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document


class Correction(Document):
    """The delivery that this is named after has been corrected. That stays known once its day has left the history."""

    KIND = "correction"


def unlearning_for(workspace: Workspace, plan: Plan, spec: Spec, datasets: Sequence[DatasetVersion]) -> Unlearning:
    """Work out what a run must undo of the model of `plan`. The first dataset is the run's own."""
    revisions = {day: revision for day, (_, revision) in plan.learnt_from.items()} | datasets[0].revisions
    excluded = in_force(Quarantine(workspace).decisions(), revisions).keys() & plan.coverage.learnt.keys()
    corrected = record_corrections(workspace, plan, spec, datasets)
    days: dict[Period, Fault] = {day: "excluded" if day in excluded else "corrected" for day in corrected | excluded}
    return Unlearning(dict(sorted(days.items())), _ancestor_without(workspace, plan, sorted(days)) if days else None)


def record_corrections(workspace: Workspace, plan: Plan, spec: Spec, datasets: Sequence[DatasetVersion]) -> set[Period]:
    """Record what these datasets correct of the plan's model, and return its corrected days, whichever run saw them."""
    documents, found = workspace.documents, corrected_days(plan, spec, datasets, workspace.manifest)
    names = {day: f"{day}/{delivery_of(revision)}" for day, (_, revision) in plan.learnt_from.items()}
    recorded = set(documents.names(Correction))
    earlier = {day for day, name in names.items() if name in recorded}
    for day in found - earlier:
        documents.put(names[day], Correction())
    for day in (earlier - found) & datasets[0].revisions.keys():  # The learnt delivery has been put back.
        documents.delete(Correction, names[day])
    return found | (earlier - datasets[0].revisions.keys())


def _ancestor_without(workspace: Workspace, plan: Plan, days: Collection[Period]) -> PastRun | None:
    """Return the newest ancestor that has learnt none of the days, and that still has its checkpoint."""
    while parent := plan.parent:
        run = Run(workspace, parent.run)
        retirement, version = run.get(Retirement), Versions(workspace).get(parent.version)
        # Retention removes the oldest checkpoints first, so the search does not grow with the pipeline's age.
        if not (version and run.has(Plan)) or (retirement and not retirement.damaged):
            break
        if not (retirement or any(map(run.has_learnt, days))) and run.checkpoint.exists():
            return run.as_past(version)
        plan = run.brief_plan
    return None
