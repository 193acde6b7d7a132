"""The journal of attempts at stages, and the history of runs and other events that `status` and the pages show.

A run's summary is stored when the run ends, so reading the history is cheap.
"""

import math
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby, islice
from operator import not_
from typing import Literal, Self

from pydantic import Field

from freshrank.errors import DamagedError, FreshrankError, InputError, OutOfMemoryError, PermanentError, RefusedError
from freshrank.evaluation.live_quality import LiveQuality
from freshrank.evaluation.results import BASELINE, CANDIDATE, Evaluation
from freshrank.lifecycle.plan import Fault
from freshrank.lifecycle.versions import day_of_run
from freshrank.periods import Period
from freshrank.stages import RETRAINING
from freshrank.state.runs import Outcome, Registration, Run, RunOutcome, Training
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document, Value

EventKind = Literal["refresh", "rejection", "withdrawal", "failure", "experiment"]
QUALITY_PERIODS = 30


class Failure(Value):
    message: str
    exit_code: int
    retryable: bool

    @classmethod
    def of(cls, error: FreshrankError) -> Self:
        return cls(message=str(error), exit_code=error.exit_code, retryable=error.retryable)

    @property
    def error(self) -> FreshrankError:
        lasting = InputError if self.exit_code == InputError.exit_code else PermanentError
        return (FreshrankError if self.retryable else RefusedError if self.is_refusal else lasting)(self.message)

    @property
    def is_refusal(self) -> bool:
        return self.exit_code == RefusedError.exit_code


class Attempt(Document):
    """One attempt at a stage. It carries the result to Airflow, and feeds the progress display and `status`."""

    KIND = "attempt"

    id: str  # begins with the time, so ids sort in time order
    day: Period
    stage: str
    started: datetime
    source: str | None = None  # the name of the stage's first input
    owner: str | None = None  # the Airflow run
    seconds: float | None = None  # None until the attempt ends
    peak_bytes: int | None = None  # of memory, where the stage had a process of its own
    published: str | None = None
    failure: Failure | None = None

    @property
    def key(self) -> str:
        return f"{self.day}/{self.id}"


def attempts(workspace: Workspace, day: Period) -> list[Attempt]:
    """Return the attempts at one day, oldest first."""
    return list(workspace.documents.all(Attempt, f"{day}/").values())


@dataclass(frozen=True)
class Journal:
    """Records each attempt at a stage and each run's outcome, and keeps the run history in step with them."""

    workspace: Workspace

    def begin(self, day: Period, stage: str, source: str | None = None, owner: str | None = None) -> Attempt:
        """Start an attempt. The owner's unfinished attempt at the stage fails, which tells its process to stop."""
        with self.workspace.transaction():
            for earlier in attempts(self.workspace, day) if owner else ():
                if (earlier.owner, earlier.stage, earlier.seconds) == (owner, stage, None):
                    self.fail(earlier, FreshrankError(f"The {stage} task was killed or lost, and was tried again."))
            now = datetime.now(UTC)
            name = f"{now:%Y%m%dT%H%M%S%f}-{stage}-{uuid.uuid4().hex[:6]}"
            return self.store(Attempt(id=name, day=day, stage=stage, started=now, source=source, owner=owner))

    def reread(self, attempt: Attempt) -> Attempt:
        return self.workspace.documents.require(Attempt, attempt.key)

    def succeed(self, attempt: Attempt, published: str | None, peak_bytes: int | None = None) -> Attempt:
        return self._end(attempt, published=published, peak_bytes=peak_bytes)

    def fail(self, attempt: Attempt, error: FreshrankError) -> Attempt:
        with self.workspace.transaction():
            ended = self._end(attempt, failure=Failure.of(error))
            if isinstance(error, OutOfMemoryError):  # The stage itself saw only that a worker or Spark had gone.
                return self.store(ended.model_copy(update={"failure": Failure.of(error)}))
            return ended

    def store(self, attempt: Attempt) -> Attempt:
        with self.workspace.transaction():
            self.workspace.documents.put(attempt.key, attempt)
            update_history(self.workspace, attempt.day)
        return attempt

    def record_outcome(self, run: Run, outcome: Outcome) -> None:
        with self.workspace.transaction():
            run.put(outcome)
            update_history(self.workspace, day_of_run(run.name))

    def _end(self, attempt: Attempt, **result: object) -> Attempt:
        """An attempt that has been given up as failed stays failed."""
        seconds = round((datetime.now(UTC) - attempt.started).total_seconds(), 2)
        with self.workspace.transaction():
            stored = self.reread(attempt)
            return stored if stored.failure else self.store(attempt.model_copy(update={"seconds": seconds, **result}))


