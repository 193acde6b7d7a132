"""Starts and stops services that outlive their command, and records them so that other commands can find them."""

import os
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from freshrank.settings import LOOPBACK, Settings
from freshrank.storage.documents import Document, Json, Value

GRACE_SECONDS = 10


class Service(Value):
    """A process, which is found again by its id and its start time."""

    pid: int
    boot: str
    created: float  # seconds after boot, which stay the same when the clock is set

    @classmethod
    def start(cls, command: list[str], environment: Mapping[str, str], log_file: Path) -> Self:
        with log_file.open("ab") as log:
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        return cls(pid=process.pid, boot=_boot(), created=_created(psutil.Process(process.pid)))

    @property
    def is_running(self) -> bool:
        leader = self._holder()
        return bool(leader and self._is_ours(leader) and _alive([leader]))

    def family(self) -> set[psutil.Process]:
        """Return every process in the service's session, orphaned workers included, and their descendants."""
        holder = self._holder()
        if self.boot != _boot() or (holder and not self._is_ours(holder)):
            return set()
        found = set()
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.pid:
                    found |= {process, *process.children(recursive=True)}
        return found

    def _holder(self) -> psutil.Process | None:
        try:
            return psutil.Process(self.pid)
        except psutil.NoSuchProcess:
            return None

    def _is_ours(self, process: psutil.Process) -> bool:
        return self.boot == _boot() and abs(_created(process) - self.created) < 2


def stop(services: Iterable[Service]) -> None:
    services, known = list(services), set[psutil.Process]()
    leaders = {service.pid for service in services}
    for signal in ("terminate", "kill"):
        known = _alive(known.union(*(service.family() for service in services)))
        # A supervisor would start its children again if they ended before it was told to stop.
        for process in sorted(known, key=lambda each: each.pid not in leaders):
            with suppress(psutil.NoSuchProcess):
                getattr(process, signal)()
        for _ in range(5 * GRACE_SECONDS):
            if known := _alive(known):
                psutil.wait_procs(known, 0.2)


def _alive(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.add(process)
    return found


def _created(process: psutil.Process) -> float:
    return float(process.create_time() - psutil.boot_time())


def _boot() -> str:
    linux = Path("/proc/sys/kernel/random/boot_id")
    return linux.read_text().strip() if linux.exists() else ""


class Ports(Value):
    airflow: int
    mlflow: int
    serving: int
    grpc: int


class Stack(Document):
    format: int = 2
    ports: Ports
    pipelines: Path
    services: list[str] = []
    processes: list[Service] = []  # supervisord
    control_folder: Path | None = None  # holds supervisord's config and socket

    @classmethod
    def upgrade(cls, content: Json) -> Json:
        return content | {"services": []}  # It counts as stopped.

    def url(self, service: str) -> str:
        return f"http://{LOOPBACK}:{getattr(self.ports, service)}"

    def fill_in(self, settings: Settings) -> Settings:
        """Return the settings with this stack's addresses in place of those that are not set."""
        mlflow = self.url("mlflow") if "mlflow" in self.services else None
        found = {
            "airflow_url": settings.airflow_url or self.url("airflow"),
            "mlflow_url": settings.mlflow_url or mlflow,
        }
        return settings.model_copy(update=found)

    @property
    def is_running(self) -> bool:
        return bool(self.processes) and all(process.is_running for process in self.processes)


def recorded_stack(settings: Settings) -> Stack | None:
    """Return the stack that `up` started and `down` has not stopped, if any. It may have crashed."""
    return Stack.read_if_present(record_file(settings))


def record_file(settings: Settings) -> Path:
    return settings.home / "stack.json"
