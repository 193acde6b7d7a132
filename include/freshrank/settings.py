"""The settings say where things run. They come from FRESHRANK_* environment variables, never from a spec."""

import re
from pathlib import Path
from typing import Any

from pydantic import ByteSize, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from freshrank.errors import InputError
from freshrank.storage.location import Remote

CACHE_BYTES = 2 << 30
GPU_POOL = "gpu"
LOOPBACK = "127.0.0.1"


def shipped(folder: str) -> Path:
    """Locate `dags`, `include/pipelines` or `docs`, which a wheel and a checkout keep in different places."""
    above = Path(__file__).resolve().parents[1]
    in_wheel = above / "freshrank_shipped" / folder
    return in_wheel if in_wheel.is_dir() else above.parent / folder


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FRESHRANK_", env_ignore_empty=True, frozen=True)

    home: Path = Path("~/.freshrank")
    storage: Path = Field(default_factory=lambda given: given["home"] / "storage")
    database_url: SecretStr | None = None
    bulk_storage: str | None = None
    pipelines: Path = Field(default_factory=lambda given: given["home"] / "pipelines")
    mlflow_uri: str | None = None
    pods: str | None = None
    kubernetes_conn_id: str = "kubernetes_default"
    spark_conn_id: str = "freshrank_spark"
    webhdfs_conn_id: str | None = None
    train_workers: int = Field(1, ge=1, le=64)
    train_hosts: int = Field(1, ge=1, le=1024)
    train_address: str | None = Field(None, pattern=r"^[\w.-]+$")
    train_queue: str = "default"
    train_executor_config: dict[str, Any] = {}
    train_spark_conf: dict[str, str | int | float] = {}
    table_memory: ByteSize = ByteSize(4 << 30)
    cache_size: ByteSize = ByteSize(CACHE_BYTES)
    checkpoint_seconds: float = Field(120, ge=0)
    profile: bool = False
    serving_url: str | None = None
    serving_folder: Path = Field(default_factory=lambda given: given["home"] / "serving")
    serving_mount: str | None = None
    alerts: SecretStr = SecretStr("")
    heartbeat_url: SecretStr | None = None
    airflow_url: str | None = None
    mlflow_url: str | None = None
    retention_days: int = Field(7, ge=1)
    rollback_versions: int = Field(10, ge=1)

    @field_validator("home", "storage", "pipelines", "serving_folder", mode="after")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return path.expanduser().resolve()

    @field_validator("storage", mode="before")
    @classmethod
    def _not_remote(cls, path: object) -> object:
        if "://" in str(path):
            raise ValueError("this must be a folder; put a URL in FRESHRANK_BULK_STORAGE")
        return path

    @field_validator("bulk_storage", mode="after")
    @classmethod
    def _remote(cls, url: str | None) -> str | None:
        return url and str(Remote.parse(url))

    @field_validator("database_url", mode="after")
    @classmethod
    def _database(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not re.match(r"(sqlite:////|(postgresql|mysql)(\+\w+)?://)", url.get_secret_value()):
            raise ValueError("write it as postgresql://USER:PASSWORD@HOST/NAME, mysql://... or sqlite:////PATH")
        return url

    @field_validator("pods", mode="after")
    @classmethod
    def _release(cls, release: str | None) -> str | None:
        if release and not re.fullmatch(r"[a-z0-9-]+/[a-z0-9-]+", release):
            raise ValueError("give the namespace and the name of the Helm release, such as ranking/freshrank")
        return release

    @field_validator("serving_url", mode="after")
    @classmethod
    def _addresses(cls, urls: str | None) -> str | None:
        if urls and not all(re.fullmatch(r"\s*(https?|dns\+http)://\S+\s*", url) for url in urls.split(",")):
            raise ValueError("give addresses such as http://host:8501 or dns+http://replicas:8501, joined by commas")
        return urls

    @field_validator("airflow_url", "mlflow_url", mode="after")
    @classmethod
    def _page(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(r"https?://[^\s@]+", url):
            raise ValueError("give the address that a browser opens, such as https://host:8080, without a password")
        return url and url.rstrip("/")

    @property
    def train_slots(self) -> int:
        """Count the slots of the `gpu` pool that a training takes: one for each worker."""
        return self.train_workers * self.train_hosts

    @property
    def mlflow_store(self) -> str:
        return self.mlflow_uri or f"sqlite:///{self.home / 'mlflow/mlflow.db'}"

    def log_file(self, name: str) -> Path:
        """Return the path of a log file for a framework's output."""
        folder = self.home / "logs"
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{name}.log"


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"FRESHRANK_{str(problem['loc'][0]).upper()}: {problem['msg']}.") from None
    except SettingsError as error:
        name = next(name for name in Settings.model_fields if f'"{name}"' in str(error))
        raise InputError(f"FRESHRANK_{name.upper()} must be a JSON object.") from None
