"""Keeps the loaded versions in step with the config file and the model folders, and counts their requests."""

import ctypes
import gc
import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from threading import Lock
from typing import Literal

from google.protobuf import text_format
from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import UnknownMetricFamily
from prometheus_client.registry import Collector
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig, ModelServerConfig

from freshrank_jobs.server.servable import Servable, ServingError

log = logging.getLogger("freshrank")
# The requests that were still using a version when it was unloaded have ended after this time.
LAST_REQUEST_SECONDS = 0.2


@dataclass(frozen=True)
class Slot:
    state: str
    servable: Servable | None = None
    error: ServingError | None = None


class Manager:
    """Behaves as TensorFlow Serving with `--allow_version_labels_for_unavailable_models` and no load retries.

    One thread polls. It replaces `_configs` and `_slots` whole, so requests read them without a lock.

    A private server answers only the release that started it. It loads the versions that it finds at its start when
    they are first asked for a prediction, which most of them never are.
    """

    def __init__(self, config_file: Path, is_private: bool = False) -> None:
        self._config_file, self._is_private = config_file, is_private
        self._configs: dict[str, ModelConfig] = {}
        self._slots: dict[tuple[str, int], Slot] = {}
        self._wanted: set[tuple[str, int]] = set()
        self._complaint, self._awaited, self._free_at = "", set[str](), math.inf
        self._configs = self._parsed_config()
        # Unlike TensorFlow Serving, which needs a release to correct the paths, this starts in a home that was moved.
        paths = (Path(config.base_path) for config in self._configs.values())
        self._moved_from = {path.parent for path in paths if not path.exists() and self._beside(path).is_dir()}
        self._follow_folders(on_demand=is_private)
        failed = [
            f"{name} version {version}: {slot.error}" for (name, version), slot in self._slots.items() if slot.error
        ]
        if failed:
            raise ServingError(f"{len(failed)} servable(s) did not become available: {'; '.join(failed)}")

    def poll(self) -> None:
        """Apply changes to the config file and the folders. An invalid config is logged, and changes nothing."""
        complaint = ""
        if time.monotonic() >= self._free_at and not self._is_private:
            self._free_at = math.inf
            _free_memory()
        for step in (self._read_config, self._follow_folders):
            try:
                step()
            except ServingError as error:
                complaint += str(error)
        if complaint and complaint != self._complaint:
            log.error("%s", complaint)
        self._complaint = complaint

    def knows(self, name: str) -> bool:
        return name in self._configs

    def status(self, name: str, version: int | None) -> dict[int, Slot]:
        """Return the state of one version, or of every version seen since the start, highest first."""
        slots = {v: slot for (model, v), slot in self._slots.items() if model == name and version in (None, v)}
        if not slots:
            what = "any versions" if version is None else f"version {version}"
            raise ServingError(f"Could not find {what} of model {name}", "NOT_FOUND")
        return dict(sorted(slots.items(), reverse=True))

    def resolve(self, name: str, version: int | None, label: str | None) -> tuple[int, Servable]:
        # The slots are read before the labels, because a rollback moves the label and then unloads its version.
        loaded = {v: slot.servable for (model, v), slot in self._slots.items() if model == name and slot.servable}
        if label is not None:
            config = self._configs.get(name)
            if config is None or label not in config.version_labels:
                raise ServingError(f"Unrecognized servable version label: {label}")
            version = config.version_labels[label]
        if (number := max(loaded, default=-1) if version is None else version) in loaded:
            return number, loaded[number]
        request = f"Latest({name})" if version is None else f"Specific({name}, {version})"
        raise ServingError(f"Servable not found for request: {request}", "NOT_FOUND")

    def _read_config(self) -> None:
        """As in TensorFlow Serving, a new model name holds up every later config until a version of it has loaded."""
        if not self._awaited:
            configs = self._parsed_config()
            self._awaited, self._configs = configs.keys() - self._configs.keys(), configs

    def _parsed_config(self) -> dict[str, ModelConfig]:
        try:
            parsed = _parse(self._config_file.read_text(encoding="utf-8"))
        except (OSError, ValueError, text_format.ParseError) as error:
            raise ServingError(f"Cannot read {self._config_file}: {error}") from None
        if not parsed.HasField("model_config_list"):
            raise ServingError(f"{self._config_file} has no model_config_list")
        configs = {config.name: config for config in parsed.model_config_list.config}
        if len(configs) < len(parsed.model_config_list.config):
            raise ServingError("Illegal to list a model multiple times in config list")
        for config in configs.values():
            self._validate(config)
        return configs

    def _beside(self, base_path: Path) -> Path:
        return self._config_file.parent.absolute() / "models" / base_path.name

    def _folder(self, config: ModelConfig) -> Path:
        path = Path(config.base_path)
        return self._beside(path) if path.parent in self._moved_from else path

    def _validate(self, config: ModelConfig) -> None:
        if config.model_platform != "tensorflow" or not Path(config.base_path).is_absolute():
            raise ServingError(f'Model {config.name} needs an absolute base_path and model_platform "tensorflow"')
        before = self._configs.get(config.name, ModelConfig()).version_labels
        for label, version in config.version_labels.items():
            slot = self._slots.get((config.name, version))
            if before.get(label, version) != version and not (slot and slot.servable):
                raise ServingError(
                    f"Request to assign label to version {version} of model {config.name}, "
                    "which is not currently available for inference",
                    "FAILED_PRECONDITION",
                )

    def _follow_folders(self, on_demand: bool = False) -> None:
        wanted = {
            (config.name, version): folder
            for config in self._configs.values()
            for version, folder in _wanted(config, self._folder(config)).items()
        }
        self._awaited -= {name for name, _ in wanted}
        fresh = [key for key in wanted if key not in self._wanted and not self._slots.get(key, Slot("END")).servable]
        self._wanted = set(wanted)
        for key in sorted(fresh, reverse=True):
            self._slots = self._slots | {key: Slot("LOADING")}
            loaded = (slot.servable for slot in self._slots.values() if slot.servable)
            original = next((servable for servable in loaded if servable.shares_files_with(wanted[key])), None)
            try:
                slot = Slot("AVAILABLE", original or Servable(wanted[key], on_demand))
            except ServingError as error:
                slot = Slot("END", error=error)
            if not self._is_private:
                log.info("%s version %s: %s", *key, slot.error or "loaded")
            self._slots = self._slots | {key: slot}
        # The last good version goes on serving for as long as its successor is not ready.
        for key in sorted(key for key, slot in self._slots.items() if slot.servable and key not in wanted):
            others = [
                other for other, slot in self._slots.items() if slot.servable and other[0] == key[0] and other != key
            ]
            if others or all(name != key[0] for name, _ in wanted):
                self._slots, self._free_at = self._slots | {key: Slot("END")}, time.monotonic() + LAST_REQUEST_SECONDS


