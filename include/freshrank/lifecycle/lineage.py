"""Decides which version a run descends from and must beat, and whether a version may replace the live one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from freshrank.evaluation.gate import Verdict
from freshrank.lifecycle.plan import Baseline, Fault, Plan
from freshrank.lifecycle.versions import Version
from freshrank.periods import Period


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
        return (
            None
            if self.verdict.sets_the_bar or not self.verdict.passed
            else self.plan.best_baseline or self.plan.baseline
        )


@dataclass(frozen=True)
class Unlearning:
    """The days that the baseline should not have learnt as it did, and its newest ancestor that has none of them."""

    days: Mapping[Period, Fault] = field(default_factory=dict)
    ancestor: PastRun | None = None


@dataclass(frozen=True)
class Lineage:
    baseline: PastRun | None = None
    rejected: Sequence[PastRun] = ()  # the runs refused, withdrawn or rolled back since that baseline, oldest first
    rolled_back_without_plan: Sequence[Version] = ()  # likewise, but only their day is known

    @classmethod
    def before(cls, day: Period, versions: Sequence[Version], load: Callable[[Version], PastRun]) -> "Lineage":
        baseline = baseline_for(day, versions)
        lost = [v for v in versions if v.outcome in ("refused", "withdrawn", "rolled_back") and v.day < day]
        # Running a rolled-back day again must not bring back what it taught, unless a version of that day still stands.
        own = [version for version in versions if version.day == day]
        if all(version.outcome != "promoted" for version in own):
            lost += [version for version in own if version.outcome == "rolled_back"]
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
        runs = [*self.rejected, *([self.baseline] if self.baseline else [])]
        return max((run.plan.last_cold_start for run in runs), default=default)


def baseline_for(day: Period, versions: Sequence[Version]) -> Version | None:
    """Return the newest promoted version that is older than `day`, and whose run is on record."""
    return newest_promoted([version for version in versions if version.day < day and version.has_plan])


def newest_promoted(versions: Sequence[Version]) -> Version | None:
    """Return the live version. One that was rolled back does not count, so it blocks no other, however new its day."""
    return max((version for version in versions if version.outcome == "promoted"), key=_age, default=None)


def release_decision(
    ours: Version, faced: Baseline | None, versions: Sequence[Version]
) -> Literal["serve", "leave", "archive", "outdated"]:
    """Decide what happens to a version that passed the gate against the baseline `faced`.

    `leave` means that it has been live already, and `outdated` that another version has become its baseline since.
    """
    newest = newest_promoted(versions)
    if ours.outcome == "rolled_back":
        return "leave"
    if newest and newest.day > ours.day:
        return "leave" if ours.outcome == "promoted" else "archive"
    baseline = baseline_for(ours.day, versions)
    return "serve" if (baseline and baseline.number) == (faced and faced.version) else "outdated"


def _age(version: Version) -> tuple[Period, int]:
    return version.day, version.number
