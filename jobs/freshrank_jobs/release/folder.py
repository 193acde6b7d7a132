"""The folder that model servers read: their polled config, and the versions of each model."""

import shutil
import time
from collections.abc import Callable, Collection
from pathlib import Path

from filelock import FileLock
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from freshrank.errors import PermanentError
from freshrank.serving_client import STABLE
from freshrank.settings import Settings
from freshrank.spec import CANARY
from freshrank.storage import Value, staged_file, staged_folder

RUN_MARKER = "freshrank-run"


class Entry(Value):
    """What the config says of one pipeline."""

    versions: frozenset[int] = frozenset()
    stable: int | None = None


class ServingFolder:
    """Holds `models.config`, and `models/NAME/VERSION` for each model. Other people's entries are left alone."""

    def __init__(self, settings: Settings) -> None:
        self._root = settings.serving_folder
        self._as_mounted = (settings.serving_mount or str(self._root)).rstrip("/")
        self.config_file = self._root / "models.config"
        self._root.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self._root / ".lock")
        with self._lock:
            if not self.config_file.exists():
                self._write(ModelServerConfig())

    def stage(self, name: str, version: int, run: str, fill: Callable[[Path], None]) -> Path:
        """A server may load whatever has a number for a name, so a version is filled under another name first."""
        if not self.holds(name, version, run):
            with staged_folder(self._versions(name) / str(version)) as attempt:
                fill(attempt)
                (attempt / RUN_MARKER).write_text(run)
        return self._versions(name) / str(version)

    def holds(self, name: str, version: int, run: str) -> bool:
        folder = self._versions(name) / str(version)
        if folder.exists() and not ((folder / RUN_MARKER).exists() and (folder / RUN_MARKER).read_text() == run):
            raise PermanentError(
                f"{folder} holds another model under this version's number, and a server never reads a number twice. "
                "Use the registry that this folder was filled from, or an empty FRESHRANK_SERVING_FOLDER."
            )
        return folder.exists()

    def prune(self, name: str, kept: Collection[int]) -> None:
        for path in list(self._versions(name).glob("*")):
            if not (path.name.isdigit() and int(path.name) in kept):
                # Renamed first, so that no half-deleted version is ever seen under a number.
                shutil.rmtree(path.rename(path.with_name(f".discarded-{time.time_ns()}")), ignore_errors=True)

    def entry(self, name: str) -> Entry:
        for model in self._read().model_config_list.config:
            if model.name == name:
                listed = frozenset(model.model_version_policy.specific.versions)
                return Entry(versions=listed, stable=model.version_labels.get(STABLE))
        return Entry()

    def configure(self, name: str, entry: Entry, canary: int | None = None) -> None:
        """The canary reads the model's own folder, so that what is verified is the very files that will serve."""
        wanted = {name: entry, name + CANARY: Entry(versions=frozenset([] if canary is None else [canary]))}
        with self._lock:
            config = ModelServerConfig()
            models = config.model_config_list.config
            models.extend(model for model in self._read().model_config_list.config if model.name not in wanted)
            for served_as, content in wanted.items():
                if content.versions:
                    path = f"{self._as_mounted}/models/{name}"
                    model = models.add(name=served_as, base_path=path, model_platform="tensorflow")
                    model.model_version_policy.specific.versions.extend(sorted(content.versions))
                    model.version_labels.update({} if content.stable is None else {STABLE: content.stable})
            self._write(config)

    def _versions(self, name: str) -> Path:
        return self._root / "models" / name

    def _read(self) -> ModelServerConfig:
        try:
            return text_format.Parse(self.config_file.read_text(encoding="utf-8"), ModelServerConfig())
        except text_format.ParseError as error:
            raise PermanentError(f"{self.config_file} is not a model server's config ({error}). Repair it.") from None

    def _write(self, config: ModelServerConfig) -> None:
        config.model_config_list.SetInParent()  # A server refuses an empty file, but takes an empty list.
        with staged_file(self.config_file) as attempt:
            attempt.write_text(text_format.MessageToString(config), encoding="utf-8")
