"""When runs are due, what they wait for, and which run has the pipeline's turn."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from freshrank.periods import Period
from freshrank.stages import RETRAINING, STAGES
from freshrank.state.journal import Attempt, attempts
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document, digest

Observer = Literal["scheduler", "watchdog"]
_TURN = "turn"


class Deadline(Document):
    """When a run is due. Only a run that the schedule or an asset started has a deadline.

    It is recorded when the run begins, which is how the watchdog knows that the run did.
    """

    KIND = "deadline"

    day: Period
    scheduled: datetime
    due: datetime
    airflow_run: str
    given_up: bool = False  # the run failed, with no retry left

    def record(self, workspace: Workspace) -> None:
        """An asset starts a second run for a day that is delivered again, so the day alone is not enough of a name."""
        workspace.documents.put(f"{self.day}/{self.scheduled.astimezone(UTC):%Y%m%dT%H%M%S%f}", self)

    def attempts(self, workspace: Workspace) -> list[Attempt]:
        return [attempt for attempt in attempts(workspace, self.day) if attempt.started >= self.scheduled]

    def stage(self, workspace: Workspace) -> tuple[str, bool]:
        """Return the stage that the run has come to, and whether that stage has begun."""
        if not (made := self.attempts(workspace)):
            return STAGES[0], True
        latest = {attempt.stage: attempt for attempt in made}
        last, following = made[-1], RETRAINING.downstream(made[-1].stage)
        # A stage that runs beside the last one may be what holds the run up.
        beside = (latest[stage.name] for stage in RETRAINING.beside(last.stage) if stage.name in latest)
        for attempt in (last, *beside):
            if attempt.seconds is None or attempt.failure:
                return attempt.stage, True
        return (following[0].name, False) if following else (last.stage, True)

    @property
    def seconds_left(self) -> float:
        return (self.due - datetime.now(UTC)).total_seconds()


def deadlines_of(workspace: Workspace, day: Period) -> list[Deadline]:
    """The prefix has no slash, because deadlines imported from format 1 are named by their day alone."""
    return list(workspace.documents.all(Deadline, day).values())


def deadline_of_run(workspace: Workspace, airflow_run: str) -> Deadline | None:
    newest_first = workspace.documents.descending(Deadline)
    return next((deadline for _, deadline in newest_first if deadline.airflow_run == airflow_run), None)


def newer_day_under_way(workspace: Workspace, day: Period) -> Period | None:
    """Find a newer scheduled run that has chosen its baseline, and would miss its deadline after a release now."""
    given_up: set[str] = set()
    for _, deadline in workspace.documents.descending(Deadline):
        if deadline.day <= day or deadline.seconds_left < 0:
            break
        if deadline.given_up:
            given_up.add(deadline.airflow_run)
            continue
        made = deadline.attempts(workspace)  # These include the attempts of later runs for the same day.
        if made and made[-1].owner not in given_up and RETRAINING[made[-1].stage].output.kind == "run":
            last = made[-1]
            if last.failure.retryable if last.failure else not (last.stage == STAGES[-1] and last.published):
                return deadline.day
    return None


class FirstSeen(Document):
    """When a pipeline was first scheduled, or first watched. Nothing pages for a time before that."""

    KIND = "first_seen"

    at: datetime


def existed_at(workspace: Workspace, observer: Observer, moment: datetime, now: datetime) -> bool:
    """Say whether the observer knew the pipeline at `moment`. If it has never seen it before, it does so `now`."""
    if (seen := workspace.documents.get(FirstSeen, observer)) is None:
        earlier = (deadline.scheduled for deadline in workspace.documents.all(Deadline).values())
        workspace.documents.put(observer, seen := FirstSeen(at=min([now, *earlier])))
    return seen.at <= moment


class Wait(Document):
    """What a run that has not begun its work is waiting for."""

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
        return [wait for wait in self.workspace.documents.all(Wait).values() if wait.until > datetime.now(UTC)]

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
