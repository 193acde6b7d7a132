"""The record of every exclusion and readmission of a day."""

import logging
import uuid
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from freshrank.errors import PermanentError
from freshrank.lifecycle.datasets import DatasetVersion
from freshrank.lifecycle.lineage import Lineage
from freshrank.lifecycle.quarantine import (
    Decision,
    carried_over,
    excluded_deliveries,
    in_force,
    not_yet_made,
    suspects_of,
)
from freshrank.lifecycle.versions import Release, displaced_by
from freshrank.periods import Period, shifted
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run, counted_in_lineage, lineage_among, lineage_before
from freshrank.state.versions import Versions
from freshrank.state.workspace import Workspace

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
        versions = {each.number: each for each in counted_in_lineage(workspace, once_live)}
        versions |= {each.number: each for each in displaced_by(rollback, once_live)}
        versions[rollback.version] = replace(versions[rollback.version], outcome="promoted")
        next_day = shifted(max(each.day for each in once_live), 1)
        lineage = Lineage.before(next_day, [*versions.values()], lambda each: Run(workspace, each.run).as_past(each))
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
