"""The record of the days that were excluded, readmitted or corrected, and what a model must unlearn of them."""

import logging
import uuid
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from freshrank.errors import PermanentError
from freshrank.lifecycle.changes import corrected_days
from freshrank.lifecycle.plan import DatasetVersion, Fault, Plan
from freshrank.lifecycle.quarantine import (
    Decision,
    carried_over,
    excluded_deliveries,
    in_force,
    not_yet_made,
    suspects_of,
)
from freshrank.lifecycle.versions import Lineage, PastRun, Release, Unlearning, displaced_by
from freshrank.periods import Period, shifted
from freshrank.records.manifest import delivery_of
from freshrank.spec import Spec
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Retirement, Run, Versions, counted_in_lineage, lineage_among, lineage_before
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document

log = logging.getLogger("freshrank")


@dataclass(frozen=True)
class Quarantine:
    workspace: Workspace

    def decisions(self) -> list[Decision]:
        """Return every decision, oldest first."""
        return list(self.workspace.documents.all(Decision).values())

    def record(self, decision: Decision) -> None:
        self.workspace.documents.put(f"{decision.at:%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:6]}", decision)

    def excluded_in_any_revision(self) -> set[Period]:
        """Return the days that are excluded whatever their files hold, so that there is no need to read them."""
        return set(in_force([decision for decision in self.decisions() if decision.revision is None], {}))

    def uncounted_before(self, day: Period) -> list[tuple[Period, str | None]]:
        """List the deliveries that a run for `day` leaves out of its counters, with those that it will quarantine."""
        made = self.decisions()
        due = not_yet_made([*self.pending(), *suspects_of(lineage_before(self.workspace, day))], made)
        return [entry for entry in excluded_deliveries([*made, *due]) if entry[0] < day]

    def review(self, dataset: DatasetVersion, called_for: Iterable[Decision] = ()) -> dict[Period, Decision]:
        """Record those of the exclusions that are new, and return all that hold for the dataset."""
        with self.workspace.transaction():
            made = self.decisions()
            new = not_yet_made(called_for, made)
            for decision in new:
                log.warning("%s is quarantined: %s.", decision.day, decision.reason)
            new += carried_over([*made, *new], dataset, self._was_lifted)
            for decision in new:
                self.record(decision)
        return in_force([*made, *new], dataset.revisions)

    def pending(self) -> list[Decision]:
        """Return the exclusions that rollbacks call for, which the next run will record.

        Until it does, promoting the version again spares its days.
        """
        live, versions = ReleaseLog(self.workspace).live, Versions(self.workspace)
        once_live = versions.once_live(since=live.day) if live else []
        if not live or all(version.outcome != "rolled_back" for version in once_live):
            return []
        next_day = shifted(max(version.day for version in once_live), 1)
        released = [version for version in versions.around(next_day) if version.last_release is not None]
        lineage = lineage_among(self.workspace, next_day, released)
        return [due.model_copy(update={"at": live.at}) for due in not_yet_made(suspects_of(lineage), self.decisions())]

    def called_for_by(self, rollback: Release) -> list[Decision]:
        """Return the exclusions that would be pending after this rollback."""
        workspace, once_live = self.workspace, Versions(self.workspace).once_live(since=rollback.day)
        versions = {version.number: version for version in counted_in_lineage(workspace, once_live)}
        versions |= {version.number: version for version in displaced_by(rollback, once_live)}
        versions[rollback.version] = replace(versions[rollback.version], outcome="promoted")
        next_day = shifted(max(version.day for version in once_live), 1)
        lineage = Lineage.before(
            next_day, [*versions.values()], lambda version: Run(workspace, version.run).as_past(version)
        )
        return not_yet_made(suspects_of(lineage), self.decisions())

    def record_pending(self, days: Collection[Period]) -> None:
        """Record the pending exclusions of these days now, so that they can be readmitted before the next run."""
        for due in self.pending():
            with self.workspace.transaction():
                if due.day in days and not_yet_made([due], self.decisions()):
                    self.record(due.model_copy(update={"at": datetime.now(UTC)}))

    def _was_lifted(self, decision: Decision) -> bool:
        """Tell whether the last run that read the day with the exclusion's own settings found another delivery."""
        documents, day = self.workspace.documents, decision.day
        for name in reversed(documents.names(DatasetVersion, since=decision.at.timestamp())):
            dataset = documents.require(DatasetVersion, name, only=day)
            if dataset.settings == decision.settings and day in dataset.revisions:
                return not in_force([decision], dataset.revisions)
        return False


def excluded_since(run: Run) -> list[Period]:
    """List the days that the run has learnt, and that are in quarantine now."""
    quarantine, learnt = Quarantine(run.workspace), {part.day: part.revision for part in run.brief_plan.train}
    return sorted(in_force([*quarantine.decisions(), *quarantine.pending()], learnt).keys() & learnt.keys())


def require_admitted_days(run: Run, remedy: str) -> None:
    if excluded := excluded_since(run):
        raise PermanentError(f"{excluded[0]} was excluded after this run had learnt it. {remedy}")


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
    documents, corrected = workspace.documents, corrected_days(plan, spec, datasets, workspace.manifest)
    names = {day: f"{day}/{delivery_of(revision)}" for day, (_, revision) in plan.learnt_from.items()}
    recorded = set(documents.names(Correction))
    earlier = {day for day, name in names.items() if name in recorded}
    for day in corrected - earlier:
        documents.put(names[day], Correction())
    for day in (earlier - corrected) & datasets[0].revisions.keys():  # The learnt delivery has been put back.
        documents.delete(Correction, names[day])
    return corrected | (earlier - datasets[0].revisions.keys())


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
