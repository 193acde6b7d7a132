"""The commands by which a person changes what is live or what is learnt: `rollback`, `promote`, `exclude` and so on."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC
from typing import Literal

from freshrank.errors import FreshrankError, InputError, error_summary
from freshrank.lifecycle.plan import Plan
from freshrank.lifecycle.quarantine import Decision, in_force
from freshrank.periods import periods_between
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.startup import hide_gpus, output_to
from freshrank.state.quarantine import Quarantine
from freshrank.state.releases import ReleaseLog, live_snapshot, served_since_live_version
from freshrank.state.runs import Run
from freshrank.state.workspace import open_workspace
from freshrank_jobs.cli.console import results


@contextmanager
def renewing_features(settings: Settings, spec: Spec) -> Iterator[None]:
    """Follow the block's override with the newest snapshot, also if MLflow or a server has not confirmed it."""
    releases = ReleaseLog(open_workspace(settings, spec.name))
    before = releases.live
    try:
        yield
    except FreshrankError:
        if (live := releases.live) != before and live and live.is_override:
            _renew(settings, spec)
        raise
    _renew(settings, spec)


def _renew(settings: Settings, spec: Spec) -> None:
    if (served := live_snapshot(workspace := open_workspace(settings, spec.name))) is None:
        return
    from freshrank_jobs.stages.refresh import renew

    hide_gpus()
    try:
        with output_to(settings.log_file("refresh")):
            renew(settings, spec, served_since_live_version(workspace))
        served = live_snapshot(workspace) or served
    except Exception as error:  # The label has moved, and no failure here may look as if it had not.
        results.print(f"It stays live, but newer features could not be served: {error_summary(error)}")
        results.print("`freshrank refresh` tries again.")
    results.print(f"It has the features as of {served.cutoff.astimezone(UTC):%Y-%m-%d %H:%M} UTC.")


def decide(
    settings: Settings, spec: Spec, action: Literal["exclude", "readmit"], span: tuple[str, str], by: str, reason: str
) -> None:
    workspace, days = open_workspace(settings, spec.name), periods_between(*span, spec.logs.hourly)
    quarantine = Quarantine(workspace)
    if action == "readmit":
        quarantine.record_pending(days)
        excluded = in_force(quarantine.decisions(), {})
        if not (days := [day for day in days if day in excluded]):
            raise InputError(f"Nothing from {span[0]} to {span[1]} is excluded. `freshrank status` lists what is.")
    with workspace.transaction():
        for day in days:
            quarantine.record(Decision(day=day, action=action, reason=reason, by=by))
    if action == "readmit":
        results.print(f"Readmitted {', '.join(days)}. Run a refused day again, or the next run learns it.")
        return
    results.print(f"Excluded {', '.join(days)}.")
    live = ReleaseLog(workspace).live
    if live and (run := Run(workspace, live.run)).has(Plan) and not run.plan.coverage.learnt.keys().isdisjoint(days):
        results.print("The live model has learnt some of that already. The next run unlearns it.")


def show_suspects(settings: Settings, spec: Spec) -> None:
    if days := sorted({due.day for due in Quarantine(open_workspace(settings, spec.name)).pending()}):
        results.print(f"Later runs leave out {', '.join(days)}. If the data was not to blame, use `freshrank readmit`.")
