"""Takes every server from one version to another, or leaves them all as they were.

The entry in the release log is the moment of commitment. A release makes it once the servers and MLflow's alias have
moved. A rollback makes it before it moves the label, so that no crash or dead server can bring the bad model back.
"""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path

from freshrank.clients.registry import Registry
from freshrank.clients.serving import STABLE_ROUTE, UNLABELLED_ROUTE, ServingClient
from freshrank.errors import FreshrankError, InputError, PermanentError
from freshrank.evaluation.results import PROBE, Probe
from freshrank.lifecycle.versions import Release, refresh_number, version_served_as
from freshrank.settings import Settings
from freshrank.spec import CANARY, Spec
from freshrank.state.opening import open_workspace
from freshrank.state.releases import RELEASE_LEASE, ReleaseLog
from freshrank.state.runs import Run
from freshrank.state.snapshots import LIVE, Refresh
from freshrank.state.versions import Versions
from freshrank.storage.documents import Document
from freshrank_jobs.release import verification
from freshrank_jobs.release.folder import Entry, ServingFolder
from freshrank_jobs.release.mirror import mirror_state, move_alias, unknown_version
from freshrank_jobs.release.recovery import COPIED_RELEASES, catch_up, missed_releases
from freshrank_jobs.release.servers import model_server

POLL_SECONDS = 1
# A rollback holds this lease while it waits for its turn, and a release that sees it gives way.
URGENT_LEASE = "urgent"
_PENDING = "pending"


class Pending(Document):
    """It is stored for as long as the servers' config is between two settled states."""

    KIND = "pending_release"

    change: Release | None  # None for a refresh, which is undone if its process dies
    before: Entry

    @property
    def after(self) -> Entry:
        """The version before stays loaded, unless its number is higher: unlabelled requests go to the highest."""
        assert self.change
        version, stable = self.change.version, self.before.live_version
        return Entry(versions=frozenset({version, min(stable or version, version)}), stable=version)


