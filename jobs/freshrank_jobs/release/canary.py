"""Promotes or withdraws the challenger on the evidence of real clicks."""

import math
from datetime import timedelta

from freshrank.errors import PermanentError
from freshrank.evaluation.readout import Readout
from freshrank.lifecycle.changes import is_same_recipe
from freshrank.lifecycle.versions import BY_THE_CANARY, Release
from freshrank.operations.alerts.incidents import Incidents
from freshrank.operations.alerts.live_model import announce_hold
from freshrank.operations.alerts.messages import Alert
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.holds import Challenger, challenger_of
from freshrank.state.quarantine import excluded_since
from freshrank.state.runs import Run
from freshrank.state.versions import Versions
from freshrank_jobs.release.folder import ServingFolder
from freshrank_jobs.release.overrides import announcing
from freshrank_jobs.release.rollout import rollout


def decide_on_challenger(settings: Settings, spec: Spec, day: Period, readout: Readout) -> None:
    """A trial that ends with no clear difference goes to the fresher model, as a tie at the gate does."""
    is_over = readout.looks * timedelta(hours=1 if spec.logs.hourly else 24) >= spec.release.trial_length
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
                releasing.withdraw(readout.sentence, BY_THE_CANARY)
            finally:
                announce_hold(settings, spec)
        elif _may_go_live(Run(releasing.workspace, held.version.run), held, is_tie=not readout.call):
            ours, ended = held.version, "" if readout.call else f" Its trial of {spec.release.trial} is over."
            releasing.put_live(
                Release(
                    action="release",
                    version=ours.number,
                    day=ours.day,
                    run=ours.run,
                    by=BY_THE_CANARY,
                    reason=readout.sentence + ended,
                    was="held",
                )
            )


def _may_go_live(run: Run, held: Challenger, is_tie: bool) -> bool:
    """A tie is enough only for a model that the gate has vouched for.

    A recipe that has been withdrawn must win its next trial too, or it could be tried until it happens to tie.
    """
    plan, since_live = run.brief_plan, Versions(run.workspace).around(held.version.day)
    withdrawn = (Run(run.workspace, each.run).brief_plan for each in since_live if each.outcome == "withdrawn")
    has_lost = any(each.baseline == plan.baseline and is_same_recipe(each.spec, plan.spec) for each in withdrawn)
    return not (held.hold.changes or excluded_since(run) or (is_tie and (has_lost or held.hold.in_doubt)))