class Rows(Value):
    read: int = 0
    filtered: int = 0
    rejected: int = 0
    duplicates: int = 0
    trained: int = 0
    held_out: int = 0
    left_out: int = 0
    learnt_before: int = 0


class RunSummary(Document):
    KIND = "run_summary"

    day: Period
    outcome: RunOutcome | Literal["failed"]
    reason: str
    run: str | None = None
    version: int | None = None
    start: str | None = None
    auc: float | None = None
    baseline_auc: float | None = Field(None, serialization_alias="rival_auc")  # the key in `status --json`
    rows: Rows = Rows()
    rejected_by_reason: dict[str, int] = {}
    notes: list[str] = Field([], exclude_if=not_)
    seconds: dict[str, float]
    cold_start: bool = False
    unlearnt: dict[Period, Fault] = Field({}, exclude_if=not_)


@dataclass
class _RunAttempts:
    """The attempts that went into one run, or into a try that ended before it had a plan."""

    id: str  # that of the attempt with which it appeared, which places it in the history
    run: str | None
    attempts: list[Attempt]

    @property
    def first_successes(self) -> dict[str, Attempt]:
        """Each stage's first successful attempt, which did the work. Later ones found it done."""
        return {attempt.stage: attempt for attempt in reversed(self.attempts) if attempt.published}


def history(workspace: Workspace, day: Period | None = None) -> list[RunSummary]:
    """Return the runs that have ended, of one day or of all, in the order in which they began."""
    summaries = workspace.documents.all(RunSummary, f"{day}/" if day else "")
    return [summaries[name] for name in sorted(summaries, key=lambda name: name.partition("/")[2])]


def recent_history(workspace: Workspace, days: int) -> list[RunSummary]:
    """Return the runs of the newest days, in the order of their days."""
    newest_first = (summary for _, summary in workspace.documents.descending(RunSummary))
    return [summary for _, runs in islice(groupby(newest_first, lambda run: run.day), days) for summary in runs][::-1]


def history_before(workspace: Workspace, moment: datetime) -> Iterator[tuple[datetime, RunSummary]]:
    """Yield the runs that have ended, each with the time at which it began, the newest first."""
    begun = {name: name.partition("/")[2].partition("-")[0] for name in workspace.documents.names(RunSummary)}
    for name in sorted(begun, key=begun.__getitem__, reverse=True):
        at = datetime.strptime(begun[name], "%Y%m%dT%H%M%S%f").replace(tzinfo=UTC)
        if at < moment and (summary := workspace.documents.get(RunSummary, name)):
            yield at, summary


def work_done(workspace: Workspace, day: Period, run: str) -> dict[str, Attempt]:
    """Return, for each stage of this run so far, the attempt that did the work."""
    return next((group.first_successes for group in _by_run(attempts(workspace, day)) if group.run == run), {})


def update_history(workspace: Workspace, day: Period) -> None:
    """Summarise the runs of one day again, from its attempts."""
    with workspace.transaction():
        workspace.documents.delete_all(RunSummary, f"{day}/")
        for group in _by_run(attempts(workspace, day)):
            if summary := _summarise(workspace, group):
                workspace.documents.put(f"{day}/{group.id}", summary)


