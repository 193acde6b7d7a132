"""Which version a run descends from and must beat, and whether a version may replace what is live."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from freshrank.gate import Verdict
from freshrank.periods import Period
from freshrank.plan import Plan, Rival
from freshrank.registry import Version


@dataclass(frozen=True)
class PastRun:
    version: Version
    plan: Plan
    verdict: Verdict
    retired: bool = False  # its checkpoint is gone

    def as_rival(self) -> Rival:
        return Rival(version=self.version.number, run=self.version.run)

    def anchor_for_successors(self) -> Rival | None:
        """None when it is this version itself. So too when a person overrode the gate, and accepted its drop."""
        return None if self.verdict.sets_the_bar or not self.verdict.passed else self.plan.anchor or self.plan.rival


@dataclass(frozen=True)
class Lineage:
    rival: PastRun | None = None
    challengers: Sequence[PastRun] = ()  # runs that lost since that rival, oldest first

    @classmethod
    def before(cls, day: Period, versions: Sequence[Version], load: Callable[[Version], PastRun]) -> "Lineage":
        rival = rival_for(day, versions)
        lost = [v for v in versions if v.outcome in ("refused", "rolled_back") and v.day < day]
        # Running a rolled-back day again must not bring back what it taught, unless a version of that day still stands.
        own = [version for version in versions if version.day == day]
        if all(version.outcome != "promoted" for version in own):
            lost += [version for version in own if version.outcome == "rolled_back"]
        if rival:
            lost = [version for version in lost if version.day > rival.day]
        else:
            lost = [version for version in lost if version.outcome == "rolled_back"]
        return cls(load(rival) if rival else None, [load(version) for version in sorted(lost, key=_age)])

    def last_cold_start(self, default: Period) -> Period:
        """Refused ones count, or a full retrain that cannot beat the champion would be all that was ever tried."""
        runs = [*self.challengers, *([self.rival] if self.rival else [])]
        return max((run.plan.last_cold_start for run in runs), default=default)


def rival_for(day: Period, versions: Sequence[Version]) -> Version | None:
    """The newest promoted, and not rolled back, version that is older than `day`."""
    return max((v for v in versions if v.outcome == "promoted" and v.day < day), key=_age, default=None)


def newest_ever_live(versions: Sequence[Version]) -> Version | None:
    return max((v for v in versions if v.outcome in ("promoted", "rolled_back")), key=_age, default=None)


def release_decision(
    ours: Version, faced: Rival | None, versions: Sequence[Version]
) -> Literal["serve", "leave", "archive", "outdated"]:
    """For a version that passed the gate. `leave`: it has had its turn. `outdated`: its rival is no longer the one."""
    newest = newest_ever_live(versions)
    if ours.outcome == "rolled_back":
        return "leave"
    if newest and newest.day > ours.day:
        return "leave" if ours.outcome == "promoted" else "archive"
    rival = rival_for(ours.day, versions)
    return "serve" if (rival and rival.number) == (faced and faced.version) else "outdated"


def _age(version: Version) -> tuple[Period, int]:
    return version.day, version.number
