"""Takes every server from one version to another, or leaves them all as they were.

The entry in the release log is the moment of commitment. A release makes it once the servers and MLflow's alias have
moved. A rollback makes it before it moves the label, so that no crash or dead server can bring the bad model back.
A hold is committed like a release, and its end like a rollback.
"""

import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import UTC
from functools import cached_property, partial
from pathlib import Path

from freshrank.clients.registry import Registry
from freshrank.errors import FreshrankError, PermanentError
from freshrank.lifecycle.versions import Release, TakenOff, Version, version_served_as
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.journal import Event, EventKind
from freshrank.state.releases import (
    LIVE,
    PENDING,
    RELEASE_LEASE,
    Hold,
    PendingRelease,
    Refresh,
    ReleaseLog,
    Snapshot,
    begin_hold,
    end_hold,
)
from freshrank.state.runs import Run, Versions
from freshrank.state.workspace import open_workspace
from freshrank_jobs.release import fleet
from freshrank_jobs.release.fleet import Fill, Fleet
from freshrank_jobs.release.folder import Entry, ServingFolder, release_server
from freshrank_jobs.release.recovery import (
    COPIED_RELEASES,
    catch_up,
    fetch_export,
    mirror_state,
    missed_releases,
    move_alias,
    unknown_version,
)

log = logging.getLogger("freshrank")

# A rollback holds this lease while it waits for its turn, and a release that sees it gives way.
URGENT_LEASE = "urgent"
# A rollback has this long before it gives way too. Otherwise, of two that come at once, both would report a failure.
URGENT_TURN_SECONDS = 60
# It is given what callers would have to change, and returns the hold if the version is not to go live yet.
Holding = Callable[[list[str]], Hold | None]


class Pending(PendingRelease):
    before: Entry

    @property
    def number(self) -> int:
        """The number under which the servers get the version. A challenger keeps that of its last refresh."""
        assert self.change
        challenger, version = self.before.challenger, self.change.version
        return challenger if challenger and version_served_as(challenger) == version else version


