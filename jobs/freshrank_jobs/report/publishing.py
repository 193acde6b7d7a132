"""Gathers what a run has stored so far, and adds its report and its costs to MLflow."""

from freshrank.data_checks.inspection import Reports
from freshrank.evaluation import Evaluation
from freshrank.gate import Verdict
from freshrank.history import history, work_done
from freshrank.runs import Outcome, Registration
from freshrank.window import extraction_settings
from freshrank_jobs.report.page import Page
from freshrank_jobs.stages.context import Context


def publish_run(context: Context, failure: str) -> None:
    run = context.run()
    plan, version, verdict = run.plan, Registration.read(run.registration_file).version, Verdict.read(run.verdict_file)
    stages, outcome = work_done(run.workspace, plan.day, run.name), Outcome.read_if_present(run.outcome_file)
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
        data=Reports(run.workspace, extraction_settings(plan.spec)).of(plan.day, revision),
        seconds={stage: attempt.seconds or 0 for stage, attempt in sorted(stages.items(), key=lambda e: e[1].started)},
        evaluation=Evaluation.read(run.evaluation_file),
        verdict=verdict,
    )
    costs = {f"seconds.{stage}": seconds for stage, seconds in page.seconds.items()}
    costs |= {f"peak_mb.{stage}": round(done.peak_bytes / 1e6) for stage, done in stages.items() if done.peak_bytes}
    context.registry().add_to_run(version, costs, page.html(), run.profile)


def publish_refusal(context: Context, reason: str) -> None:
    """For a day that was stopped before training."""
    window, day = context.window(), context.day
    page = Page(
        title=f"{context.spec.name}, {day}",
        headline="The day was refused, and nothing was trained.",
        reason=reason,
        good=False,
        data=Reports(context.workspace, window.settings).of(day, window.revisions[day]),
        seconds=history(context.workspace, day)[-1].seconds,
    )
    tags = {"day": day, "run": f"{day}-{window.revisions[day]}", "outcome": "refused", "reason": reason}
    context.registry().log_stopped_run(tags, page.html())
