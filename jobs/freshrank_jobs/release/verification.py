"""Checks that a model server has loaded a version, scores it correctly and answers in time."""

import statistics
import time
from collections.abc import Callable, Mapping

from tenacity import RetryError, Retrying, retry_if_not_result, stop_after_delay, wait_fixed

from freshrank.clients.serving import ServingClient
from freshrank.errors import FreshrankError, RefusedError
from freshrank.evaluation.results import Probe
from freshrank.lifecycle.versions import version_served_as
from freshrank.records.signatures import RANK

# A server has so long to act on a new config, to load a version, and to follow a change that is final.
POLL_SECONDS, LOAD_SECONDS, CONFIRM_SECONDS = 60, 600, 300
# An earlier attempt's error goes on showing until the server next polls.
STALE_ERROR_SECONDS = 20
# The relative part leaves room for a GPU's shorter floats.
ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 1e-5, 1e-3
REQUEST_ROWS, TIMED_REQUESTS = 50, 11


def has_failed(server: ServingClient, version: int) -> bool:
    state = server.state(version)
    return bool(state and state.error)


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
    try:
        Retrying(stop=stop_after_delay(seconds), wait=wait_fixed(0.1), retry=retry_if_not_result(bool))(condition)
    except RetryError:
        raise FreshrankError(
            f"{failure} in {seconds} s. Check that it polls models.config in FRESHRANK_SERVING_FOLDER and the models' "
            "folders every second, and sees that folder at FRESHRANK_SERVING_MOUNT."
        ) from None
