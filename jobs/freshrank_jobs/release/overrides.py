"""What a person can decide: a rollback, a promotion, and the approval or rejection of a held version."""

from collections.abc import Iterator
from contextlib import contextmanager

from freshrank.errors import InputError
from freshrank.lifecycle.versions import Release, Version
from freshrank.operations.model_alerts import announce, announce_hold
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.quarantine import require_admitted_days
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run, Versions
from freshrank.state.workspace import open_workspace
from freshrank_jobs.release.rollout import Rollout, catch_up_with_servers, rollout


def roll_back(
    settings: Settings,
    spec: Spec,
    version: int | None,
    by: str,
    reason: str,
    keep_days: bool = False,
    if_live: int | None = None,
) -> Release:
    catch_up_with_servers(settings, spec)
    meant = ReleaseLog(open_workspace(settings, spec.name)).live
    with announcing(settings, spec), rollout(settings, spec, needs_registry=False, urgent=True) as releasing:
        live = releasing.releases.live
        _require_live(live, if_live)
        if live and live != meant and version is None:
            raise InputError(f"Version {live.version} went live just now. Say which version to go back to, with --to.")
        # The live version may be named too, so that a command that was cut short can be given again.
        fallbacks = releasing.releases.rollback_targets()
        target = Versions(releasing.workspace).get(version) if version else next(iter(fallbacks), None)
        if target is None or target.last_release is None or target.outcome == "rolled_back":
            known = ", ".join(str(fallback.number) for fallback in fallbacks)
            raise InputError(
                f"A rollback goes to a version that was live before and has not been rolled back. "
                f"{spec.name} has {known or 'none'}. `freshrank promote` puts any other live."
            )
        _put_live(releasing, release := Release.of(target, "rollback", by, reason, keeps_days=keep_days))
    return release


def promote(settings: Settings, spec: Spec, version: int, by: str, reason: str, if_live: int | None = None) -> Release:
    """Put a version live whatever the gate said. The checks on the servers still apply."""
    with announcing(settings, spec), rollout(settings, spec) as releasing:
        releasing.update_registry()
        _require_live(releasing.releases.live, if_live)
        if (target := Versions(releasing.workspace).get(version)) is None:
            raise InputError(f"{spec.name} has no version {version}. `freshrank status` lists those that it has.")
        _put_live(releasing, release := Release.of(target, "promote", by, reason, was=target.outcome))
    return release


def approve(settings: Settings, spec: Spec, version: int, by: str, reason: str) -> Release:
    """Put the held version live. Approving it once more only confirms that."""
    with announcing(settings, spec), rollout(settings, spec) as releasing:
        release = releasing.releases.live
        if not (release and (release.action, release.version) == ("approve", version)):
            held = _require_held(releasing, version)
            require_admitted_days(Run(releasing.workspace, held.run), "Reject it; the next run makes one without it.")
            release = Release.of(held, "approve", by, reason, was="held")
        releasing.put_live(release)
    return release


def reject(settings: Settings, spec: Spec, version: int, by: str, reason: str) -> None:
    try:
        with rollout(settings, spec, needs_registry=False) as releasing:
            _require_held(releasing, version)
            releasing.take_off("rejected", f"{by} rejected it: {reason}", by)
    finally:
        announce_hold(settings, spec)


def _require_live(live: Release | None, expected: int | None) -> None:
    if expected and not (live and live.version == expected):
        now = f"version {live.version} is, since {live.at:%Y-%m-%d %H:%M} UTC, by {live.by}" if live else "none is"
        raise InputError(
            f"Nothing was changed, because version {expected} is not live any more: {now}. "
            "If you still want the change, ask for it again."
        )


def _put_live(releasing: Rollout, release: Release) -> None:
    """Refuse an override that changes nothing, unless it repeats the last one, which may have been cut short."""
    before = releasing.releases.live
    releasing.put_live(release)
    if before and before == releasing.releases.live and before.action != release.action:
        remedy = " To leave it, name the version to go back to, or none." * (release.action == "rollback")
        raise InputError(f"Nothing was changed, because version {release.version} is live already.{remedy}")


def _require_held(releasing: Rollout, number: int) -> Version:
    held, named = releasing.versions.held(), releasing.versions.get(number)
    if held and held.number == number:
        return held
    instead = f"The one that is held is version {held.number}." if held else "None is held, so nothing has changed."
    if named is None:
        raise InputError(f"There is no version {number}. {instead}")
    raise InputError(f"Version {number} is not held: it is {named.outcome.replace('_', ' ')}. {instead}")


@contextmanager
def announcing(settings: Settings, spec: Spec) -> Iterator[None]:
    """Alert on a change of the live model, even if the block then fails because a server has not confirmed it."""
    workspace = open_workspace(settings, spec.name)
    before = ReleaseLog(workspace).live
    try:
        yield
    finally:
        if (live := ReleaseLog(workspace).live) and live != before:
            announce(settings, spec, live)
