"""Acts on the verdict: a model that passed goes to the servers, and becomes MLflow's champion."""

import logging
from dataclasses import replace
from typing import Literal

from freshrank.errors import FreshrankError, PermanentError, RefusedError
from freshrank.evaluation.gate import Verdict
from freshrank.evaluation.results import BASELINE, Evaluation
from freshrank.lifecycle.lineage import newest_promoted, release_decision
from freshrank.lifecycle.quarantine import in_force
from freshrank.lifecycle.versions import Release, Version
from freshrank.operations.alerts.live_model import announce
from freshrank.stages.declarations import VERDICT, VERSION
from freshrank.state.deadlines import newer_day_under_way
from freshrank.state.journal import Journal
from freshrank.state.quarantine import Quarantine
from freshrank.state.runs import Outcome, Run
from freshrank.state.snapshots import Snapshot
from freshrank.state.versions import Versions
from freshrank_jobs.context import Context
from freshrank_jobs.release.rollout import Rollout, rollout
from freshrank_jobs.stages.refreshing import renew

log = logging.getLogger("freshrank")


def deploy(context: Context) -> str:
    run, verdict = context.run(VERSION), context.run(VERDICT).require(Verdict)
    with rollout(context.settings, context.spec) as releasing:
        releasing.update_registry()
        outcome = _release(releasing, run, verdict)
        Journal(run.workspace).record_outcome(run, outcome)
        live = releasing.releases.live
    has_sound_labels = all(check.passed for check in verdict.checks if check.name == "labels")
    if Snapshot.of(run.brief_plan).blobs and has_sound_labels and outcome.outcome != "archived":
        _keep_features_fresh(context, run)
    if outcome.outcome == "refused":
        raise RefusedError(outcome.reason)
    if live and live.run == run.name and live.action == "release":
        announce(context.settings, context.spec, live)
    return run.name


def _keep_features_fresh(context: Context, run: Run) -> None:
    """Give the live model this run's snapshot if its own model was refused, or the last refresh's if that is newer."""
    try:
        renew(context.settings, context.spec, [Snapshot.of(run.brief_plan)])
    except FreshrankError as error:  # The run's outcome stands, and stale features have an alert of their own.
        log.warning("The live model keeps the features that it has. %s", error)


def _release(releasing: Rollout, run: Run, verdict: Verdict) -> Outcome:
    if (ours := Versions(run.workspace).of_run(run.name)) is None:
        raise FreshrankError(f"The run {run.name} has not been registered. Run the day again.")
    if not verdict.passed:
        return Outcome(outcome="refused", reason=verdict.reason)
    versions = Versions(run.workspace).around(ours.day)
    match release_decision(ours, run.brief_plan.baseline, versions), newest_promoted(versions):
        case "leave", _:
            return Outcome(outcome="promoted", reason=verdict.reason)
        case "archive", Version(number=number, day=day):
            return _hold_back(
                releasing, ours, "archived", f"It passed the gate, but version {number}, of {day}, is newer."
            )
        case "outdated", _:
            raise PermanentError(
                "What is live changed while this run trained, so it was compared with the wrong model. "
                "Run again, from `plan`."
            )
    if ours.outcome != "promoted":
        if newer := newer_day_under_way(run.workspace, ours.day):
            reason = f"It passed the gate, but the scheduled run for {newer} is under way."
            return _hold_back(releasing, ours, "archived", reason)
        _require_admitted_days(run)
        if unmet := _not_compared_with(run, newest_promoted(versions)):
            reason = (
                f"No sound copy of version {unmet} is left, so the two could not be compared. "
                "If this one is sound, `freshrank promote` it, and later runs go on from it."
            )
            return _hold_back(releasing, ours, "refused", reason)
    release = Release(
        action="release", version=ours.number, day=ours.day, run=ours.run, by="the gate", reason=verdict.reason
    )
    try:
        releasing.put_live(release)
    except RefusedError as skew:
        return _hold_back(releasing, ours, "refused", str(skew))
    return Outcome(outcome="promoted", reason=verdict.reason)


def _require_admitted_days(run: Run) -> None:
    quarantine, learnt = Quarantine(run.workspace), {part.day: part.revision for part in run.brief_plan.train}
    if excluded := sorted(in_force([*quarantine.decisions(), *quarantine.pending()], learnt).keys() & learnt.keys()):
        raise PermanentError(f"{excluded[0]} was excluded after this run had learnt it. Run again, from `plan`.")


def _not_compared_with(run: Run, live: Version | None) -> int | None:
    """Return the version that the gate should have compared with, if its model or the record of its run is lost."""
    if baseline := run.require(Evaluation).baselines.get(BASELINE):
        return baseline.version if baseline.not_compared == "deleted" else None
    return live.number if live and live.day < run.brief_plan.day else None


def _hold_back(releasing: Rollout, ours: Version, outcome: Literal["archived", "refused"], reason: str) -> Outcome:
    if ours.last_release is None:  # Once a version has been live, only releases change its outcome.
        Versions(releasing.workspace).record_outcome(replace(ours, outcome=outcome, reason=reason))
        releasing.update_registry()
    return Outcome(outcome=outcome, reason=reason)
