"""The rules that keep bad days out of training and holdouts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field, field_validator

from freshrank.errors import RefusedError
from freshrank.evaluation.results import BASELINE
from freshrank.lifecycle.changes import is_same_recipe, learns_otherwise
from freshrank.lifecycle.plan import Coverage, DatasetVersion, Plan
from freshrank.lifecycle.versions import Lineage
from freshrank.logs.input_files import extraction_settings
from freshrank.periods import Period
from freshrank.records.manifest import delivery_of
from freshrank.storage.documents import Document

# A floor can be set too high, so it takes one of these checks, which compare with the baseline, to confirm a suspicion.
LOSSES = {BASELINE, "segments"}


class Decision(Document):
    KIND = "quarantine_decision"

    day: Period
    action: Literal["exclude", "readmit"]
    reason: str
    by: str = "freshrank"
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    revision: str | None = None  # set when only this delivery of the day is meant
    settings: str | None = None  # what that revision was extracted with, unless other settings may be the cure

    @field_validator("revision")
    @classmethod
    def _whatever_came_before(cls, revision: str | None) -> str | None:
        """A day is no better for a correction of the days before it."""
        return revision and delivery_of(revision)


def in_force(made: Sequence[Decision], revisions: Mapping[Period, str]) -> dict[Period, Decision]:
    """Return the exclusions that hold for these revisions. A person's holds for any, until the day is readmitted."""
    holding: dict[Period, Decision] = {}
    for decision in made:
        if decision.action == "readmit":
            holding.pop(decision.day, None)
        elif decision.revision in (None, delivery_of(revisions.get(decision.day, decision.revision or ""))):
            holding[decision.day] = decision
    return holding


def excluded_deliveries(made: Sequence[Decision]) -> list[tuple[Period, str | None]]:
    """List each excluded day with the delivery that is meant, or None for any."""
    excluded: list[tuple[Period, str | None]] = []
    for decision in made:
        if decision.action == "readmit":
            excluded = [entry for entry in excluded if entry[0] != decision.day]
        else:
            excluded.append((decision.day, decision.revision))
    return sorted(set(excluded), key=str)


def carried_over(
    made: Sequence[Decision], dataset: DatasetVersion, was_lifted: Callable[[Decision], bool]
) -> list[Decision]:
    """Return the exclusions that move to a new revision because the spec was edited, though the logs are the same."""
    moved = {"settings": dataset.settings, "at": datetime.now(UTC)}
    return [
        decision.model_copy(update=moved | {"revision": delivery_of(dataset.revisions[day])})
        for day, decision in in_force(made, {}).items()
        if decision.settings not in (None, dataset.settings) and day in dataset.revisions and not was_lifted(decision)
    ]


def refuse_if_excluded(day: Period, excluded: Mapping[Period, Decision]) -> None:
    if decision := excluded.get(day):
        raise RefusedError(
            f"{decision.day} was excluded by {decision.by}: {decision.reason}. `freshrank readmit` lets it back in."
        )


def not_yet_made(called_for: Iterable[Decision], made: Sequence[Decision]) -> list[Decision]:
    """Drop the decisions that have been made before, so that a readmission stands."""
    known = {(decision.day, decision.revision) for decision in made}
    first: dict[tuple[Period, str | None], Decision] = {}
    for decision in called_for:  # The first names the oldest version that learnt the day.
        first.setdefault((decision.day, decision.revision), decision)
    return [decision for key, decision in first.items() if key not in known]


def suspects_of(lineage: Lineage) -> Iterator[Decision]:
    """Yield the exclusions that refusals and rollbacks call for."""
    for version in lineage.rolled_back_without_plan:
        yield Decision(day=version.day, action="exclude", reason=f"its version, {version.number}, was rolled back")
    trusted = lineage.baseline.plan.coverage if lineage.baseline else None
    strikes: dict[tuple[Period, str], tuple[Period, int]] = {}
    shortfalls, convictions = {run.plan.day: run.verdict.shortfall for run in lineage.lost}, 0
    for run in lineage.lost:
        number, suspects = run.version.number, _first_learnt(run.plan, trusted)
        failed = {check.name for check in run.verdict.checks if not check.passed}
        if run.version.outcome == "rolled_back":
            reason = f"version {number}, the first to learn it, was rolled back"
            yield from (_exclusion(run.plan, *key, reason) for key in suspects)
        # A thin holdout says nothing about the data, and after a cold start the spec is the likelier cause.
        elif (run.plan.parent or _only_unlearns(run.plan, lineage)) and failed and "holdout" not in failed:
            if "labels" in failed:
                newest = run.plan.holdout[-1]
                reason = f"neither version {number} nor the live model could predict its labels"
                yield _exclusion(run.plan, newest.day, newest.revision, reason)
                continue
            if "leak" in failed or (lineage.baseline and learns_otherwise(lineage.baseline.plan.spec, run.plan.spec)):
                continue
            # When two quarantines have not helped, the baseline's holdout, which every candidate learns, is suspect.
            suspects = _learnt(run.plan) if convictions >= 2 else suspects
            # A run that has had to forget days may have lost for that alone, so it takes other evidence to blame one.
            if run.plan.unlearnt and trusted and trusted.learnt.keys() - run.plan.coverage.learnt.keys():
                suspects = [key for key in suspects if shortfalls.get(key[0])]
            again = [key for key in suspects if key in strikes and strikes[key][0] != run.plan.day]
            if again and failed & LOSSES:
                # One day at a time: the one that the live model could least predict, and otherwise the oldest.
                key = max(again, key=lambda suspect: shortfalls.get(suspect[0], 0))
                yield _exclusion(run.plan, *key, f"versions {strikes[key][1]} and {number} learnt it and were refused")
                strikes, convictions = {}, convictions + 1  # The other days that these runs learnt are cleared.
            else:
                strikes = dict.fromkeys(suspects, (run.plan.day, number)) | strikes


def _only_unlearns(plan: Plan, lineage: Lineage) -> bool:
    return bool(plan.unlearnt and lineage.baseline and is_same_recipe(lineage.baseline.plan.spec, plan.spec))


def _exclusion(plan: Plan, day: Period, revision: str, reason: str) -> Decision:
    return Decision(
        day=day, revision=revision, settings=extraction_settings(plan.spec), action="exclude", reason=reason
    )


def _learnt(plan: Plan) -> list[tuple[Period, str]]:
    return sorted({(part.day, part.revision) for part in plan.train})


def _first_learnt(plan: Plan, trusted: Coverage | None) -> list[tuple[Period, str]]:
    if trusted is None:  # A first version learns all of history, and that cannot all be to blame.
        return [(day, revision) for day, revision in _learnt(plan) if day == plan.day]
    known = (trusted.learnt.keys() | trusted.skipped.keys()) - plan.unlearnt.keys()
    return [(day, revision) for day, revision in _learnt(plan) if day not in known]
