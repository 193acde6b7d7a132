"""Gathers what a run has stored so far, and adds its report and its costs to MLflow."""

from freshrank.evaluation.gate import Verdict
from freshrank.evaluation.results import Evaluation
from freshrank.logs.input_files import extraction_settings
from freshrank.periods import shifted
from freshrank.state.data_reports import DataReports
from freshrank.state.history import history, work_done
from freshrank.state.live_quality import recent_quality
from freshrank.state.runs import PROFILE, Outcome, Registration
from freshrank.storage.scratch import scratch
from freshrank_jobs.context import Context
from freshrank_jobs.report.page import Page


def publish_run(context: Context, failure: str) -> None:
    run = context.run()
    plan, version, verdict = run.brief_plan, run.require(Registration).version, run.require(Verdict)
    stages, outcome = work_done(run.workspace, plan.day, run.name), run.get(Outcome)
    if outcome:
        ending, reason = f"was {outcome.outcome}", outcome.reason
    elif failure:
        ending, reason = "was not released", failure
    else:
        ending, reason = "passed the gate" if verdict.passed else "was refused", verdict.reason
    revision = next((part.revision for part in plan.holdout if part.day == plan.day), None)
    page = Page(
        title=f"{plan.spec.name}, {plan.day}",
        headline=f"Version {version} {ending}.",
        reason=f"{reason} {plan.start}",
        good=outcome.outcome != "refused" if outcome else verdict.passed and not failure,
        data=DataReports(run.workspace, extraction_settings(plan.spec)).of(plan.day, revision),
        seconds={stage: attempt.seconds or 0 for stage, attempt in sorted(stages.items(), key=lambda e: e[1].started)},
        evaluation=run.require(Evaluation),
        verdict=verdict,
        notes=plan.notes,
        duplicates=plan.rows_duplicated,
        quality=recent_quality(run.workspace, before=shifted(plan.day, 1)),
    )
    costs = {f"seconds.{stage}": seconds for stage, seconds in page.seconds.items()}
    costs |= {f"peak_mb.{stage}": round(done.peak_bytes / 1e6) for stage, done in stages.items() if done.peak_bytes}
    with scratch() as folder:
        run.checkpoint.copy_to(folder, PROFILE)
        context.registry().add_to_run(version, costs, page.html(), folder / PROFILE)


def publish_refusal(context: Context, reason: str) -> None:
    """Report on a day that was stopped before training."""
    dataset, day = context.dataset(), context.day
    page = Page(
        title=f"{context.spec.name}, {day}",
        headline="The day was refused, and nothing was trained.",
        reason=reason,
        good=False,
        data=DataReports(context.workspace, dataset.settings).of(day, dataset.revisions[day]),
        seconds=history(context.workspace, day)[-1].seconds,
    )
    tags = {"day": day, "run": f"{day}-{dataset.revisions[day]}", "outcome": "refused", "reason": reason}
    context.registry().log_stopped_run(tags, page.html())
