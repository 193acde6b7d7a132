"""Changes what a pipeline's model servers have loaded and labelled, through their polled config.

Requests without a label go to the highest loaded number. So before a higher version is loaded, a copy of the live one
is loaded under a still higher number. That *shield* stays for as long as a version that is not live would be on top.

A version is never tried out under a model name of its own, because TensorFlow Serving reads no further config until
a new name has loaded, and waits for ever if it cannot see the files.
"""

import logging
import os
import shutil
import statistics
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from tenacity import RetryError, Retrying, retry_if_not_result, stop_after_delay, wait_exponential

from freshrank.clients.serving import CHALLENGER_ROUTE, STABLE_ROUTE, UNLABELLED_ROUTE, ReplicaGoneError, ServingClient
from freshrank.errors import FreshrankError, RefusedError
from freshrank.evaluation.results import PROBE, Probe
from freshrank.lifecycle.versions import copy_number, version_served_as
from freshrank.records.interface import RANK
from freshrank_jobs.release import compatibility
from freshrank_jobs.release.folder import Entry, ServingFolder

log = logging.getLogger("freshrank")
TWO_POLLS_SECONDS = 2
Fill = Callable[[Path], object]
T = TypeVar("T")
# A server has so long to act on a new config, to load a version, and to follow a change that is final.
POLL_SECONDS, LOAD_SECONDS, CONFIRM_SECONDS = 60, 600, 300
# An earlier attempt's error goes on showing until the server next polls.
STALE_ERROR_SECONDS = 20
# The relative part leaves room for a GPU's shorter floats.
ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 1e-5, 1e-3
REQUEST_ROWS, TIMED_REQUESTS = 50, 11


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
        states = self._on_each(lambda server: server.state(number))
        had_failed = [address for address, state in states.items() if state and state.error]
        probe, entry = Probe.read(self._folder.stage(self._name, number, run, fill) / PROBE), self.entry
        base_path = None if entry.versions else self._first_base_path()
        if entry.stable and max(entry.versions) < number and self.has_stable_files:
            self._add(self._staged_shield(entry.stable, number), base_path, ())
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
                await_load(server, number, False, self._meanwhile)
            compare_scores(server, number, probe)
            check_latency(server, number, probe, most_ms)

        self._on_each(verify)

    def caller_changes(self, number: int) -> list[str]:
        """Say what callers of the stable version must change before this loaded one can answer them."""
        if not self.has_stable_files:
            return []
        live, candidate = (self._folder.files(self._name, version) for version in (self.entry.stable or 0, number))
        return compatibility.caller_changes(live, candidate, self._servers[0], number)

    def label(self, **numbers: int) -> None:
        """Move `stable` or `challenger` to a loaded version, and wait until every server has followed."""
        self.configure(self.entry.but(**numbers))
        for label, number in numbers.items():
            self._on_each(partial(self._await_route, f"/labels/{label}", number, POLL_SECONDS))

    def configure(self, entry: Entry) -> None:
        self._folder.configure(self._name, entry)

    def restore(self, before: Entry) -> None:
        tried = self.entry
        self.configure(before)
        # A server tries a failed version again only if one of its polls has found it unwanted.
        time.sleep(TWO_POLLS_SECONDS)
        if (tried.stable, tried.challenger) != (before.stable, before.challenger):
            self.confirm(POLL_SECONDS)  # Files that a lagging server's label still points at must stay.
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
            await_route(server, route, number, seconds, self._meanwhile)

    def _add(self, number: int, base_path: str | None, had_failed: Collection[str]) -> Collection[str]:
        """Return the addresses of the servers that have loaded it."""
        self.configure(self.entry.but(versions=self.entry.versions | {number}, base_path=base_path))
        return self._on_each(lambda server: await_load(server, number, server.address in had_failed, self._meanwhile))

    def _staged_shield(self, stable: int, above: int) -> int:
        number, live = self.number_for_a_copy(version_served_as(stable), above), self._folder.files(self._name, stable)
        run = self._folder.run_of(self._name, stable) or ""
        self._folder.stage(
            self._name, number, run, partial(shutil.copytree, live, copy_function=_link, dirs_exist_ok=True)
        )
        return number

    def _first_base_path(self) -> str | None:
        """Put a new model name under a mount that the servers are known to read, so that it cannot freeze them."""
        others, configured = self._folder.other_pipelines(self._name), self._folder.base_path(self._name)
        for other, path in others.items() if configured not in others.values() else ():
            if all(map(_is_serving, ServingClient.each(self._urls, other))):
                log.warning("The servers are told to read %s, as for %s. Check FRESHRANK_SERVING_MOUNT.", path, other)
                return path
        return None

    def _is_known(self, number: int) -> bool:
        try:
            return all(server.state(number) for server in self._servers)
        except FreshrankError:
            return False


