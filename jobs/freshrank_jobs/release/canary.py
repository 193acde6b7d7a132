"""Promotes or withdraws the challenger on the evidence of real clicks."""

from datetime import timedelta

from freshrank.errors import PermanentError
from freshrank.evaluation.readout import Readout
from freshrank.lifecycle.versions import BY_THE_CANARY, Release
from freshrank.operations.alerts.incidents import Incidents
from freshrank.operations.alerts.live_model import announce_hold
from freshrank.operations.alerts.messages import Alert
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.holds import challenger_of
from freshrank.state.quarantine import excluded_since
from freshrank.state.runs import Run
from freshrank_jobs.release.folder import ServingFolder
from freshrank_jobs.release.overrides import announcing
from freshrank_jobs.release.rollout import rollout


def decide_on_challenger(settings: Settings, spec: Spec, day: Period, readout: Readout) -> None:
    """A trial that ends with no clear difference goes to the fresher model, as a tie at the gate does."""
    is_over = readout.looks * timedelta(hours=1 if spec.logs.hourly else 24) >= spec.release.trial_length
    if not (readout.call or is_over):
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
            cause = f"Version {held.number} was withdrawn. {readout.sentence}"
            try:
                releasing.withdraw(readout.sentence)
            finally:
                announce_hold(settings, spec)
                Incidents.of(settings, spec.name).report(Alert(kind="withdrawn", day=day, stage="monitor", cause=cause))
        elif not (held.hold.changes or excluded_since(Run(releasing.workspace, held.version.run))):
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
