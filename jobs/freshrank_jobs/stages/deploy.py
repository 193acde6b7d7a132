"""Acts on the verdict: a model that passed goes from the registry to the servers, and becomes the champion."""

from freshrank.alerts.live_model import announce
from freshrank.deadlines import newer_day_under_way
from freshrank.errors import FreshrankError, PermanentError, RefusedError
from freshrank.gate import Verdict
from freshrank.ledger import Change
from freshrank.lineage import newest_ever_live, release_decision
from freshrank.registry import Version
from freshrank.runs import Outcome, Run
from freshrank_jobs.release.rollout import Rollout, rollout
from freshrank_jobs.stages.context import Context


def deploy(context: Context) -> str:
    run = context.run()
    context.registry().versions()  # If MLflow hangs, let that be before taking the lock that a rollback needs.
    with rollout(context.settings, context.spec) as releasing:
        outcome = _release(releasing, run, Verdict.read(run.verdict_file))
        outcome.write(run.outcome_file)
    if outcome.outcome == "refused":
        raise RefusedError(outcome.reason)
    if (live := releasing.ledger.live) and live.run == run.name and live.action == "release":
        announce(context.settings, context.spec, live)
    return run.name


def _release(releasing: Rollout, run: Run, verdict: Verdict) -> Outcome:
    versions = releasing.ledger.update(releasing.registry)
    ours = next((version for version in versions if version.run == run.name), None)
    if ours is None:
        raise FreshrankError(f"The registry has no version for the run {run.name}. Run the day again.")
    if not verdict.passed:
        return Outcome(outcome="refused", reason=verdict.reason)
    match release_decision(ours, run.plan.rival, versions), newest_ever_live(versions):
        case "leave", _:
            return Outcome(outcome="promoted", reason=verdict.reason)
        case "archive", Version(number=number, day=day):
            return _archive(releasing, ours, f"version {number}, of {day}, is newer")
        case "outdated", _:
            raise PermanentError(
                "What is live changed while this run trained, so it faced the wrong rival. Run again, from `plan`."
            )
    if ours.outcome != "promoted" and (newer := newer_day_under_way(run.workspace, ours.day)):
        return _archive(releasing, ours, f"the scheduled run for {newer} is under way")
    rival = run.plan.rival
    if ours.outcome != "promoted" and rival and Run(run.workspace, rival.run).retirement_file.exists():
        reason = (
            f"Version {rival.version} is past its retention, so the two could not be compared. "
            "If this one is sound, `freshrank promote` it, and later runs go on from it."
        )
        releasing.registry.record_outcome(ours, "refused", reason)
        return Outcome(outcome="refused", reason=reason)
    try:
        releasing.put_live(
            Change(
                action="release", version=ours.number, day=ours.day, run=ours.run, by="the gate", reason=verdict.reason
            )
        )
    except RefusedError as skew:
        releasing.registry.record_outcome(ours, "refused", str(skew))
        return Outcome(outcome="refused", reason=str(skew))
    return Outcome(outcome="promoted", reason=verdict.reason)


def _archive(releasing: Rollout, ours: Version, obstacle: str) -> Outcome:
    reason = f"It passed the gate, but {obstacle}."
    releasing.registry.record_outcome(ours, "archived", reason)
    return Outcome(outcome="archived", reason=reason)
