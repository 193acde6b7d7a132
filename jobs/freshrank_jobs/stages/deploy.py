"""Acts on the verdict: a model that passed goes from the registry to the servers, and becomes the champion."""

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
            reason = f"It passed the gate, but version {number}, of {day}, is newer."
            releasing.registry.record_outcome(ours, "archived", reason)
            return Outcome(outcome="archived", reason=reason)
        case "outdated", _:
            raise PermanentError(
                "What is live changed while this run trained, so it faced the wrong rival. Run again, from `plan`."
            )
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
