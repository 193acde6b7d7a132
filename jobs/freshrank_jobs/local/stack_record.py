"""What `freshrank up` has started, as other commands find it."""

from pathlib import Path

from freshrank.settings import Settings
from freshrank.storage import Document, Value
from freshrank_jobs.local.processes import Service

LOOPBACK = "127.0.0.1"


class Ports(Value):
    airflow: int
    mlflow: int
    serving: int
    grpc: int


class Stack(Document):
    ports: Ports
    pipelines: Path
    services: dict[str, Service] = {}

    def url(self, service: str) -> str:
        return f"http://{LOOPBACK}:{getattr(self.ports, service)}"

    def fill_in(self, settings: Settings) -> Settings:
        """Its addresses, where the settings have none."""
        mlflow = self.url("mlflow") if "mlflow" in self.services else None
        found = {
            "airflow_url": settings.airflow_url or self.url("airflow"),
            "mlflow_url": settings.mlflow_url or mlflow,
        }
        return settings.model_copy(update=found)

    @property
    def stopped(self) -> list[str]:
        return [name for name, service in self.services.items() if not service.is_running]


def recorded_stack(settings: Settings) -> Stack | None:
    """The one that `up` started and `down` has not stopped. It may have crashed."""
    return Stack.read_if_present(record_file(settings))


def record_file(settings: Settings) -> Path:
    return settings.home / "stack.json"
