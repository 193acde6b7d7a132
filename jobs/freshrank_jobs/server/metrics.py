"""Counts and times predictions under TensorFlow Serving's names, so that one dashboard suits both servers."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Literal

from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import UnknownMetricFamily
from prometheus_client.registry import Collector

from freshrank_jobs.server.errors import ServingError
from freshrank_jobs.server.manager import Manager


class _RequestCount(Collector):
    """The library's own counter would add `_total` to the name."""

    def __init__(self) -> None:
        self._counts, self._lock = Counter[tuple[str, str]](), Lock()

    def add(self, model: str, status: str) -> None:
        with self._lock:
            self._counts[model, status] += 1

    def collect(self) -> Iterator[UnknownMetricFamily]:
        family = UnknownMetricFamily(":tensorflow:serving:request_count", "Requests.", labels=["model_name", "status"])
        with self._lock:
            for labels, count in self._counts.items():
                family.add_metric(labels, count)
        yield family


_REGISTRY, _COUNT = CollectorRegistry(), _RequestCount()
_REGISTRY.register(_COUNT)
_LATENCY = Histogram(
    ":tensorflow:serving:request_latency",
    "Microseconds.",
    ["model_name", "API", "entrypoint"],
    buckets=[10 * 1.8**power for power in range(33)],
    registry=_REGISTRY,
)


@contextmanager
def measured(manager: Manager, model: str, entrypoint: Literal["REST", "GRPC"]) -> Iterator[None]:
    started, known = time.perf_counter(), model if manager.knows(model) else ""  # Made-up names would pile up.
    try:
        yield
    except ServingError as error:
        _COUNT.add(known, error.code)
        raise
    _COUNT.add(known, "OK")
    _LATENCY.labels(known, "Predict" if entrypoint == "GRPC" else "predict", entrypoint).observe(
        1e6 * (time.perf_counter() - started)
    )


def exposition() -> bytes:
    return generate_latest(_REGISTRY)