@lru_cache(1)
def _parse(config: str) -> ModelServerConfig:
    return text_format.Parse(config, ModelServerConfig())


def _free_memory() -> None:
    """A graph is held by reference cycles, and the C library keeps what it frees unless it is told otherwise."""
    gc.collect()
    with suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


def _wanted(config: ModelConfig, folder: Path) -> dict[int, Path]:
    try:
        children = list(folder.iterdir())
    except OSError:
        raise ServingError(f"Could not find base path {config.base_path} for {config.name}", "NOT_FOUND") from None
    folders = {}
    for child in children:
        with suppress(ValueError):
            folders[int(child.name)] = child
    policy = config.model_version_policy
    if policy.HasField("specific"):
        return {version: folders[version] for version in policy.specific.versions if version in folders}
    count = len(folders) if policy.HasField("all") else policy.latest.num_versions or 1
    return dict(sorted(folders.items(), reverse=True)[:count])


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
    """Count and time a prediction under TensorFlow Serving's names, so that one dashboard suits both servers."""
    started, known = time.perf_counter(), model if manager.knows(model) else ""  # Made-up names would pile up.
    try:
        yield
    except ServingError as error:
        _COUNT.add(known, error.code)
        raise
    _COUNT.add(known, "OK")
    api = "Predict" if entrypoint == "GRPC" else "predict"
    _LATENCY.labels(known, api, entrypoint).observe(1e6 * (time.perf_counter() - started))


def exposition() -> bytes:
    return generate_latest(_REGISTRY)
