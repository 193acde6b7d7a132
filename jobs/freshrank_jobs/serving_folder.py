"""Drives a model server as TensorFlow Serving allows: by its model folder, its polled config and its status API."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from google.protobuf import text_format
from tenacity import RetryError, Retrying, retry_if_not_result, stop_after_delay, wait_fixed
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from freshrank.errors import FreshrankError, PermanentError
from freshrank.serving_client import STABLE, ServingClient
from freshrank.settings import Settings
from freshrank.storage import staged_file, staged_folder

RUN_MARKER = "freshrank-run"
PATIENCE_SECONDS = 600
STALE_ERROR_SECONDS = 20
FOLDER_POLL_SECONDS = 1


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

    def stage(self, name: str, version: int, run: str, fill: Callable[[Path], None]) -> None:
        """A server loads whatever has a number for a name, so a version is filled under another name first."""
        folder = self._versions(name) / str(version)
        if not folder.exists():
            with staged_folder(folder) as attempt:
                fill(attempt)
                (attempt / RUN_MARKER).write_text(run)
        if not (folder / RUN_MARKER).exists() or (folder / RUN_MARKER).read_text() != run:
            raise PermanentError(
                f"{folder} holds another model under this version's number, and a server never reads a number twice. "
                "Use the registry that this folder was filled from, or an empty FRESHRANK_SERVING_FOLDER."
            )

    def make_stable(self, name: str, version: int, server: ServingClient) -> None:
        """Load a staged version, then move the label: a label cannot move to what is not yet loaded."""
        loaded, stable = self._entry(name)
        if stable != version:
            earlier = server.state(version)
            try:
                self._set_entry(name, {*loaded, version}, stable)
                _await_load(server, version, had_failed=bool(earlier and earlier.error))
                # The one before stays loaded, unless its number is higher: unlabelled requests go to the highest.
                self._set_entry(name, {version} | ({stable} if stable and stable < version else set()), version)
                _await_label(server, version)
            except FreshrankError:
                # A version that cannot load would also stop the server's next start.
                self._set_entry(name, loaded - {version}, stable)
                self._discard(self._versions(name) / str(version))
                # The server tries a failed version again only if one of its polls has found it gone.
                time.sleep(2 * FOLDER_POLL_SECONDS)
                raise
        _await_label(server, version)
        for path in list(self._versions(name).iterdir()):
            if not (path.name.isdigit() and int(path.name) in self._entry(name)[0]):
                self._discard(path)

    def _versions(self, name: str) -> Path:
        return self._root / "models" / name

    def _discard(self, path: Path) -> None:
        """Renamed first, so that no half-deleted version is ever seen under a number."""
        aside = path.rename(path.with_name(f".discarded-{time.time_ns()}"))
        shutil.rmtree(aside, ignore_errors=True)

    def _entry(self, name: str) -> tuple[set[int], int | None]:
        for model in self._read().model_config_list.config:
            if model.name == name:
                return set(model.model_version_policy.specific.versions), model.version_labels.get(STABLE)
        return set(), None

    def _set_entry(self, name: str, versions: set[int], stable: int | None) -> None:
        with self._lock:
            config = ModelServerConfig()
            models = config.model_config_list.config
            models.extend(model for model in self._read().model_config_list.config if model.name != name)
            if versions:
                entry = models.add(
                    name=name, base_path=f"{self._as_mounted}/models/{name}", model_platform="tensorflow"
                )
                entry.model_version_policy.specific.versions.extend(sorted(versions))
                entry.version_labels.update({} if stable is None else {STABLE: stable})
            self._write(config)

    def _read(self) -> ModelServerConfig:
        try:
            return text_format.Parse(self.config_file.read_text(encoding="utf-8"), ModelServerConfig())
        except text_format.ParseError as error:
            raise PermanentError(f"{self.config_file} is not a model server's config ({error}). Repair it.") from None

    def _write(self, config: ModelServerConfig) -> None:
        config.model_config_list.SetInParent()  # A server refuses an empty file, but takes an empty list.
        with staged_file(self.config_file) as attempt:
            attempt.write_text(text_format.MessageToString(config), encoding="utf-8")


def _await_load(server: ServingClient, version: int, had_failed: bool) -> None:
    # An earlier attempt's error goes on showing until the server next polls.
    errors_count_from = time.monotonic() + (STALE_ERROR_SECONDS if had_failed else 0)

    def available() -> bool:
        state = server.state(version)
        if state and state.error and time.monotonic() >= errors_count_from:
            raise FreshrankError(f"The server could not load version {version}: {state.error}. What was live still is.")
        return state is not None and state.state == "AVAILABLE"

    _await(available, f"The server at {server.address} did not load version {version}")


def _await_label(server: ServingClient, version: int) -> None:
    _await(lambda: server.stable_version() == version, f"The server at {server.address} did not move `{STABLE}`")


def _await(condition: Callable[[], bool], failure: str) -> None:
    try:
        Retrying(stop=stop_after_delay(PATIENCE_SECONDS), wait=wait_fixed(0.1), retry=retry_if_not_result(bool))(
            condition
        )
    except RetryError:
        raise FreshrankError(
            f"{failure} in {PATIENCE_SECONDS} s. Check that it polls models.config in FRESHRANK_SERVING_FOLDER, "
            "and sees that folder at FRESHRANK_SERVING_MOUNT."
        ) from None
