"""A pipeline's runs, as `status` reports them."""

from dataclasses import dataclass
from typing import Literal

from freshrank.errors import RefusedError
from freshrank.evaluation import CANDIDATE, RIVAL, Evaluation
from freshrank.journal import STAGES, Attempt, attempts
from freshrank.periods import Period
from freshrank.runs import Ending, Outcome, Registration, Run
from freshrank.storage import Value
from freshrank.workspace import Workspace

UNPLANNED_STAGES = STAGES[: STAGES.index("train")]


class Rows(Value):
    read: int = 0
    filtered: int = 0
    rejected: int = 0
    trained: int = 0
    held_out: int = 0
    left_out: int = 0
    learnt_before: int = 0


class RunSummary(Value):
    day: Period
    outcome: Ending | Literal["failed"]
    reason: str
    run: str | None = None
    version: int | None = None
    start: str | None = None
    auc: float | None = None
    rival_auc: float | None = None
    rows: Rows = Rows()
    rejected_by_reason: dict[str, int] = {}
    seconds: dict[str, float]


@dataclass
class _Trail:
    """The attempts that went into one run, or into a try that ended before it had a plan."""

    run: str | None
    attempts: list[Attempt]

    @property
    def first_successes(self) -> dict[str, Attempt]:
        """Later ones found the work done."""
        return {attempt.stage: attempt for attempt in reversed(self.attempts) if attempt.published}


def history(workspace: Workspace, day: Period | None = None) -> list[RunSummary]:
    """The runs that have ended, oldest first."""
    summaries = (_summarise(workspace, trail) for trail in _trails(attempts(workspace, day)))
    return [summary for summary in summaries if summary]


def recent_history(workspace: Workspace, days: int) -> list[RunSummary]:
    """Of the newest days that have been run, in their order."""
    return [run for day in sorted(workspace.journal.glob("[0-9]*"))[-days:] for run in history(workspace, day.name)]


def work_done(workspace: Workspace, day: Period, run: str) -> dict[str, Attempt]:
    """For each stage of this run so far, the attempt that did the work."""
    return next((trail.first_successes for trail in _trails(attempts(workspace, day)) if trail.run == run), {})


def _trails(journal: list[Attempt]) -> list[_Trail]:
    trails: list[_Trail] = []
    unplanned: dict[Period, list[Attempt]] = {}
    by_run: dict[str, _Trail] = {}
    for attempt in journal:
        before_plan = attempt.stage in UNPLANNED_STAGES
        run = attempt.published if attempt.stage == "plan" else None if before_plan else attempt.source
        if run is not None:
            if run not in by_run:
                trails.append(by_run.setdefault(run, _Trail(run, [])))
            by_run[run].attempts += [*(unplanned.pop(attempt.day, []) if before_plan else []), attempt]
        elif attempt.failure:
            trails.append(_Trail(None, [*unplanned.pop(attempt.day, []), attempt]))
        else:
            unplanned.setdefault(attempt.day, []).append(attempt)
    return trails


def _summarise(workspace: Workspace, trail: _Trail) -> RunSummary | None:
    last = trail.attempts[-1]
    run = Run(workspace, trail.run) if trail.run else None
    outcome = Outcome.read_if_present(run.outcome_file) if run else None
    seconds = {attempt.stage: attempt.seconds or 0.0 for attempt in trail.attempts}
    seconds |= {stage: attempt.seconds or 0.0 for stage, attempt in trail.first_successes.items()}
    if outcome:
        summary = RunSummary(day=last.day, outcome=outcome.outcome, reason=outcome.reason, seconds=seconds)
    elif last.failure:
        refused = last.failure.exit_code == RefusedError.exit_code
        summary = RunSummary(
            day=last.day, outcome="refused" if refused else "failed", reason=last.failure.message, seconds=seconds
        )
    else:
        return None
    return summary.model_copy(update=_figures(run)) if run and run.plan_file.exists() else summary


def _figures(run: Run) -> dict[str, object]:
    plan = run.plan
    rejected = sum(plan.rows_rejected.values())
    registration = Registration.read_if_present(run.registration_file)
    evaluation = Evaluation.read_if_present(run.evaluation_file)
    aucs = {model: _number(scores.auc) for model, scores in evaluation.main.items()} if evaluation else {}
    return {
        "run": run.name,
        "start": plan.start,
        "version": registration.version if registration else None,
        "auc": aucs.get(CANDIDATE),
        "rival_auc": aucs.get(RIVAL),
        "rejected_by_reason": plan.rows_rejected,
        "rows": Rows(
            read=plan.rows_read,
            filtered=plan.rows_filtered,
            rejected=rejected,
            trained=plan.train_rows if registration or run.checkpoint.exists() else 0,
            held_out=plan.holdout_rows,
            left_out=plan.rows_left_out,
            learnt_before=plan.rows_read
            - sum((plan.rows_filtered, rejected, plan.train_rows, plan.holdout_rows, plan.rows_left_out)),
        ),
    }


def _number(value: float) -> float | None:
    """JSON has no NaN."""
    return value if value == value else None
