"""How long the rest of a run will take, from its size and the times of recent runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median_high
from typing import Self

from freshrank.history import RunSummary, recent_history, work_done
from freshrank.journal import STAGES
from freshrank.plan import Plan
from freshrank.runs import Run, Training
from freshrank.window import Window
from freshrank.workspace import Workspace

RECENT_RUNS = 7
MARGIN = 1.2
# This much of a stage's time is taken to be the starting of its process, and does not grow with the day.
STARTUP_SECONDS = 30
BETWEEN_TASKS_SECONDS = 3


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

    def scaled_to(self, stage: str, size: Size) -> float:
        seconds = self.seconds.get(stage, 0)
        if stage == "train":  # A retry that went on from a checkpoint took only part of the time.
            seconds = max(seconds, self.learning_seconds)
        growing = self.learning_seconds if stage == "train" else max(seconds - STARTUP_SECONDS, 0)
        then, now = {
            "extract": (self.size.log_bytes, size.log_bytes),
            "train": (self.size.train_rows, size.train_rows),
            "evaluate": (self.size.holdout_rows, size.holdout_rows),
        }.get(stage, (0, 0))
        return seconds + growing * (now / then - 1) if then else seconds


@dataclass(frozen=True)
class Pace:
    runs: Sequence[_Measured]

    @classmethod
    def recent(cls, workspace: Workspace) -> Self | None:
        """None until a run has gone all the way."""
        ended = [run for run in recent_history(workspace, 2 * RECENT_RUNS) if run.outcome != "failed"]
        # The others never reach the servers, so they make `deploy` look quick.
        telling = [run for run in ended if run.outcome == "promoted"] or ended
        measured = [found for run in telling if (found := _measure(workspace, run))]
        return cls(measured[-RECENT_RUNS:]) if measured else None

    def expected(self, day_bytes: float | None = None, log_bytes: float | None = None) -> Size:
        """For a run with no plan yet. What is not known is taken to be as usual."""
        usual = median_high(run.day_bytes for run in self.runs)
        rows = median_high(run.day_rows for run in self.runs) * (day_bytes / usual if day_bytes and usual else 1)
        held = median_high(run.size.holdout_rows / max(run.day_rows, run.size.holdout_rows) for run in self.runs)
        return Size(log_bytes or usual, rows, rows * held)

    def seconds_from(self, stage: str, size: Size) -> float:
        """To the end of the run, with a margin."""
        stages = STAGES[STAGES.index(stage) :]
        work = sum(median_high(run.scaled_to(each, size) for run in self.runs) for each in stages)
        return MARGIN * work + BETWEEN_TASKS_SECONDS * len(stages)

    def rows_within(self, seconds: float, size: Size) -> float:
        """How many of its rows a run that starts training now can learn."""
        least, most = (self.seconds_from("train", each) for each in (replace(size, train_rows=0), size))
        return size.train_rows * (1 if most <= seconds else max(seconds - least, 0) / max(most - least, 1e-9))


def _measure(workspace: Workspace, summary: RunSummary) -> _Measured | None:
    run = Run(workspace, summary.run or "")
    if not (summary.run and (training := Training.read_if_present(run.training_file)) and training.rows):
        return None
    plan, planning = run.plan, work_done(workspace, summary.day, run.name).get("plan")
    window = Window.read_if_present(workspace.window(planning.source or "")) if planning else None
    return _Measured(
        size=Size.of(plan, window.bytes_read if window else 0),
        seconds=summary.seconds,
        learning_seconds=training.rows / training.rows_per_second,
        day_bytes=window.sizes[plan.day] if window else 0,
        day_rows=_day_rows(Plan.read(run.plan_file)),
    )


def _day_rows(whole: Plan) -> int:
    return sum(part.rows for part in (*whole.train, *whole.holdout) if part.day == whole.day)
