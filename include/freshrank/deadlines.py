"""When runs are due. Only a run that the schedule or an asset started has a deadline."""

from collections.abc import Iterator
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from croniter import croniter

from freshrank.journal import STAGES, Attempt, attempts
from freshrank.periods import Period
from freshrank.spec import Spec
from freshrank.storage import Document
from freshrank.workspace import Workspace


class Deadline(Document):
    """Recorded when the run begins, which is how the watchdog knows that it did."""

    day: Period
    scheduled: datetime
    due: datetime
    airflow_run: str
    given_up: bool = False  # the run failed, with no retry left

    def record(self, workspace: Workspace) -> None:
        self.write(workspace.deadlines / f"{self.day}.json")

    def attempts(self, workspace: Workspace) -> list[Attempt]:
        return [attempt for attempt in attempts(workspace, self.day) if attempt.started >= self.scheduled]

    def stage(self, workspace: Workspace) -> tuple[str, bool]:
        """The stage that the run has come to, and whether it has begun."""
        if not (made := self.attempts(workspace)):
            return STAGES[0], True
        last = made[-1]
        if last.seconds is None or last.failure or last.stage == STAGES[-1]:
            return last.stage, True
        return STAGES[STAGES.index(last.stage) + 1], False

    @property
    def seconds_left(self) -> float:
        return (self.due - datetime.now(UTC)).total_seconds()


def deadline_of(workspace: Workspace, day: Period) -> Deadline | None:
    return Deadline.read_if_present(workspace.deadlines / f"{day}.json")


def deadlines(workspace: Workspace) -> Iterator[Deadline]:
    """The newest day first."""
    return map(Deadline.read, sorted(workspace.deadlines.glob("[0-9]*.json"), reverse=True))


def newer_day_under_way(workspace: Workspace, day: Period) -> Period | None:
    """One that has chosen its rival, so that a release now would make it miss its deadline."""
    for deadline in deadlines(workspace):
        if deadline.day <= day or deadline.seconds_left < 0:
            break
        made = deadline.attempts(workspace)
        if made and not deadline.given_up and STAGES.index(made[-1].stage) >= STAGES.index("plan"):
            last = made[-1]
            if last.failure.retryable if last.failure else not (last.stage == STAGES[-1] and last.published):
                return deadline.day
    return None


def scheduled_before(spec: Spec, moment: datetime) -> datetime:
    found: datetime = croniter(spec.cron, moment.astimezone(ZoneInfo(spec.logs.timezone))).get_prev(datetime)
    return found.astimezone(UTC)


def span(seconds: float) -> str:
    """A length of time, as a person would say it."""
    seconds = round(seconds)
    if seconds < 120:
        return f"{seconds} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 48:
        return f"{hours // 24} days"
    return " ".join(f"{count} {unit}" for count, unit in ((hours, "h"), (minutes, "min")) if count)
