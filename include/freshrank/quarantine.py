"""Keeps bad days out of training and holdouts. Every change is a decision on record."""

import logging
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from freshrank.coverage import Coverage
from freshrank.errors import RefusedError
from freshrank.ledger import Ledger
from freshrank.lineage import Lineage
from freshrank.periods import Period, shifted
from freshrank.plan import Plan
from freshrank.registry import Version
from freshrank.runs import Run
from freshrank.storage import Document
from freshrank.window import Window, extraction_settings
from freshrank.workspace import Workspace

log = logging.getLogger("freshrank")
# A floor can be set too high, so it takes one of these, which compare with the rival, to confirm a suspicion.
LOSSES = {"rival", "segments"}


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


def after_rollbacks(ledger: Ledger, made: Sequence[Decision]) -> list[Decision]:
    """The exclusions that the next run will record. Until then, promoting the version again spares its days."""
    workspace, outcomes = ledger.workspace, ledger.outcomes()
    if all(outcome != "rolled_back" for outcome, _ in outcomes.values()):
        return []
    versions = [
        Version(change.version, change.day, run, outcomes[run][0], mlflow_run="")
        for run, change in {change.run: change for change in ledger.made}.items()
        if Run(workspace, run).verdict_file.exists()
    ]
    if not versions:
        return []
    next_day = shifted(max(version.day for version in versions), 1)
    lineage = Lineage.before(next_day, versions, lambda version: Run(workspace, version.run).as_past(version))
    return [due.model_copy(update={"at": ledger.made[-1].at}) for due in not_yet_made(suspects_of(lineage), made)]


def record_early(ledger: Ledger, days: Sequence[Period]) -> None:
    """Puts on record what rollbacks call for on these days, so that they can be readmitted before the next run."""
    with ledger.workspace.lock("quarantine"):
        for due in after_rollbacks(ledger, decisions(ledger.workspace)):
            if due.day in days:
                due.model_copy(update={"at": datetime.now(UTC)}).record(ledger.workspace)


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


def review(workspace: Workspace, window: Window, called_for: Iterable[Decision]) -> dict[Period, Decision]:
    """Records those exclusions that are new, and returns all that hold for the window."""
    with workspace.lock("quarantine"):
        made = decisions(workspace)
        new = not_yet_made(called_for, made)
        for decision in new:
            log.warning("%s is quarantined: %s.", decision.day, decision.reason)
        new += carried_over([*made, *new], window)
        for decision in new:
            decision.record(workspace)
    return in_force([*made, *new], window.revisions)


def refuse_if_excluded(day: Period, excluded: Mapping[Period, Decision]) -> None:
    if own := excluded.get(day):
        raise RefusedError(f"{own.day} was excluded by {own.by}: {own.reason}. `freshrank readmit` lets it back in.")


def not_yet_made(called_for: Iterable[Decision], made: Sequence[Decision]) -> list[Decision]:
    """None is made twice, so that a readmission stands."""
    known = {(decision.day, decision.revision) for decision in made}
    found = {(decision.day, decision.revision): decision for decision in called_for}
    return [decision for key, decision in found.items() if key not in known]


def suspects_of(lineage: Lineage) -> Iterator[Decision]:
    """The exclusions that refusals and rollbacks call for."""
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
        elif run.plan.parent and failed and "holdout" not in failed:
            if "labels" in failed:
                newest, reason = (
                    run.plan.holdout[-1],
                    f"neither version {number} nor its rival could predict its labels",
                )
                yield _exclusion(run.plan, newest.day, newest.revision, reason)
                continue
            # When a quarantine has not helped, the rival's own holdout, which every candidate learns, is suspect too.
            suspects = _learnt(run.plan) if convicted else suspects
            again = [key for key in suspects if key in strikes and strikes[key][0] != run.plan.day]
            if again and failed & LOSSES:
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
