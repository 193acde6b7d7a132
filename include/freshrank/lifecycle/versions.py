"""Model versions and releases: which version a run descends from and must beat, and which may go live."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import Field

from freshrank.evaluation.gate import Verdict
from freshrank.lifecycle.plan import Baseline, Fault, Plan
from freshrank.periods import Period
from freshrank.storage.documents import Document

Action = Literal["release", "approve", "promote", "rollback"]
# A version that has `passed` the gate has not been released yet. At most one is `held`, and it is the challenger.
# The gate makes a version `refused`. A challenger is `rejected` by a person, and `withdrawn` by a canary or a rollback.
TakenOff = Literal["rejected", "withdrawn"]
VersionOutcome = Literal["passed", "held", "promoted", "refused", TakenOff, "archived", "rolled_back"]
TAKEN_OFF: tuple[TakenOff, ...] = ("rejected", "withdrawn")
LOST = ("refused", *TAKEN_OFF)
BY_THE_CANARY = "the canary"
_COPIES = 10**6


@dataclass(frozen=True)
class Version:
    number: int  # the one that MLflow gave it
    day: Period
    run: str
    outcome: VersionOutcome
    reason: str = ""
    last_release: int | None = None  # the number of the last release that put it live
    has_plan: bool = True  # False if its run was lost, because the state was restored from an older backup
    model: Literal["stored", "pinned", "removed"] = "stored"  # MLflow's copy; retention leaves a pinned one


class Release(Document):
    """One change of the live model, with who made it and why."""

    action: Action
    version: int  # what is live afterwards
    day: Period
    run: str
    by: str
    reason: str
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    undone: bool = False  # set only by release 0.1, for a release that failed
    keeps_days: bool = False  # whether a rollback leaves the days of the versions that it displaces in training
    was: str = "passed"  # the version's outcome until then

    @classmethod
    def of(cls, version: Version, action: Action, by: str, reason: str, **more: Any) -> Self:
        return cls(
            action=action, version=version.number, day=version.day, run=version.run, by=by, reason=reason, **more
        )

    @property
    def explanation(self) -> str:
        verbs = {"approve": "approved it", "promote": "promoted it", "rollback": "rolled back to it"}
        return f"{self.by} {verbs[self.action]}: {self.reason}" if self.action in verbs else self.reason

    @property
    def is_override(self) -> bool:
        return self.action in ("promote", "rollback")

    @property
    def is_by_canary(self) -> bool:
        return self.action == "release" and self.was == "held"


def displaced_by(release: Release, once_live: Iterable[Version]) -> Iterator[Version]:
    """Yield the versions whose outcome this release changes, each with its new outcome."""
    for version in once_live:
        same_day = version.day == release.day and version.outcome == "promoted"
        newer = version.day > release.day and version.outcome != "rolled_back"
        if version.number == release.version:
            continue
        if not release.is_override and same_day:
            reason = f"Version {release.version}, of the same day, replaced it."
            yield replace(version, outcome="archived", reason=reason)
        elif release.is_override and (same_day or newer):
            reason = f"{release.by} put version {release.version} in its place: {release.reason}"
            yield replace(version, outcome="rolled_back", reason=reason)


def copy_number(version: int, seconds: float, above: int) -> int:
    """Number a copy of a version for the servers: the seconds since 1970, and then six digits of the version."""
    return max(int(seconds), above // _COPIES + 1) * _COPIES + version


def version_served_as(number: int) -> int:
    return number % _COPIES


def day_of_run(run: str) -> Period:
    return run.rpartition("-")[0]


@dataclass(frozen=True)
class PastRun:
    version: Version
    plan: Plan
    verdict: Verdict
    checkpoint_loss: str | None = None  # why no run can go on from its checkpoint, such as "is damaged"

    def as_baseline(self) -> Baseline:
        return Baseline(version=self.version.number, run=self.version.run)

    def best_baseline_for_successors(self) -> Baseline | None:
        """Return the older model that later candidates must also match, or None if this version sets the bar.

        It also sets the bar when a person has overridden the gate, and so has accepted its drop.
        """
        sets_the_bar = self.verdict.sets_the_bar or not self.verdict.passed
        return None if sets_the_bar else self.plan.best_baseline or self.plan.baseline


@dataclass(frozen=True)
class Unlearning:
    """The days that the baseline should not have learnt as it did, and its newest ancestor that has none of them."""

    days: Mapping[Period, Fault] = field(default_factory=dict)
    ancestor: PastRun | None = None


@dataclass(frozen=True)
class Lineage:
    baseline: PastRun | None = None
    lost: Sequence[PastRun] = ()  # the runs since that baseline that are LOST or were rolled back, oldest first
    rolled_back_without_plan: Sequence[Version] = ()  # likewise, but only their day is known

    @classmethod
    def before(cls, day: Period, versions: Sequence[Version], load: Callable[[Version], PastRun]) -> "Lineage":
        baseline = baseline_for(day, versions)
        lost = [v for v in versions if v.outcome in (*LOST, "rolled_back") and v.day < day]
        # Running a rolled-back day again must not bring back what it taught, unless a version of that day still stands.
        same_day = [version for version in versions if version.day == day]
        if all(version.outcome != "promoted" for version in same_day):
            lost += [version for version in same_day if version.outcome == "rolled_back"]
        if baseline:
            lost = [version for version in lost if version.day > baseline.day]
        else:
            lost = [version for version in lost if version.outcome == "rolled_back"]
        return cls(
            load(baseline) if baseline else None,
            [load(version) for version in sorted(lost, key=_age) if version.has_plan],
            [version for version in lost if not version.has_plan and version.outcome == "rolled_back"],
        )

    def last_cold_start(self, default: Period) -> Period:
        """Return the day of the last cold start.

        Refused ones count, or a full retrain that cannot beat the live model would be all that was ever tried.
        """
        runs = [*self.lost, *([self.baseline] if self.baseline else [])]
        return max((run.plan.last_cold_start for run in runs), default=default)


def baseline_for(day: Period, versions: Sequence[Version]) -> Version | None:
    """Return the newest promoted version that is older than `day`, and whose run is on record."""
    return newest_promoted([version for version in versions if version.day < day and version.has_plan])


def newest_promoted(versions: Sequence[Version]) -> Version | None:
    """Return the live version. One that was rolled back does not count, so it blocks no other, however new its day."""
    return max((version for version in versions if version.outcome == "promoted"), key=_age, default=None)


def release_decision(
    version: Version, faced: Baseline | None, versions: Sequence[Version]
) -> Literal["serve", "leave", "archive", "outdated"]:
    """Decide what happens to a version that passed the gate against the baseline `faced`.

    `leave` means that it has been live already, and `outdated` that another version has become its baseline since.
    """
    newest = newest_promoted(versions)
    if version.outcome == "rolled_back":
        return "leave"
    if newest and newest.day > version.day:
        return "leave" if version.outcome == "promoted" else "archive"
    baseline = baseline_for(version.day, versions)
    return "serve" if (baseline and baseline.number) == (faced and faced.version) else "outdated"


def _age(version: Version) -> tuple[Period, int]:
    return version.day, version.number
