"""Changes what a pipeline's model servers have loaded and labelled, through their polled config.

Requests without a label go to the highest loaded number. So before a higher version is loaded, a copy of the live one
is loaded under a still higher number. That *shield* stays for as long as a version that is not live would be on top.

A version is never tried out under a model name of its own, because TensorFlow Serving reads no further config until
a new name has loaded, and waits for ever if it cannot see the files.
"""

import logging
import shutil
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from freshrank.clients.serving import CHALLENGER_ROUTE, STABLE_ROUTE, UNLABELLED_ROUTE, ReplicaGoneError, ServingClient
from freshrank.errors import FreshrankError
from freshrank.evaluation.results import PROBE, Probe
from freshrank.lifecycle.versions import copy_number, version_served_as
from freshrank_jobs.release import compatibility, verification
from freshrank_jobs.release.folder import Entry, ServingFolder

log = logging.getLogger("freshrank")

TWO_POLLS_SECONDS = 2
Fill = Callable[[Path], object]
T = TypeVar("T")


class Fleet:
    """The servers are reached only when needed. `meanwhile` is called during each wait, and can end it by raising."""

    def __init__(
        self, folder: ServingFolder, name: str, start_servers: Callable[[], str], meanwhile: Callable[[], None]
    ) -> None:
        self._folder, self._name, self._start_servers, self._meanwhile = folder, name, start_servers, meanwhile

    @property
    def entry(self) -> Entry:
        return self._folder.entry(self._name)

    @property
    def has_stable_files(self) -> bool:
        stable = self.entry.stable
        return stable is not None and self._folder.files(self._name, stable).exists()

    def has_loaded(self, version: int, run: str) -> bool:
        return self._folder.holds(self._name, version, run) and version in self.entry.versions

    def number_for_a_copy(self, version: int, above: int = 0) -> int:
        return copy_number(version, time.time(), max(above, *self.entry.versions))

    def follow_move(self) -> None:
        """Write today's path if no server serves from the old one. Otherwise it takes a load to prove the new one."""
        if (entry := self.entry).base_path and not any(map(_is_serving, self._servers)):
            self.configure(entry.but(base_path=None))

    def load(self, number: int, run: str, fill: Fill, most_ms: float) -> None:
        """Have every server load and verify a version, which gets no request until a label is moved to it."""
        # Every server is asked first, so that nothing is changed while one is down.
        had_failed = self._on_each(lambda server: verification.has_failed(server, number))
        probe, entry = Probe.read(self._folder.stage(self._name, number, run, fill) / PROBE), self.entry
        base_path = None if entry.versions else self._first_base_path()
        if entry.stable and max(entry.versions) < number and self.has_stable_files:
            self._add(self._staged_shield(entry.stable, number), base_path, {})
        try:
            loaded = self._add(number, base_path, had_failed)
        except FreshrankError as error:
            if entry.versions or self._is_known(number):
                raise
            raise FreshrankError(
                f"{error} A server that cannot see a new model's folder reads no config again, so then restart it."
            ) from None

        def verify(server: ServingClient) -> None:
            if server.address not in loaded:
                verification.await_load(server, number, False, self._meanwhile)
            verification.compare_scores(server, number, probe)
            verification.check_latency(server, number, probe, most_ms)

        self._on_each(verify)

    def caller_changes(self, number: int) -> list[str]:
        """Say what callers of the stable version must change before this loaded one can answer them."""
        if not self.has_stable_files:
            return []
        live, candidate = (self._folder.files(self._name, each) for each in (self.entry.stable or 0, number))
        return compatibility.caller_changes(live, candidate, self._servers[0], number)

    def label(self, **numbers: int) -> None:
        """Move `stable` or `challenger` to a loaded version, and wait until every server has followed."""
        self.configure(self.entry.but(**numbers))
        for label, number in numbers.items():
            self._on_each(partial(self._await_route, f"/labels/{label}", number, verification.POLL_SECONDS))

    def configure(self, entry: Entry) -> None:
        self._folder.configure(self._name, entry)

    def restore(self, before: Entry) -> None:
        tried = self.entry
        self.configure(before)
        # A server tries a failed version again only if one of its polls has found it unwanted.
        time.sleep(TWO_POLLS_SECONDS)
        if (tried.stable, tried.challenger) != (before.stable, before.challenger):
            self.confirm(verification.POLL_SECONDS)  # Files that a lagging server's label still points at must stay.
        # A server that is late to read of a new model would wait for ever for files that have gone.
        elif before.versions or all(map(self._is_known, tried.versions)):
            self._folder.prune(self._name, before.versions)

    def confirm(self, seconds: float) -> list[str]:
        """Wait for the servers to follow the config, and then delete what it does not name. Return what is amiss."""
        entry = self.entry
        routes = {
            STABLE_ROUTE: entry.stable,
            CHALLENGER_ROUTE: entry.challenger,
            UNLABELLED_ROUTE: max(entry.versions, default=None),
        }

        def problem_of(server: ServingClient) -> str | None:
            try:
                for route, number in routes.items():
                    if number or route != CHALLENGER_ROUTE:
                        self._await_route(route, number, seconds, server)
            except FreshrankError as error:
                return str(error)
            return None

        problems = [problem for problem in self._on_each(problem_of).values() if problem]
        if not problems:
            self._folder.prune(self._name, entry.versions)
        return problems

    @cached_property
    def _urls(self) -> str:
        return self._start_servers()

    @property
    def _servers(self) -> list[ServingClient]:
        return ServingClient.each(self._urls, self._name)

    def _on_each(self, work: Callable[[ServingClient], T]) -> dict[str, T]:
        """Work on every server, also on replicas that come meanwhile. Return the results by address."""
        results: dict[str, T] = {}
        while unseen := [server for server in self._servers if server.address not in results]:
            results |= {server.address: work(server) for server in unseen}
        return results

    def _await_route(self, route: str, number: int | None, seconds: float, server: ServingClient) -> None:
        # While a version is loaded and tried, it may be what made a replica go. By now it is known to be sound.
        with suppress(ReplicaGoneError):
            verification.await_route(server, route, number, seconds, self._meanwhile)

    def _add(self, number: int, base_path: str | None, had_failed: Mapping[str, bool]) -> Collection[str]:
        """Return the addresses of the servers that have loaded it."""
        self.configure(self.entry.but(versions=self.entry.versions | {number}, base_path=base_path))
        return self._on_each(
            lambda server: verification.await_load(
                server, number, bool(had_failed.get(server.address)), self._meanwhile
            )
        )

    def _staged_shield(self, stable: int, above: int) -> int:
        number, live = self.number_for_a_copy(version_served_as(stable), above), self._folder.files(self._name, stable)
        run = self._folder.run_of(self._name, stable) or ""
        self._folder.stage(self._name, number, run, partial(shutil.copytree, live, dirs_exist_ok=True))
        return number

    def _first_base_path(self) -> str | None:
        """Put a new model name under a mount that the servers are known to read, so that it cannot freeze them."""
        others, ours = self._folder.other_pipelines(self._name), self._folder.base_path(self._name)
        for other, path in others.items() if ours not in others.values() else ():
            if all(map(_is_serving, ServingClient.each(self._urls, other))):
                log.warning("The servers are told to read %s, as for %s. Check FRESHRANK_SERVING_MOUNT.", path, other)
                return path
        return None

    def _is_known(self, number: int) -> bool:
        try:
            return all(server.state(number) for server in self._servers)
        except FreshrankError:
            return False


def _is_serving(server: ServingClient) -> bool:
    try:
        return server.answering(UNLABELLED_ROUTE) is not None
    except FreshrankError:
        return False