class Rollout:
    """Get one from `rollout`. MLflow and the servers are reached only when needed, since a rollback cannot wait."""

    def __init__(self, settings: Settings, spec: Spec, start_servers: Callable[[], str]) -> None:
        self._settings, self._spec, self._name, self._start_servers = settings, spec, spec.name, start_servers
        self.workspace = open_workspace(settings, spec.name)
        self.releases = ReleaseLog(self.workspace)

    @cached_property
    def registry(self) -> Registry:
        return Registry(self._settings, self._name)

    def update_registry(self) -> None:
        mirror_state(self.workspace, self.registry)

    def recover(self) -> None:
        """Catch up after a restore, and finish or undo a release whose process died."""
        if not ServingFolder.exists(self._settings):
            return
        pending, live = self.workspace.documents.get(Pending, _PENDING), self.releases.live
        if missed := missed_releases(self._settings, self.workspace, pending is not None):
            with self.workspace.transaction():
                catch_up(self.workspace, missed)
                self.workspace.documents.delete(Pending, _PENDING)
        elif pending and pending.change and live == pending.change:
            self._settle(pending)
        elif pending:
            self._restore(pending.before)
        elif not live and (stable := self._folder.entry(self._name).live_version):
            raise unknown_version(self.workspace, stable)

    def put_live(self, release: Release) -> None:
        before, version, live = self._folder.entry(self._name), release.version, self.releases.live
        loaded = self._folder.holds(self._name, version, release.run) and version in before.versions
        if self._folder.has_moved(self._name):
            self._folder.configure(self._name, before)
        if loaded and before.live_version == version and live and live.run == release.run:
            version = before.stable or version
        else:
            pending = Pending(change=release, before=before)
            self.workspace.documents.put(_PENDING, pending)
            try:
                if not loaded:
                    self._load_verified(version, release.run, partial(self._fetch, release), before)
                self._commit(release, before)
            except BaseException:
                if self.releases.live != release:
                    self._restore(before)
                raise
            self._settle(pending)
        self._confirm(version)

    def put_refreshed(self, refresh: Refresh, export: Path) -> None:
        """Serve this export in place of the live version's own, which stays loaded for a rollback to return to."""
        before, live = self._folder.entry(self._name), self.releases.live
        if not live or before.live_version != live.version or self._folder.has_moved(self._name):
            raise PermanentError(
                f"{self._folder.config_file} does not serve the live model. Check FRESHRANK_SERVING_FOLDER and "
                "FRESHRANK_SERVING_MOUNT; `freshrank promote` of the live version serves it from there."
            )
        number = max(refresh_number(live.version, time.time()), max(before.versions) + 1)
        self.workspace.documents.put(_PENDING, Pending(change=None, before=before))
        try:
            self._load_verified(number, live.run, partial(shutil.copytree, export, dirs_exist_ok=True), before)
            self._switch(number, before)
        except BaseException:
            self._restore(before)
            raise
        with self.workspace.transaction():
            self.workspace.documents.put(LIVE, refresh)
            self.workspace.documents.delete(Pending, _PENDING)
        kept = {each for each in before.versions if each == version_served_as(each)} | {number}
        self._folder.configure(self._name, Entry(versions=frozenset(kept), stable=number))
        if not self._unconfirmed(number):
            self._folder.prune(self._name, kept)

    @cached_property
    def _folder(self) -> ServingFolder:
        return ServingFolder(self._settings, self.workspace.transaction)

    @cached_property
    def _urls(self) -> str:
        return self._start_servers()

    @cached_property
    def _servers(self) -> list[ServingClient]:
        return ServingClient.each(self._urls, self._name)

    def _load_verified(self, version: int, run: str, fill: Callable[[Path], object], before: Entry) -> None:
        canaries = ServingClient.each(self._urls, self._name + CANARY)
        # Every server is asked first, so that nothing is changed while one is down.
        had_failed = {server: verification.has_failed(server, version) for server in (*canaries, *self._servers)}
        files = self._folder.stage(self._name, version, run, fill)
        probe = Probe.read(files / PROBE)
        self._folder.configure(self._name, before, canary=version)
        for server in canaries:
            verification.await_load(server, version, had_failed[server], self._give_way)
            verification.compare_scores(server, version, probe)
            verification.check_latency(server, version, probe, self._spec.gate.max_latency_ms)
        self._folder.configure(self._name, Entry(versions=before.versions | {version}, stable=before.stable))
        for server in self._servers:
            verification.await_load(server, version, had_failed[server], self._give_way)
            verification.compare_scores(server, version, probe)

    def _fetch(self, release: Release, folder: Path) -> None:
        """Copy the model from the run's own export, or from MLflow once retention has removed that."""
        run, version = Run(self.workspace, release.run), Versions(self.workspace).get(release.version)
        if run.export.exists() and (probe := run.get(Probe)):
            run.export.copy_to(folder)
            probe.write(folder / PROBE)
        elif version and version.model == "removed":
            raise InputError(
                f"Retention has removed the files of version {version.number}. Pick a newer one. "
                "FRESHRANK_ROLLBACK_VERSIONS, or an alias in MLflow, keeps more of them in future."
            )
        else:
            self.registry.download(release.version, folder)

    def _give_way(self) -> None:
        """Stop if a rollback is waiting, because a large model takes minutes to load."""
        if self.workspace.is_leased(URGENT_LEASE):
            raise FreshrankError("This release gave way to a rollback.")

    def _commit(self, release: Release, before: Entry) -> None:
        if release.action == "rollback":
            self.releases.add(release)
            return
        self._switch(release.version, before)
        try:
            move_alias(self.workspace, self.registry, release.version)
            self.releases.add(release)
        except BaseException:
            with suppress(FreshrankError):
                self.update_registry()
            raise

    def _switch(self, number: int, before: Entry) -> None:
        self._folder.configure(self._name, Entry(versions=before.versions | {number}, stable=number))
        for server in self._servers:
            verification.await_route(server, STABLE_ROUTE, number)

    def _settle(self, pending: Pending) -> None:
        self._folder.configure(self._name, pending.after)
        self._folder.keep_release_copies(self._name, self.releases.newest(COPIED_RELEASES))
        self.workspace.documents.delete(Pending, _PENDING)

    def _restore(self, before: Entry) -> None:
        changed = self._folder.entry(self._name) != before
        self._folder.configure(self._name, before)
        # A server tries a failed version again only if one of its polls has found it unwanted.
        time.sleep(2 * POLL_SECONDS)
        # Files that a lagging server's label still points at must stay.
        if not (changed and self._unconfirmed(before.stable)):
            self._folder.prune(self._name, before.versions)
        self.workspace.documents.delete(Pending, _PENDING)

    def _confirm(self, version: int) -> None:
        problems = self._unconfirmed(version)
        if not problems:
            self._folder.prune(self._name, self._folder.entry(self._name).versions)
        try:
            self.update_registry()
        except FreshrankError as error:
            problems.append(f"{error} The next run or release brings it up to date.")
        if problems:
            raise FreshrankError(
                f"Version {version} is live, but that is not confirmed everywhere. {' '.join(problems)}"
            )

    def _unconfirmed(self, version: int | None) -> list[str]:
        problems = []
        for server in self._servers:
            try:
                for route in (STABLE_ROUTE, UNLABELLED_ROUTE):
                    verification.await_route(server, route, version)
            except FreshrankError as error:
                problems.append(str(error))
        return problems


@contextmanager
def rollout(settings: Settings, spec: Spec, needs_registry: bool = True, urgent: bool = False) -> Iterator[Rollout]:
    """Take the pipeline's turn at changing what is live. An urgent one ends any that waits for a model to load."""
    with ExitStack() as stack:
        begun = Rollout(settings, spec, lambda: stack.enter_context(model_server(settings)))
        if needs_registry:
            begun.registry.has_versions()  # If MLflow hangs, let that be before taking the lease that a rollback needs.
        with begun.workspace.lease(URGENT_LEASE) if urgent else nullcontext():
            stack.enter_context(begun.workspace.lease(RELEASE_LEASE))
        begun.recover()
        yield begun


def reconcile(settings: Settings, spec: Spec) -> None:
    """Mend a release that was killed, and tell MLflow of a rollback that it missed."""
    with rollout(settings, spec) as releasing:
        releasing.update_registry()


def catch_up_with_servers(settings: Settings, spec: Spec) -> None:
    """Add the releases that a restored state lacks. When there are none, this takes no lease and writes nothing."""
    workspace = open_workspace(settings, spec.name)
    is_pending = workspace.documents.has(Pending, _PENDING)
    if ServingFolder.exists(settings) and missed_releases(settings, workspace, is_pending):
        with rollout(settings, spec, needs_registry=False):
            pass
