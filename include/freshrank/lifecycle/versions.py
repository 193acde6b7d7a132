"""Model versions, and the releases that change which one is live."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal

from pydantic import Field

from freshrank.periods import Period
from freshrank.storage.documents import Document

Action = Literal["release", "approve", "promote", "rollback"]
# A version that has `passed` the gate has not been released yet. At most one is `held`, and it is the challenger.
VersionOutcome = Literal["passed", "held", "promoted", "refused", "withdrawn", "archived", "rolled_back"]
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

    @property
    def explanation(self) -> str:
        verbs = {"approve": "approved it", "promote": "promoted it", "rollback": "rolled back to it"}
        return f"{self.by} {verbs[self.action]}: {self.reason}" if self.action in verbs else self.reason

    @property
    def is_override(self) -> bool:
        return self.action in ("promote", "rollback")


def displaced_by(release: Release, once_live: Iterable[Version]) -> Iterator[Version]:
    """Yield the versions whose outcome this release changes, each with its new outcome."""
    for version in once_live:
        same_day = version.day == release.day and version.outcome == "promoted"
        newer = version.day > release.day and version.outcome != "rolled_back"
        if version.number == release.version:
            continue
        if not release.is_override and same_day:
            yield replace(
                version, outcome="archived", reason=f"Version {release.version}, of the same day, replaced it."
            )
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