class Rollout:
    """Get one from `rollout`. MLflow and the servers are reached only when needed, since a rollback cannot wait."""

    def __init__(self, settings: Settings, spec: Spec, start_servers: Callable[[], str]) -> None:
        self._settings, self._spec, self._name, self._start_servers = settings, spec, spec.name, start_servers
        self.workspace = open_workspace(settings, spec.name)
        self.releases, self.versions = ReleaseLog(self.workspace), Versions(self.workspace)
        self.gives_way_from = time.monotonic()

    @cached_property
    def registry(self) -> Registry:
        return Registry(self._settings, self._name)

    def update_registry(self) -> None:
        mirror_state(self.workspace, self.registry)

    def recover(self) -> None:
        """Catch up after a restore, and finish or undo a change whose process died."""
        if not ServingFolder.exists(self._settings):
            return
        pending, live = self.workspace.documents.get(Pending, PENDING), self.releases.live
        if missed := missed_releases(self._settings, self.workspace, pending is not None):
            with self.workspace.transaction():
                catch_up(self.workspace, missed)
                self.workspace.documents.delete(Pending, PENDING)
        elif pending and pending.change and live == pending.change:
            self._settle(pending)
        elif pending:
            self._restore(pending.before)
        elif not live and (stable := self._fleet.entry.live_version):
            raise unknown_version(self.workspace, stable)
        entry, held, live = self._fleet.entry, self.versions.held(), self.releases.live
        if held and live and entry.live_version == live.version and entry.held_version != held.number:
            reason = "Its hold had ended on the servers, and the stored state did not say so."
            end_hold(self.workspace, "archived", reason)
        self._tidy()

    def put_live(self, release: Release, holding: Holding | None = None) -> Hold | None:
        """Make the version live. With `holding`, it may become the challenger instead, and the hold is returned."""
        self._fleet.follow_move()
        if holding:
            self._serve_the_live_version()
        before, live, hold = self._fleet.entry, self.releases.live, None
        loaded = self._fleet.has_loaded(release.version, release.run)
        if not (loaded and before.live_version == release.version and live and live.run == release.run):
            with self._undone_on_failure(pending := Pending(change=release, before=before)):
                if not loaded:
                    self._load(release.version, release.run, self._fetching(release))
                number = pending.number if loaded else release.version
                changes = [] if release.action == "rollback" else self._fleet.caller_changes(number)
                if hold := holding and holding(changes):
                    self._commit_hold(release, number, hold)
                else:
                    self._commit(release, number)
            if hold:
                self._tidy()
            else:
                self._settle(pending)
                if changes:
                    log.warning("Callers of the version before must now %s.", "; ".join(changes))
        self._confirm(f"Version {release.version} is {'held' if hold else 'live'}")
        return hold

    def take_off(self, outcome: TakenOff, reason: str, by: str) -> None:
        """Take the challenger off the servers. As with a rollback, the state comes first."""
        with self.workspace.transaction():
            if held := self.versions.held():
                title = f"Version {held.number} was {outcome}"
                kind: EventKind = "rejection" if outcome == "rejected" else "withdrawal"
                Event(kind=kind, title=title, detail=reason, by=by).record(self.workspace)
            end_hold(self.workspace, outcome, reason)
        self._tidy()
        self._confirm(f"The challenger is {outcome}")

    def put_refreshed(self, version: Version, snapshot: Snapshot, export: Path) -> None:
        """Serve this export in place of the live version's or the challenger's own, which stays loaded."""
        before, is_held = self._fleet.entry, version.outcome == "held"
        if (before.held_version if is_held else before.live_version) != version.number:
            raise PermanentError(
                f"{self._folder.config_file} does not serve version {version.number}. Check FRESHRANK_SERVING_FOLDER; "
                "running that version's day again serves it from there."
            )
        number = self._fleet.number_for_a_copy(version.number)
        with self._undone_on_failure(Pending(change=None, before=before)):
            self._load(number, version.run, partial(shutil.copytree, export, dirs_exist_ok=True))
            self._fleet.label(**{"challenger" if is_held else "stable": number})
            with self.workspace.transaction():
                refresh = Refresh(release=max(self.releases.newest(1), default=0), snapshot=snapshot)
                self.workspace.documents.put(version.run if is_held else LIVE, refresh)
                detail = f"Its features are as of {snapshot.cutoff.astimezone(UTC):%Y-%m-%d %H:%M} UTC."
                title = f"Version {version.number} was refreshed"
                Event(kind="refresh", title=title, detail=detail).record(self.workspace)
                self.workspace.documents.delete(Pending, PENDING)
        self._tidy()
        self._fleet.confirm(fleet.POLL_SECONDS)

    @cached_property
    def _folder(self) -> ServingFolder:
        return ServingFolder(self._settings, self.workspace.transaction)

    @cached_property
    def _fleet(self) -> Fleet:
        return Fleet(self._folder, self._name, self._start_servers, self._give_way)

    def _serve_the_live_version(self) -> None:
        """Put the live version back into a folder that has lost it. A candidate is tried against it, and beside it."""
        before, live = self._fleet.entry, self.releases.live
        if live is None or (before.live_version == live.version and self._fleet.has_stable_files):
            return
        with self._undone_on_failure(Pending(change=None, before=before)):
            if not self._fleet.has_loaded(live.version, live.run):
                self._load(live.version, live.run, self._fetching(live))
            self._fleet.label(stable=live.version)
            with self.workspace.transaction():
                self.workspace.documents.delete(Refresh, LIVE)
                self.workspace.documents.delete(Pending, PENDING)
        self._tidy()

    def _fetching(self, release: Release) -> Fill:
        return partial(fetch_export, self._settings, self.workspace, release.version, release.run)

    @contextmanager
    def _undone_on_failure(self, pending: Pending) -> Iterator[None]:
        self.workspace.documents.put(PENDING, pending)
        try:
            yield
        except BaseException:
            with self.workspace.transaction():  # If this process has lost its lease, that is the error to show.
                is_committed = pending.change is not None and self.releases.live == pending.change
            if not is_committed and self.workspace.documents.has(Pending, PENDING):
                self._restore(pending.before)
            raise

    def _load(self, number: int, run: str, fill: Fill) -> None:
        self._fleet.load(number, run, fill, self._spec.gate.max_latency_ms)

    def _give_way(self) -> None:
        """Stop if a rollback is waiting, because a large model takes minutes to load."""
        if time.monotonic() >= self.gives_way_from and self.workspace.is_leased(URGENT_LEASE):
            raise FreshrankError("This release gave way to a rollback.")

    def _commit(self, release: Release, number: int) -> None:
        if release.action == "rollback":
            self.releases.add(release)
            return
        self._fleet.label(stable=number)
        try:
            move_alias(self.workspace, self.registry, release.version)
            with self.workspace.transaction():
                self.releases.add(release)
                if number != release.version and (refresh := Run(self.workspace, release.run).get(Refresh)):
                    newest = max(self.releases.newest(1))
                    self.workspace.documents.put(LIVE, Refresh(release=newest, snapshot=refresh.snapshot))
        except BaseException:
            with suppress(FreshrankError):
                self.update_registry()
            raise

    def _commit_hold(self, release: Release, number: int, hold: Hold) -> None:
        self._fleet.label(challenger=number)
        with self.workspace.transaction():
            version = self.versions.get(release.version)
            assert version
            begin_hold(self.workspace, version, hold)
            if number == release.version:
                self.workspace.documents.delete(Refresh, release.run)
            self.workspace.documents.delete(Pending, PENDING)

    def _settle(self, pending: Pending) -> None:
        entry, version = self._fleet.entry, version_served_as(pending.number)
        number = pending.number if entry.stable == pending.number else version
        self._fleet.configure(entry.settled(number, None, pending.before.fallback_of(version)))
        self._folder.keep_release_copies(self._name, self.releases.newest(COPIED_RELEASES))
        self.workspace.documents.delete(Pending, PENDING)

    def _tidy(self) -> None:
        """Unload a challenger whose hold has ended, and each copy that is no longer needed."""
        entry, held = self._fleet.entry, self.versions.held()
        challenger = entry.challenger if held and held.number == entry.held_version else None
        if (settled := entry.settled(entry.stable, challenger, entry.fallback_of(entry.live_version))) != entry:
            self._fleet.configure(settled)

    def _restore(self, before: Entry) -> None:
        self._fleet.restore(before)
        self.workspace.documents.delete(Pending, PENDING)

    def _confirm(self, done: str) -> None:
        problems = self._fleet.confirm(fleet.CONFIRM_SECONDS)
        try:
            self.update_registry()
        except FreshrankError as error:
            problems.append(f"{error} The next run or release brings it up to date.")
        if problems:
            raise FreshrankError(f"{done}, but that is not confirmed everywhere. {' '.join(problems)}")


