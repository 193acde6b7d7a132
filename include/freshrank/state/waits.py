"""What each run that has not begun its work is waiting for, and which run has the pipeline's turn."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from freshrank.periods import Period
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document, digest

_TURN = "turn"


class Wait(Document):
    KIND = "wait"

    airflow_run: str
    day: Period
    needs: Literal["logs", "turn", "day before"]
    explanation: str  # for what, until when, and what to do
    until: datetime  # when the run looks again at the latest, after which this record says nothing
    asked: datetime | None = None  # when the run was asked for, which is its place in the line for the turn
    is_unattended: bool = False


class Turn(Document):
    """Names the last run that went on to extraction. The turn is free once Airflow has ended that run."""

    KIND = "turn"

    airflow_run: str


@dataclass(frozen=True)
class Waits:
    workspace: Workspace

    def current(self) -> list[Wait]:
        return [each for each in self.workspace.documents.all(Wait).values() if each.until > datetime.now(UTC)]

    def of(self, airflow_run: str) -> Wait | None:
        return self.workspace.documents.get(Wait, digest(airflow_run))

    def begin(self, wait: Wait) -> None:
        with self.workspace.transaction():
            for lapsed in self.workspace.documents.all(Wait).values():
                if lapsed.until < datetime.now(UTC):
                    self.end(lapsed.airflow_run)
            self.workspace.documents.put(digest(wait.airflow_run), wait)
            if self.holder == wait.airflow_run:  # It has been cleared, and must not hold up the others meanwhile.
                self.workspace.documents.delete(Turn, _TURN)

    def end(self, airflow_run: str) -> None:
        self.workspace.documents.delete(Wait, digest(airflow_run))

    @property
    def holder(self) -> str | None:
        turn = self.workspace.documents.get(Turn, _TURN)
        return turn.airflow_run if turn else None

    def take_turn(self, airflow_run: str, after: str | None) -> bool:
        """Take the turn from a run that has ended. Return False if another run has just done so."""
        with self.workspace.transaction():
            if self.holder != after:
                return False
            self.workspace.documents.put(_TURN, Turn(airflow_run=airflow_run))
            self.end(airflow_run)
        return True
