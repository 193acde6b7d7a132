"""Decides whether a version that has passed the gate and the servers' checks goes live, or is held."""

from freshrank.evaluation.gate import Verdict
from freshrank.lifecycle.changes import is_same_recipe
from freshrank.lifecycle.versions import Version
from freshrank.spec.release import ReleasePolicy
from freshrank.state.holds import Hold, challenger_of
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run


def hold_for(
    run: Run, ours: Version, policy: ReleasePolicy, overtaken_by: int | None, changes: list[str]
) -> Hold | None:
    """`overtaken_by` is a version that went live after the gate's comparison, and `changes` are the callers'."""
    approval = f"`freshrank approve SPEC {ours.number} --reason TEXT` puts it live"
    share, has_live = run.brief_plan.spec.release.canary_share, ReleaseLog(run.workspace).live is not None
    if changes:
        why = f"It cannot answer today's requests: callers must {'; '.join(changes)}. After that, {approval}."
    elif policy.mode == "canary" and has_live:
        why = f"It is the challenger for {100 * share:g}% of users, and their clicks will decide."
    elif overtaken_by:
        why = f"Version {overtaken_by} went live while it trained, so the two were not compared. {approval}."
    elif policy.mode == "approve":
        why = f"It waits for approval: {approval}."
    else:
        return None
    return Hold(reason=f"{why} {run.require(Verdict).reason}", changes=changes, trial=_trial(run, ours))


def _trial(run: Run, ours: Version) -> list[int]:
    """A challenger that has only learnt more days than the one it replaces goes on with that one's evidence."""
    earlier = challenger_of(run.workspace)
    if earlier is None:
        return [ours.number]
    theirs, plan = Run(run.workspace, earlier.version.run).brief_plan, run.brief_plan
    goes_on = is_same_recipe(theirs.spec, plan.spec) and theirs.network_code == plan.network_code
    return list(dict.fromkeys([*earlier.hold.trial, ours.number])) if goes_on else [ours.number]