@contextmanager
def rollout(settings: Settings, spec: Spec, needs_registry: bool = True, urgent: bool = False) -> Iterator[Rollout]:
    """Take the pipeline's turn at changing what is live. An urgent one ends any that waits for a model to load."""
    with ExitStack() as stack:
        begun = Rollout(settings, spec, lambda: stack.enter_context(release_server(settings)))
        if needs_registry:
            begun.registry.has_versions()  # If MLflow hangs, let that be before taking the lease that a rollback needs.
        with begun.workspace.lease(URGENT_LEASE) if urgent else nullcontext():
            stack.enter_context(begun.workspace.lease(RELEASE_LEASE))
        if urgent:
            begun.gives_way_from = time.monotonic() + URGENT_TURN_SECONDS
        begun.recover()
        yield begun


def reconcile(settings: Settings, spec: Spec) -> None:
    """Mend a release that was killed, and tell MLflow of a rollback that it missed."""
    with rollout(settings, spec) as releasing:
        releasing.update_registry()


def catch_up_with_servers(settings: Settings, spec: Spec) -> None:
    """Add the releases that a restored state lacks. When there are none, this takes no lease and writes nothing."""
    workspace = open_workspace(settings, spec.name)
    is_pending = workspace.documents.has(Pending, PENDING)
    if ServingFolder.exists(settings) and missed_releases(settings, workspace, is_pending):
        with rollout(settings, spec, needs_registry=False):
            pass