def _by_run(journal: list[Attempt]) -> list[_RunAttempts]:
    groups: list[_RunAttempts] = []
    unplanned: list[Attempt] = []
    by_name: dict[str, _RunAttempts] = {}
    for attempt in journal:
        stage = RETRAINING[attempt.stage]
        run = attempt.source if stage.has_run else attempt.published if stage.output.kind == "run" else None
        if run is None and not attempt.failure:
            unplanned.append(attempt)
            continue
        if run is None:
            groups.append(group := _RunAttempts(attempt.id, None, []))
        elif run in by_name:
            group = by_name[run]
        else:
            groups.append(group := by_name.setdefault(run, _RunAttempts(attempt.id, run, [])))
        if not stage.has_run:
            group.attempts += unplanned
            unplanned = []
        group.attempts.append(attempt)
    return groups


def _summarise(workspace: Workspace, made: _RunAttempts) -> RunSummary | None:
    last = made.attempts[-1]
    run = Run(workspace, made.run) if made.run else None
    seconds = {attempt.stage: attempt.seconds or 0.0 for attempt in made.attempts}
    seconds |= {stage: attempt.seconds or 0.0 for stage, attempt in made.first_successes.items()}
    if outcome := run and run.get(Outcome):
        summary = RunSummary(day=last.day, outcome=outcome.outcome, reason=outcome.reason, seconds=seconds)
    elif failure := last.failure:
        summary = RunSummary(
            day=last.day, outcome="refused" if failure.is_refusal else "failed", reason=failure.message, seconds=seconds
        )
    else:
        return None
    with suppress(DamagedError):  # The failure that is being recorded may be that very damage.
        return summary.model_copy(update=_figures(run)) if run else summary
    return summary


def _figures(run: Run) -> dict[str, object]:
    plan, registration, evaluation = run.brief_plan, run.get(Registration), run.get(Evaluation)
    rejected = sum(plan.rows_rejected.values())
    dropped = plan.rows_filtered + rejected + plan.rows_duplicated
    aucs = {model: _finite(scores.auc) for model, scores in evaluation.main.items()} if evaluation else {}
    return {
        "run": run.name,
        "start": plan.start,
        "cold_start": plan.parent is None,
        "unlearnt": plan.unlearnt,
        "version": registration.version if registration else None,
        "auc": aucs.get(CANDIDATE),
        "baseline_auc": aucs.get(BASELINE),
        "rejected_by_reason": plan.rows_rejected,
        "notes": plan.notes,
        "rows": Rows(
            read=plan.rows_read,
            filtered=plan.rows_filtered,
            rejected=rejected,
            duplicates=plan.rows_duplicated,
            trained=plan.train_rows if registration or run.has(Training) else 0,
            held_out=plan.holdout_rows,
            left_out=plan.rows_left_out,
            learnt_before=plan.rows_read - dropped - plan.train_rows - plan.holdout_rows - plan.rows_left_out,
        ),
    }


def _finite(value: float) -> float | None:
    """Return None in place of NaN, which JSON does not have."""
    return None if math.isnan(value) else value


class Event(Document):
    """Something that happened to a pipeline, and that neither its runs, its releases nor its quarantine record."""

    KIND = "event"

    kind: EventKind
    title: str
    detail: str = ""
    by: str | None = None
    at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    airflow_run: str | None = None
    mlflow_page: str | None = None  # the address of a run in MLflow's UI, after the `#`

    def record(self, workspace: Workspace) -> None:
        workspace.documents.put(f"{self.kind}/{self.at:%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:6]}", self)


def events_before(workspace: Workspace, kind: str, moment: datetime) -> Iterator[Event]:
    """Yield the events of one kind, the newest first."""
    last = f"{kind}/{moment.astimezone(UTC):%Y%m%dT%H%M%S%f}"
    return (event for _, event in workspace.documents.descending(Event, f"{kind}/", last))


def recent_quality(workspace: Workspace, before: Period | None = None) -> list[LiveQuality]:
    """Return the live model's quality in the newest periods, oldest first."""
    newest_first = workspace.documents.descending(LiveQuality, before=before)
    return [quality for _, quality in islice(newest_first, QUALITY_PERIODS)][::-1]
