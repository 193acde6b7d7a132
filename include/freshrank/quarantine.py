"""Keeps bad days out of training and holdouts. Every change is a decision on record."""

import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from freshrank.coverage import Coverage
from freshrank.lineage import Lineage
from freshrank.periods import Period
from freshrank.plan import Plan
from freshrank.records.manifest import MAX_REJECTED_SHARE, Manifest
from freshrank.storage import Document
from freshrank.window import Window, extraction_settings
from freshrank.workspace import Workspace


class Decision(Document):
    day: Period
    action: Literal["exclude", "readmit"]
    reason: str
    by: str = "freshrank"
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    revision: str | None = None  # set when only this delivery of the day is meant
    settings: str | None = None  # what that revision was extracted with, unless other settings may be the cure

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


def carried_over(made: Sequence[Decision], window: Window) -> list[Decision]:
    """An edit to the spec gives every day a new revision without delivering it again, so exclusions follow it."""
    return [
        decision.model_copy(
            update={"revision": window.revisions[day], "settings": window.settings, "at": datetime.now(UTC)}
        )
        for day, decision in in_force(made, {}).items()
        if decision.settings not in (None, window.settings) and day in window.revisions
    ]


def newly_suspect(lineage: Lineage, made: Sequence[Decision]) -> list[Decision]:
    """The exclusions that the lineage calls for and that were not made before, so that a readmission stands."""
    return _not_yet_made(_suspects(lineage), made)


def mostly_rejected(manifests: Sequence[Manifest], made: Sequence[Decision]) -> list[Decision]:
    """Days whose own run would have been stopped for their unusable rows, and that no decision has covered yet."""
    called_for = (
        Decision(day=day.day, revision=day.revision, action="exclude", reason=f"{share:.0%} of its rows are unusable")
        for day in manifests
        if (share := 1 - day.kept / day.read_rows) > MAX_REJECTED_SHARE
    )
    return _not_yet_made(called_for, made)


def _not_yet_made(called_for: Iterable[Decision], made: Sequence[Decision]) -> list[Decision]:
    known = {(decision.day, decision.revision) for decision in made}
    found = {(decision.day, decision.revision): decision for decision in called_for}
    return [decision for key, decision in found.items() if key not in known]


def _suspects(lineage: Lineage) -> Iterator[Decision]:
    trusted = lineage.rival.plan.coverage if lineage.rival else None
    strikes: dict[tuple[Period, str], tuple[Period, int]] = {}
    convicted = False
    for run in lineage.challengers:
        number, suspects = run.version.number, _first_learnt(run.plan, trusted)
        failed = {check.name for check in run.verdict.checks if not check.passed}
        if run.version.outcome == "rolled_back":
            reason = f"version {number}, the first to learn it, was rolled back"
            yield from (_exclusion(run.plan, *key, reason) for key in suspects)
        # A thin holdout says nothing about the data, and after a cold start the spec is the likelier cause.
        elif run.plan.parent and "holdout" not in failed:
            # When a quarantine has not helped, the rival's own holdout, which every candidate learns, is suspect too.
            suspects = _learnt(run.plan) if convicted else suspects
            # A floor can be set too high, so it takes a loss to the rival to confirm a suspicion.
            again = [key for key in suspects if key in strikes and strikes[key][0] != run.plan.day]
            if again and "rival" in failed:
                for key in again:
                    reason = f"versions {strikes[key][1]} and {number} learnt it and were refused"
                    yield _exclusion(run.plan, *key, reason)
                strikes, convicted = {}, True  # The other days of these runs were only in bad company.
            else:
                strikes = dict.fromkeys(suspects, (run.plan.day, number)) | strikes


def _exclusion(plan: Plan, day: Period, revision: str, reason: str) -> Decision:
    return Decision(
        day=day, revision=revision, settings=extraction_settings(plan.spec), action="exclude", reason=reason
    )


def _learnt(plan: Plan) -> list[tuple[Period, str]]:
    return sorted({(part.day, part.revision) for part in plan.train})


def _first_learnt(plan: Plan, trusted: Coverage | None) -> list[tuple[Period, str]]:
    if trusted is None:  # A first version learns all of history, and that cannot all be to blame.
        return [(day, revision) for day, revision in _learnt(plan) if day == plan.day]
    return [(day, rev) for day, rev in _learnt(plan) if day not in trusted.learnt and day not in trusted.skipped]