def _link(source: str, target: str) -> None:
    """A version's files never change, so its shield shares them where the file system has hard links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _is_serving(server: ServingClient) -> bool:
    try:
        return server.answering(UNLABELLED_ROUTE) is not None
    except FreshrankError:
        return False


def await_load(server: ServingClient, version: int, had_failed: bool, meanwhile: Callable[[], None]) -> None:
    errors_count_from = time.monotonic() + (STALE_ERROR_SECONDS if had_failed else 0)

    def is_in(*states: str) -> bool:
        meanwhile()
        state = server.state(version)
        if state and state.error and time.monotonic() >= errors_count_from:
            raise FreshrankError(f"The server at {server.address} could not load {_named(version)}: {state.error}.")
        return state is not None and state.state in states

    whose = f"The server at {server.address}"
    _await(lambda: is_in("START", "LOADING", "AVAILABLE"), POLL_SECONDS, f"{whose} did not find {_named(version)}")
    _await(lambda: is_in("AVAILABLE"), LOAD_SECONDS, f"{whose} did not load {_named(version)}")


def await_route(
    server: ServingClient, route: str, version: int | None, seconds: float, meanwhile: Callable[[], None]
) -> None:
    def has_switched() -> bool:
        if server.answering(route) == version:
            return True
        meanwhile()
        return False

    _await(has_switched, seconds, f"The server at {server.address} did not switch to {_named(version or 0)}")


def compare_scores(server: ServingClient, version: int, probe: Probe) -> None:
    # A lookup that misses changes a score only a little, so an export with a snapshot gets no allowance.
    relative = 0 if probe.has_snapshot else RELATIVE_TOLERANCE

    def compare(what: str, served: Mapping[str, list[float]], wanted: Mapping[str, list[float]]) -> None:
        for label, scores in served.items():
            for got, expected in zip(scores, wanted[label], strict=True):
                if not abs(got - expected) <= ABSOLUTE_TOLERANCE + relative * expected:
                    raise RefusedError(
                        f"Train/serve skew: version {version} on {server.address} gives {what} {got:.6f} for "
                        f"{label}, where evaluation gave its record {expected:.6f}."
                    )

    for start in range(0, len(next(iter(probe.scores.values()))), REQUEST_ROWS):
        wanted = {label: scores[start : start + REQUEST_ROWS] for label, scores in probe.scores.items()}
        compare("a raw row", _request(server, version, probe, start), wanted)
    for request in probe.rank:
        served = server.predict(request.inputs, list(request.scores), f"/versions/{version}", RANK)
        compare("a candidate of `rank`", served, request.scores)


def check_latency(server: ServingClient, version: int, probe: Probe, most_ms: float) -> None:
    def timed() -> float:
        started = time.perf_counter()
        _request(server, version, probe, 0)
        return 1000 * (time.perf_counter() - started)

    if (typical := statistics.median(timed() for _ in range(TIMED_REQUESTS))) > most_ms:
        raise FreshrankError(
            f"Version {version} on {server.address} takes {typical:.3g} ms for {REQUEST_ROWS} rows, "
            f"and gate.max_latency_ms allows {most_ms:g}."
        )


def _named(number: int) -> str:
    version = version_served_as(number)
    return f"version {version}" if version == number else f"a copy of version {version} (as {number})"


def _request(server: ServingClient, version: int, probe: Probe, start: int) -> dict[str, list[float]]:
    columns = {name: values[start : start + REQUEST_ROWS] for name, values in probe.inputs.items()}
    return server.predict(columns, list(probe.scores), f"/versions/{version}")


def _await(condition: Callable[[], bool], seconds: float, failure: str) -> None:
    pause = wait_exponential(0.01, max=0.1, exp_base=1.3)
    try:
        Retrying(stop=stop_after_delay(seconds), wait=pause, retry=retry_if_not_result(bool))(condition)
    except RetryError:
        raise FreshrankError(
            f"{failure} in {seconds} s. Check that it polls models.config in FRESHRANK_SERVING_FOLDER and the models' "
            "folders every second, and sees that folder at FRESHRANK_SERVING_MOUNT."
        ) from None
