"""A pipeline's schedule, and the forecast of how long the rest of a run will take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from statistics import median_high
from typing import Self
from zoneinfo import ZoneInfo

from croniter import croniter

from freshrank.lifecycle.plan import DatasetVersion, Plan
from freshrank.logs.arrival import QUIET_TIME
from freshrank.spec import Spec
from freshrank.spec.common import length_of
from freshrank.stages import MODEL, PLAN, RETRAINING, Stage
from freshrank.state.journal import RunSummary, recent_history, work_done
from freshrank.state.runs import Run, Training
from freshrank.state.workspace import Workspace

RECENT_RUNS = 7
MARGIN = 1.2
# This much of a stage's time is taken to be the starting of its process, and does not grow with the day.
STARTUP_SECONDS = 30
BETWEEN_TASKS_SECONDS = 3


def scheduled_before(spec: Spec, moment: datetime) -> datetime:
    previous: datetime = croniter(spec.cron, moment.astimezone(ZoneInfo(spec.logs.timezone))).get_prev(datetime)
    return previous.astimezone(UTC)


def span(seconds: float) -> str:
    """Write a length of time as a person would say it."""
    seconds = round(seconds)
    if seconds < 120:
        return f"{seconds} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 48:
        return f"{hours // 24} days"
    return " ".join(f"{count} {unit}" for count, unit in ((hours, "h"), (minutes, "min")) if count)


def refresh_crons(spec: Spec) -> list[str]:
    """Return when to refresh, in the logs' time zone: after each cutoff, once its labels and files can be complete."""
    step = length_of(spec.features.refresh or "1d") // timedelta(minutes=1)
    wait = (spec.logs.delay + QUIET_TIME) // timedelta(minutes=1)
    hours: dict[int, list[int]] = {}
    for start in range(wait % step, 24 * 60, step):
        hours.setdefault(start % 60, []).append(start // 60)
    return [
        f"{minute} {'*' if len(times) == 24 else ','.join(map(str, times))} * * *"
        for minute, times in sorted(hours.items())
    ]


@dataclass(frozen=True)
class Size:
    log_bytes: float
    train_rows: float
    holdout_rows: float

    @classmethod
    def of(cls, plan: Plan, log_bytes: float = 0) -> Self:
        return cls(log_bytes, plan.train_rows, plan.holdout_rows)


@dataclass(frozen=True)
class _Measured:
    size: Size
    seconds: dict[str, float]
    learning_seconds: float
    day_bytes: float
    day_rows: int

    def scaled_to(self, stage: Stage, size: Size) -> float:
        seconds = self.seconds.get(stage.name, 0)
        if stage.grows_with is None:
            return seconds
        if stage.grows_with == "train_rows":  # A retry that went on from a checkpoint took only part of the time.
            seconds, growing = max(seconds, self.learning_seconds), self.learning_seconds
        else:
            growing = max(seconds - STARTUP_SECONDS, 0)
        then, now = (float(getattr(amount, stage.grows_with)) for amount in (self.size, size))
        return seconds + growing * (now / then - 1) if then else seconds


@dataclass(frozen=True)
class RuntimeEstimator:
    """Estimates how long the rest of a run will take, from its size and the times of recent runs."""

    runs: Sequence[_Measured]

    @classmethod
    def recent(cls, workspace: Workspace) -> Self | None:
        """Measure the recent runs. Return None if none has gone all the way."""
        ended = [run for run in recent_history(workspace, 2 * RECENT_RUNS) if run.outcome != "failed"]
        # The others never reach the servers, so they make `deploy` look quick.
        telling = [run for run in ended if run.outcome in ("promoted", "held")] or ended
        measured = [timing for run in telling if (timing := _measure(workspace, run))]
        return cls(measured[-RECENT_RUNS:]) if measured else None

    def expected(self, day_bytes: float | None = None, log_bytes: float | None = None) -> Size:
        """Estimate the size of a run that has no plan yet. What is not known is taken to be as usual."""
        usual = median_high(run.day_bytes for run in self.runs)
        rows = median_high(run.day_rows for run in self.runs) * (day_bytes / usual if day_bytes and usual else 1)
        held = median_high(run.size.holdout_rows / max(run.day_rows, run.size.holdout_rows) for run in self.runs)
        return Size(log_bytes or usual, rows, rows * held)

    def seconds_from(self, stage: str, size: Size) -> float:
        """Estimate the time from the start of this stage to the end of the run, with a margin."""

        def seconds(step: Stage) -> float:
            return MARGIN * median_high(run.scaled_to(step, size) for run in self.runs) + BETWEEN_TASKS_SECONDS

        return RETRAINING.longest_path(stage, seconds)

    def rows_within(self, seconds: float, size: Size) -> float:
        """Estimate how many of its rows a run can learn if it starts training now and has so many seconds left."""
        train = RETRAINING.producer(MODEL).name
        least, most = self.seconds_from(train, replace(size, train_rows=0)), self.seconds_from(train, size)
        return size.train_rows * (1 if most <= seconds else max(seconds - least, 0) / max(most - least, 1e-9))


def _measure(workspace: Workspace, summary: RunSummary) -> _Measured | None:
    run = Run(workspace, summary.run or "")
    if not (summary.run and (training := run.get(Training)) and training.rows):
        return None
    day, planning = summary.day, work_done(workspace, summary.day, run.name).get(RETRAINING.producer(PLAN).name)
    dataset = workspace.documents.get(DatasetVersion, planning.source or "", only=day) if planning else None
    epochs = run.brief_plan.spec.train.epochs
    return _Measured(
        size=Size.of(run.brief_plan, dataset.bytes_read if dataset else 0),
        seconds=summary.seconds,
        # Epochs that a run chose for itself are given up when time is short.
        learning_seconds=training.rows * (1 if epochs == "auto" else epochs) / training.rows_per_second,
        day_bytes=dataset.sizes[day] if dataset else 0,
        day_rows=_day_rows(workspace.documents.require(Plan, run.name, only=day)),
    )


def _day_rows(whole: Plan) -> int:
    return sum(part.rows for part in (*whole.train, *whole.holdout) if part.day == whole.day)
