"""Acts on the verdict: a model that passed goes to the servers, as the live model or as the challenger."""

import logging
from dataclasses import replace
from functools import partial
from typing import Literal

from freshrank.errors import FreshrankError, PermanentError, RefusedError
from freshrank.evaluation.gate import Verdict
from freshrank.lifecycle.versions import LOST, TAKEN_OFF, Release, Version, newest_promoted, release_decision
from freshrank.operations.model_alerts import announce, announce_hold
from freshrank.spec import Spec
from freshrank.stages import VERDICT, VERSION
from freshrank.state.journal import Journal
from freshrank.state.quarantine import require_admitted_days
from freshrank.state.releases import Hold, Snapshot
from freshrank.state.runs import Outcome, Run
from freshrank.state.schedule import newer_day_under_way
from freshrank_jobs.context import Context
from freshrank_jobs.release.challenger import hold_for
from freshrank_jobs.release.rollout import Rollout, rollout
from freshrank_jobs.stages.refresh import renew

log = logging.getLogger("freshrank")


def deploy(context: Context) -> str:
    run, verdict = context.run(VERSION), context.run(VERDICT).require(Verdict)
    with rollout(context.settings, context.spec) as releasing:
        releasing.update_registry()
        outcome = _release(releasing, run, verdict, context.spec)
        Journal(run.workspace).record_outcome(run, outcome)
        live = releasing.releases.live
    has_sound_labels = all(check.passed for check in verdict.checks if check.name == "labels")
    if Snapshot.of(run.brief_plan).blobs and has_sound_labels and outcome.outcome != "archived":
        _keep_features_fresh(context, run)
    if report := run.links(context.settings).get("report"):
        log.info("The report is at %s", report)
    if outcome.outcome in LOST:
        raise RefusedError(outcome.reason)
    log.info("The model of %s is %s. %s", context.day, outcome.outcome, outcome.reason)
    if live and live.run == run.name and live.action == "release":
        announce(context.settings, context.spec, live)
    announce_hold(context.settings, context.spec)
    return run.name


def _keep_features_fresh(context: Context, run: Run) -> None:
    """Give the live model this run's snapshot if its own is not live, or the last refresh's if that is newer."""
    try:
        renew(context.settings, context.spec, [Snapshot.of(run.brief_plan)])
    except FreshrankError as error:  # The run's outcome stands, and stale features have an alert of their own.
        log.warning("The live model keeps the features that it has. %s", error)


def _release(releasing: Rollout, run: Run, verdict: Verdict, spec: Spec) -> Outcome:
    if (version := releasing.versions.of_run(run.name)) is None:
        raise FreshrankError(f"The run {run.name} has not been registered. Run the day again.")
    if not verdict.passed:
        return Outcome(outcome="refused", reason=verdict.reason)
    if version.outcome in TAKEN_OFF:
        return Outcome(outcome=version.outcome, reason=version.reason)
    versions, held = releasing.versions.around(version.day), releasing.versions.held()
    decision, newest = release_decision(version, run.brief_plan.baseline, versions), newest_promoted(versions)
    if decision == "leave":
        return Outcome(outcome="promoted", reason=verdict.reason)
    newer = newest if decision == "archive" else held if held and held.day > version.day else None
    if newer and version.outcome != "promoted":
        reason = f"It passed the gate, but version {newer.number}, of {newer.day}, is newer."
        return _set_aside(releasing, version, "archived", reason)
    # A challenger that went live while this run trained is no reason to fail the run. Its model is held instead.
    if decision == "outdated" and not (newest and _was_held(run, newest)):
        raise PermanentError(
            "What is live changed while this run trained, so it was compared with the wrong model. "
            "Run again, from `plan`."
        )
    if version.outcome not in ("promoted", "held"):
        if under_way := newer_day_under_way(run.workspace, version.day):
            reason = f"It passed the gate, but the scheduled run for {under_way} is under way."
            return _set_aside(releasing, version, "archived", reason)
        require_admitted_days(run, "Run again, from `plan`.")
    holding = None if version.outcome == "promoted" else partial(hold_for, run, version, spec.release, newest)
    try:
        hold = releasing.put_live(Release.of(version, "release", "the gate", verdict.reason), holding)
    except RefusedError as skew:
        return _set_aside(releasing, version, "refused", str(skew))
    return Outcome(outcome="held", reason=hold.reason) if hold else Outcome(outcome="promoted", reason=verdict.reason)


def _was_held(run: Run, live: Version) -> bool:
    """Tell whether the live version was a challenger of the model that this run was compared with."""
    live_run = Run(run.workspace, live.run)
    return live_run.has(Hold) and live_run.brief_plan.baseline == run.brief_plan.baseline


def _set_aside(releasing: Rollout, version: Version, outcome: Literal["archived", "refused"], reason: str) -> Outcome:
    if version.last_release is None:  # Once a version has been live, only releases change its outcome.
        releasing.versions.record_outcome(replace(version, outcome=outcome, reason=reason))
        releasing.update_registry()
    return Outcome(outcome=outcome, reason=reason)
