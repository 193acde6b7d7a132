"""What the on-call engineer may do in spite of the gate."""

from collections.abc import Iterator
from contextlib import contextmanager

from freshrank.alerts.live_model import announce
from freshrank.errors import InputError
from freshrank.ledger import Change, Ledger
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.workspace import Workspace
from freshrank_jobs.release.rollout import rollout


def roll_back(settings: Settings, spec: Spec, version: int | None, by: str, reason: str) -> Change:
    meant = Ledger.read(Workspace.of(settings, spec.name)).live
    with _announcing(settings, spec), rollout(settings, spec, urgent=True) as releasing:
        live, fallbacks = releasing.ledger.live, releasing.ledger.fallbacks()
        if live and live != meant and version is None:
            raise InputError(f"Version {live.version} went live just now. Say which version to go back to, with --to.")
        # Asking for what is live confirms it, so that a command that was cut short can be given again.
        choices = [*fallbacks, *([live] if live and version else [])]
        target = next((change for change in choices if version in (None, change.version)), None)
        if target is None:
            known = ", ".join(str(change.version) for change in fallbacks[:10])
            raise InputError(
                f"A rollback goes to a version that was live before and has not been rolled back. "
                f"{spec.name} has {known or 'none'}. `freshrank promote` puts any other live."
            )
        change = Change(action="rollback", version=target.version, day=target.day, run=target.run, by=by, reason=reason)
        releasing.put_live(change)
    return change


def promote(settings: Settings, spec: Spec, version: int, by: str, reason: str) -> Change:
    """The gate is passed over, but not the checks on the servers."""
    with _announcing(settings, spec), rollout(settings, spec) as releasing:
        versions = releasing.ledger.update(releasing.registry)
        ours = next((other for other in versions if other.number == version), None)
        if ours is None:
            raise InputError(f"{spec.name} has no version {version}. `freshrank status` lists those that it has.")
        change = Change(
            action="promote", version=version, day=ours.day, run=ours.run, by=by, reason=reason, was=ours.outcome
        )
        releasing.put_live(change)
    return change


@contextmanager
def _announcing(settings: Settings, spec: Spec) -> Iterator[None]:
    """Also when the change was made but a server has not confirmed it."""
    workspace = Workspace.of(settings, spec.name)
    before = Ledger.read(workspace).live
    try:
        yield
    finally:
        if (live := Ledger.read(workspace).live) and live != before:
            announce(settings, spec, live)
