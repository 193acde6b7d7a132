"""Keeps bad days out of training and holdouts. Every change is a decision on record."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from freshrank.coverage import Coverage
from freshrank.lineage import Lineage
from freshrank.periods import Period
from freshrank.plan import Plan
from freshrank.storage import Document
from freshrank.workspace import Workspace


class Decision(Document):
    day: Period
    action: Literal["exclude", "readmit"]
    reason: str
    by: str = "freshrank"
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    revision: str | None = None  # set when only this delivery of the day is meant

    def record(self, workspace: Workspace) -> None:
        self.write(workspace.quarantine / f"{self.at:%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:6]}.json")


def decisions(workspace: Workspace) -> list[Decision]:
    """Oldest first."""
    return [Decision.read(path) for path in sorted(workspace.quarantine.glob("[0-9]*.json"))]


def in_force(made: Sequence[Decision], revisions: Mapping[Period, str]) -> dict[Period, Decision]:
    """The exclusions that hold for these revisions. A person's holds for any revision, until the day is readmitted."""
    holding: dict[Period, Decision] = {}
    for decision in made:
        if decision.action == "readmit":
            holding.pop(decision.day, None)
        elif decision.revision in (None, revisions.get(decision.day, decision.revision)):
            holding[decision.day] = decision
    return holding


def newly_suspect(lineage: Lineage, made: Sequence[Decision]) -> list[Decision]:
    """The exclusions that the lineage calls for and that were not made before, so that a readmission stands."""
    known = {(decision.day, decision.revision) for decision in made}
    found = {(decision.day, decision.revision): decision for decision in _suspects(lineage)}
    return [decision for key, decision in found.items() if key not in known]


def _suspects(lineage: Lineage) -> Iterator[Decision]:
    trusted = lineage.rival.plan.coverage if lineage.rival else None
    strikes: dict[tuple[Period, str], tuple[Period, int]] = {}
    for run in lineage.challengers:
        number, first_learnt = run.version.number, _first_learnt(run.plan, trusted)
        failed = {check.name for check in run.verdict.checks if not check.passed}
        if run.version.outcome == "rolled_back":
            reason = f"version {number}, the first to learn it, was rolled back"
            yield from (Decision(day=day, revision=rev, action="exclude", reason=reason) for day, rev in first_learnt)
        # A thin holdout says nothing about the data, and after a cold start the spec is the likelier cause.
        elif run.plan.parent and "holdout" not in failed:
            # A floor can be set too high, so it takes a loss to the rival to confirm a suspicion.
            again = [key for key in first_learnt if key in strikes and strikes[key][0] != run.plan.day]
            if again and "rival" in failed:
                for day, revision in again:
                    reason = f"versions {strikes[day, revision][1]} and {number} learnt it and were refused"
                    yield Decision(day=day, revision=revision, action="exclude", reason=reason)
                strikes.clear()  # The other days of these runs were only in bad company.
            else:
                strikes = dict.fromkeys(first_learnt, (run.plan.day, number)) | strikes


def _first_learnt(plan: Plan, trusted: Coverage | None) -> list[tuple[Period, str]]:
    learnt = sorted({(part.day, part.revision) for part in plan.train})
    if trusted is None:  # A first version learns all of history, and that cannot all be to blame.
        return [(day, revision) for day, revision in learnt if day == plan.day]
    return [(day, revision) for day, revision in learnt if day not in trusted.learnt and day not in trusted.skipped]
