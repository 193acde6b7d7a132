"""Decides whether a version that has passed the gate is held, and what a canary's clicks mean for it."""

import math
from datetime import timedelta

from freshrank.errors import PermanentError
from freshrank.evaluation.gate import ERRORS, TOLERATED_DROP, Verdict, beside_recorded
from freshrank.evaluation.live_quality import Readout
from freshrank.evaluation.results import BASELINE, CANDIDATE, Evaluation, same_labels
from freshrank.lifecycle.changes import is_same_recipe
from freshrank.lifecycle.plan import Plan
from freshrank.lifecycle.versions import BY_THE_CANARY, TAKEN_OFF, Release, Version
from freshrank.operations.alerts import Alert
from freshrank.operations.incidents import Incidents
from freshrank.operations.model_alerts import announce_hold
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.spec import ReleasePolicy, Spec
from freshrank.state.quarantine import excluded_since
from freshrank.state.releases import Challenger, Hold, challenger_of
from freshrank.state.runs import Run, Versions
from freshrank_jobs.release.folder import ServingFolder
from freshrank_jobs.release.overrides import announcing
from freshrank_jobs.release.rollout import rollout


def hold_for(
    run: Run, version: Version, policy: ReleasePolicy, live: Version | None, changes: list[str]
) -> Hold | None:
    """Return why the version must wait, or None if it may go live. `changes` are what callers would have to change."""
    approval = f"`freshrank approve SPEC {version.number} --reason TEXT` puts it live"
    verdict, doubt = run.require(Verdict), _doubt(run, live)
    if changes:
        why = f"It cannot answer today's requests: callers must {'; '.join(changes)}. After that, {approval}."
    elif policy.mode == "canary" and live and doubt is None:
        share = run.brief_plan.spec.release.canary_share
        why = f"It is the challenger for {100 * share:g}% of users, and their clicks will decide."
    elif policy.mode == "approve" or doubt is not None:
        why = f"It waits for approval: {approval}."
    else:
        return None
    reason = " ".join(filter(None, [doubt, why, verdict.reason]))
    return Hold(reason=reason, changes=changes, in_doubt=doubt is not None, challengers=_challengers(run, version))


def _doubt(run: Run, live: Version | None) -> str | None:
    """Say why the gate's pass does not show that the model may replace `live`. It is empty if the verdict says why."""
    evaluation = run.require(Evaluation)
    baseline = evaluation.baselines.get(BASELINE)
    if live and not (baseline and baseline.version == live.number):
        live_run = Run(run.workspace, live.run)
        recorded = live_run.get(Evaluation) if live.has_plan else None
        cause: str | None
        if recorded is None:
            cause = f"The record of version {live.number}'s run is lost, so the two were not compared."
        elif live.day != run.brief_plan.day:
            cause = f"Version {live.number} went live while it trained, so the two were not compared."
        else:
            cause = _doubt_on_the_same_day(run, live_run, live.number)
        if cause:
            recorded_auc = recorded.main[CANDIDATE].auc if recorded else math.nan
            return f"{cause} {beside_recorded(evaluation.main[CANDIDATE].auc, live.number, recorded_auc)}"
    return "" if run.require(Verdict).needs_approval or (baseline and baseline.not_compared) else None


def _doubt_on_the_same_day(run: Run, live: Run, version: int) -> str | None:
    """The gate compares with an earlier day's model. After an edit, the figures of the day's holdout must agree too."""
    plan, live_plan = run.brief_plan, live.brief_plan
    if _learn_alike(plan, live_plan) and plan.spec.logs.where == live_plan.spec.logs.where:
        return None
    labels = same_labels(live_plan.spec, plan.spec)
    if plan.spec.main_label not in labels or plan.spec.logs.timing != live_plan.spec.logs.timing:
        return f"Version {version}, of the same day, has other labels or rows, so the two were not compared."
    results, recorded = run.require(Evaluation).results, live.require(Evaluation).results
    for label in labels:
        now, before = results[label][CANDIDATE], recorded[label][CANDIDATE]
        if before.auc - now.auc > max(TOLERATED_DROP, ERRORS * now.auc_error):
            return f"For {label}, it is clearly worse than version {version}, of the same day."
    return None


def _learn_alike(plan: Plan, other: Plan) -> bool:
    return is_same_recipe(other.spec, plan.spec) and other.network_code == plan.network_code


def _challengers(run: Run, version: Version) -> list[int]:
    """A challenger that has only learnt more days than the one it replaces goes on with that one's evidence."""
    earlier = challenger_of(run.workspace)
    if earlier is None:
        return [version.number]
    goes_on = _learn_alike(run.brief_plan, Run(run.workspace, earlier.version.run).brief_plan)
    return list(dict.fromkeys([*earlier.hold.challengers, version.number])) if goes_on else [version.number]


def decide_on_challenger(settings: Settings, spec: Spec, day: Period, readout: Readout) -> None:
    """Promote or withdraw the challenger. A canary that ends in a tie goes to the fresher model, as at the gate."""
    is_over = readout.looks * timedelta(hours=1 if spec.logs.hourly else 24) >= spec.release.canary_length
    if not (readout.call or (is_over and math.isfinite(readout.low))):
        return
    if not ServingFolder.exists(settings):
        raise PermanentError(
            f"A canary is decided on in `monitor`, which cannot see {settings.serving_folder}. Mount the model "
            "servers' folder there, and set FRESHRANK_SERVING_FOLDER."
        )
    with announcing(settings, spec), rollout(settings, spec) as releasing:
        held = challenger_of(releasing.workspace)
        if held is None or held.number != readout.challengers[-1]:
            return
        if readout.call == "worse":
            # The page comes first, because a retry after a kill would find no challenger, and send none.
            cause = f"Version {held.number} was withdrawn. {readout.sentence}"
            Incidents.of(settings, spec.name).report(Alert(kind="withdrawn", day=day, stage="monitor", cause=cause))
            try:
                releasing.take_off("withdrawn", readout.sentence, BY_THE_CANARY)
            finally:
                announce_hold(settings, spec)
        elif _may_go_live(Run(releasing.workspace, held.version.run), held, is_tie=not readout.call):
            ended = "" if readout.call else f" Its canary of {spec.release.trial} is over."
            releasing.put_live(Release.of(held.version, "release", BY_THE_CANARY, readout.sentence + ended, was="held"))


def _may_go_live(run: Run, held: Challenger, is_tie: bool) -> bool:
    """A tie is enough only for a model that the gate has vouched for.

    A recipe that was withdrawn or rejected must win its next canary, or it could be tried until it happens to tie.
    """
    plan, since_live = run.brief_plan, Versions(run.workspace).around(held.version.day)
    losers = (Run(run.workspace, version.run).brief_plan for version in since_live if version.outcome in TAKEN_OFF)
    has_lost = any(loser.baseline == plan.baseline and is_same_recipe(loser.spec, plan.spec) for loser in losers)
    return not (held.hold.changes or excluded_since(run) or (is_tie and (has_lost or held.hold.in_doubt)))
