"""Every change of the live model, with who made it and why. The registry's tags and alias are made to follow it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import Field

from freshrank.errors import PermanentError
from freshrank.periods import Period
from freshrank.registry import Registry, Version
from freshrank.storage import Document
from freshrank.workspace import Workspace

Action = Literal["release", "promote", "rollback"]


class Change(Document):
    action: Action
    version: int  # what is live afterwards
    day: Period
    run: str
    by: str
    reason: str
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    undone: bool = False  # the registry could not be told, so the servers were put back
    was: str = "passed"  # the version's outcome until then

    @property
    def explanation(self) -> str:
        verb = "promoted it" if self.action == "promote" else "rolled back to it"
        return self.reason if self.action == "release" else f"{self.by} {verb}: {self.reason}"


@dataclass(frozen=True)
class Ledger:
    """Read and add to it under the workspace's `release` lock, unless only to show it."""

    workspace: Workspace
    changes: Sequence[Change]  # oldest first
    last: int  # the newest file's number; files are numbered, because two machines' clocks may disagree

    @classmethod
    def read(cls, workspace: Workspace) -> Self:
        paths = sorted(workspace.releases.glob("[0-9]" * 8 + ".json"))
        return cls(workspace, [Change.read(path) for path in paths], int(paths[-1].stem) if paths else 0)

    def add(self, change: Change) -> Self:
        change.write(self.workspace.releases / f"{self.last + 1:08}.json")
        return replace(self, changes=[*self.changes, change], last=self.last + 1)

    def undo_last(self) -> Self:
        undone = self.changes[-1].model_copy(update={"undone": True})
        return replace(self, changes=self.changes[:-1], last=self.last - 1).add(undone)

    @property
    def made(self) -> list[Change]:
        return [change for change in self.changes if not change.undone]

    @property
    def live(self) -> Change | None:
        return self.made[-1] if self.made else None

    def fallbacks(self) -> list[Change]:
        """The versions that were live before and have not been rolled back, the latest first."""
        outcomes, latest = self.outcomes(), dict[int, Change]()
        for change in reversed(self.made):
            if outcomes[change.run][0] != "rolled_back":
                latest.setdefault(change.version, change)
        return list(latest.values())[1:]

    def outcomes(self) -> dict[str, tuple[str, str]]:
        """For each run whose version has been live, its outcome and the reason."""
        found: dict[str, tuple[str, str]] = {}
        days: dict[str, Period] = {}
        for change in self.made:
            replaced = [run for run, day in days.items() if day == change.day and found[run][0] == "promoted"]
            if change.action == "release":
                outcome = "archived", f"Version {change.version}, of the same day, replaced it."
            else:
                replaced += [run for run, day in days.items() if day > change.day and found[run][0] != "rolled_back"]
                outcome = "rolled_back", f"{change.by} put version {change.version} in its place: {change.reason}"
            found |= dict.fromkeys(replaced, outcome) | {change.run: ("promoted", change.explanation)}
            days[change.run] = change.day
        return found

    def update(self, registry: Registry) -> list[Version]:
        """Correct what the registry has wrong, the alias last, and return its versions."""
        versions, outcomes = registry.versions(), self.outcomes()
        live = self.live.version if self.live else None
        if self.live and (live, self.live.run) not in {(version.number, version.run) for version in versions}:
            raise PermanentError(
                f"Version {live} is live, and the registry does not have it. Set FRESHRANK_MLFLOW_URI to the registry "
                "that it was released from, or give the pipeline a new name."
            )
        undone = {change.run: (change.was, "Its release failed.") for change in self.changes if change.undone}
        for at, version in enumerate(versions):
            wanted = outcomes.get(version.run, undone.get(version.run) if version.outcome == "promoted" else None)
            if wanted and wanted[0] != version.outcome:
                registry.record_outcome(version, *wanted)
                versions[at] = replace(version, outcome=wanted[0])
        # With no record of any release, this may be the wrong storage, and the alias is not ours to move.
        if self.changes and registry.champion() != live:
            registry.make_champion(live)
        return versions
