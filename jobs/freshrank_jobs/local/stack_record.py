"""Records what `freshrank up` has started, so that other commands can find it."""

from pathlib import Path

from freshrank.settings import Settings
from freshrank.storage.documents import Document, Json, Value
from freshrank_jobs.local.processes import Service
from freshrank_jobs.release.servers import LOOPBACK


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
    processes: list[Service] = []  # supervisord; release 0.1 started each service itself
    control_folder: Path | None = None  # holds supervisord's config and socket

    @classmethod
    def upgrade(cls, content: Json) -> Json:
        return content | {"services": list(content["services"]), "processes": list(content["services"].values())}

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
