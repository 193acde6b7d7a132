"""Takes every server from one version to another, or leaves them all as they were.

The entry in the ledger is the moment of commitment. A release makes it once the servers have confirmed the label. A
rollback makes it before it moves the label, so that no crash or dead server can bring the bad model back.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial

from filelock import Timeout

from freshrank.errors import FreshrankError
from freshrank.evaluation import Probe
from freshrank.ledger import Change, Ledger
from freshrank.registry import Registry
from freshrank.runs import PROBE
from freshrank.serving_client import STABLE_ROUTE, UNLABELLED_ROUTE, ServingClient
from freshrank.settings import Settings
from freshrank.spec import CANARY, Spec
from freshrank.storage import Document
from freshrank.workspace import Workspace
from freshrank_jobs.local.model_server import model_server
from freshrank_jobs.release import verification
from freshrank_jobs.release.folder import Entry, ServingFolder

POLL_SECONDS = 1


class Pending(Document):
    """Stands while the config is between two settled states."""

    change: Change
    before: Entry

    @property
    def after(self) -> Entry:
        """The one before stays loaded, unless its number is higher: unlabelled requests go to the highest."""
        version, stable = self.change.version, self.before.stable
        return Entry(versions=frozenset({version, min(stable or version, version)}), stable=version)


class Rollout:
    """The registry and the servers are reached only when needed: a rollback cannot wait for MLflow to be imported."""

    def __init__(self, settings: Settings, spec: Spec, start_servers: Callable[[], str]) -> None:
        self._settings, self._spec, self._name, self._start_servers = settings, spec, spec.name, start_servers
        self.ledger = Ledger.read(Workspace.of(settings, spec.name))
        self._pending_file = self.ledger.workspace.releases / "pending.json"

    @cached_property
    def registry(self) -> Registry:
        return Registry(self._settings, self._name)

    def recover(self) -> None:
        """Finish or undo what a process that died had begun."""
        if pending := Pending.read_if_present(self._pending_file):
            if self.ledger.live == pending.change:
                self._settle(pending)
            else:
                self._restore(pending.before)

    def put_live(self, change: Change) -> None:
        before, version = self._folder.entry(self._name), change.version
        loaded = self._folder.holds(self._name, version, change.run) and version in before.versions
        if not (loaded and before.stable == version and self.ledger.live and self.ledger.live.run == change.run):
            pending = Pending(change=change, before=before)
            pending.write(self._pending_file)
            try:
                if not loaded:
                    self._load_verified(change, before)
                self._commit(change, before)
            except BaseException:
                self._restore(before)
                raise
            self._settle(pending)
        self._confirm(version)

    @cached_property
    def _folder(self) -> ServingFolder:
        return ServingFolder(self._settings)

    @cached_property
    def _urls(self) -> str:
        return self._start_servers()

    @cached_property
    def _servers(self) -> list[ServingClient]:
        return ServingClient.each(self._urls, self._name)

    def _load_verified(self, change: Change, before: Entry) -> None:
        version, canaries = change.version, ServingClient.each(self._urls, self._name + CANARY)
        # Asked first, so that nothing is changed while a server is down.
        had_failed = {server: verification.has_failed(server, version) for server in (*canaries, *self._servers)}
        files = self._folder.stage(self._name, version, change.run, partial(self.registry.download, version))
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

    def _give_way(self) -> None:
        """A large model loads for minutes, which a rollback must not wait for."""
        try:
            with self.ledger.workspace.lock("urgent").acquire(timeout=0.05):
                return
        except Timeout:
            raise FreshrankError("This release gave way to a rollback.") from None

    def _commit(self, change: Change, before: Entry) -> None:
        if change.action == "rollback":
            self.ledger = self.ledger.add(change)
            return
        self._folder.configure(self._name, Entry(versions=before.versions | {change.version}, stable=change.version))
        for server in self._servers:
            verification.await_route(server, STABLE_ROUTE, change.version)
        self.ledger = self.ledger.add(change)
        try:
            self.ledger.update(self.registry)
        except BaseException:
            self.ledger = self.ledger.undo_last()
            with suppress(FreshrankError):
                self.ledger.update(self.registry)
            raise

    def _settle(self, pending: Pending) -> None:
        self._folder.configure(self._name, pending.after)
        self._pending_file.unlink()

    def _restore(self, before: Entry) -> None:
        changed = self._folder.entry(self._name) != before
        self._folder.configure(self._name, before)
        # A server tries a failed version again only if one of its polls has found it unwanted.
        time.sleep(2 * POLL_SECONDS)
        # Files that a lagging server's label still points at must stay.
        if not (changed and self._unconfirmed(before.stable)):
            self._folder.prune(self._name, before.versions)
        self._pending_file.unlink()

    def _confirm(self, version: int) -> None:
        problems = self._unconfirmed(version)
        if not problems:
            self._folder.prune(self._name, self._folder.entry(self._name).versions)
        try:
            self.ledger.update(self.registry)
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
def rollout(settings: Settings, spec: Spec, urgent: bool = False) -> Iterator[Rollout]:
    """One at a time for each pipeline. An urgent one ends any other that is waiting for a model to load."""
    workspace = Workspace.of(settings, spec.name)
    with ExitStack() as stack:
        with workspace.lock("urgent") if urgent else nullcontext():
            stack.enter_context(workspace.lock("release"))
        begun = Rollout(settings, spec, lambda: stack.enter_context(model_server(settings)))
        begun.recover()
        yield begun
