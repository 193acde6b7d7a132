"""The challenger: a version that has passed the gate, and is served beside the live one until it is decided on."""

from dataclasses import dataclass, replace
from typing import Literal

from freshrank.lifecycle.versions import Version
from freshrank.state.journal import Journal
from freshrank.state.runs import Ending, Outcome, Run
from freshrank.state.versions import Versions
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document

_RUN_OUTCOMES: dict[str, Ending] = {"promoted": "promoted", "archived": "archived", "withdrawn": "refused"}


class Hold(Document):
    """Why a run's version was held. It stays on record after the hold has ended."""

    KIND = "hold"

    reason: str
    changes: list[str] = []  # what callers must change before it can go live
    in_doubt: bool = False  # whether the gate could not compare it with the live model, or judge all its scores
    trial: list[int]  # the challengers of the same recipe that it has replaced in turn, and then itself


@dataclass(frozen=True)
class Challenger:
    version: Version
    hold: Hold

    @property
    def number(self) -> int:
        return self.version.number


def challenger_of(workspace: Workspace) -> Challenger | None:
    version = Versions(workspace).held()
    return Challenger(version, Run(workspace, version.run).require(Hold)) if version else None


def begin_hold(workspace: Workspace, version: Version, hold: Hold) -> None:
    with workspace.transaction():
        if version.outcome != "held":
            end_hold(workspace, "archived", f"It was held, and version {version.number} took its place.")
        Versions(workspace).record_outcome(replace(version, outcome="held", reason=hold.reason))
        Run(workspace, version.run).put(hold)


def end_hold(workspace: Workspace, outcome: Literal["promoted", "archived", "withdrawn"], reason: str) -> None:
    """Give the challenger, if there is one, and its run their final outcome."""
    with workspace.transaction():
        if version := Versions(workspace).held():
            Versions(workspace).record_outcome(replace(version, outcome=outcome, reason=reason))
            ended = Outcome(outcome=_RUN_OUTCOMES[outcome], reason=reason)
            Journal(workspace).record_outcome(Run(workspace, version.run), ended)
