"""The folder that model servers read, with their polled config and each model's versions, and the embedded server."""

import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from google.protobuf import text_format
from tensorflow_serving.config.model_server_config_pb2 import ModelServerConfig

from freshrank.clients.serving import CHALLENGER, STABLE
from freshrank.errors import DamagedError, FreshrankError, PermanentError
from freshrank.lifecycle.versions import Release, version_served_as
from freshrank.settings import LOOPBACK, Settings
from freshrank.storage.documents import Document, Value
from freshrank.storage.files import staged_file, staged_folder
from freshrank_jobs.release.compatibility import lenient_labels

CONFIG, RUN_MARKER = "models.config", "freshrank-run"


class Entry(Value):
    """What the servers' config says of one pipeline."""

    versions: frozenset[int] = frozenset()
    stable: int | None = None
    challenger: int | None = None  # while there is none, its label is on the stable version, so that no request fails
    base_path: str | None = None  # None for the one that the settings give

    @property
    def live_version(self) -> int | None:
        """Return the version whose weights have the label, whether they have been refreshed or not."""
        return self.stable and version_served_as(self.stable)

    @property
    def held_version(self) -> int | None:
        return self.challenger and version_served_as(self.challenger)

    def but(self, **changes: object) -> "Entry":
        return self.model_copy(update=changes)

    def fallback_of(self, version: int | None) -> int | None:
        """Return what stays loaded for a rollback while `version` is live: the one before, if its number is lower."""
        others = self.versions - {self.held_version} if version == self.live_version else {self.live_version or 0}
        return max((number for number in others if 0 < number < (version or 0)), default=None)

    def settled(self, stable: int | None, challenger: int | None, fallback: int | None) -> "Entry":
        """Keep only these, with the originals of refreshed ones, and a shield if the highest would not be live."""
        labelled = {number for number in (stable, challenger) if number}
        kept = labelled | self.versions & {fallback, *map(version_served_as, labelled)}
        if (
            stable
            and max(kept) > stable
            and version_served_as(shield := max(self.versions)) == version_served_as(stable)
        ):
            kept.add(shield)
        return self.but(versions=frozenset(kept), stable=stable, challenger=challenger)


class ReleaseCopies(Document):
    """A pipeline's latest releases by their numbers. State that was restored from a backup catches up from these."""

    releases: dict[int, Release]


class ServingFolder:
    """Holds `models.config`, `models/NAME/VERSION` and `releases/NAME.json`. Other people's entries are left alone.

    The config has a file lock and no lease, because installations with different databases may share the servers.
    `guard` surrounds each change, and can refuse it: a pipeline's transaction does so once its lease is lost.
    """

    def __init__(self, settings: Settings, guard: Callable[[], AbstractContextManager[object]] = nullcontext) -> None:
        self._root, self._guard = settings.serving_folder, guard
        self._as_mounted = (settings.serving_mount or str(self._root)).rstrip("/")
        self.config_file = self._root / CONFIG
        self._lock = FileLock(self._root / ".lock")
        if not self.config_file.exists():
            self._root.mkdir(parents=True, exist_ok=True)
            with self._lock:
                if not self.config_file.exists():
                    self._write(ModelServerConfig())

    @staticmethod
    def exists(settings: Settings) -> bool:
        """Tell whether this machine sees the folder. Only `deploy` and overrides must."""
        return (settings.serving_folder / CONFIG).exists()

    def stage(self, name: str, version: int, run: str, fill: Callable[[Path], object]) -> Path:
        """Add a version's files. They get their number last, because a server loads any numbered folder."""
        if not self.holds(name, version, run):
            with staged_folder(self._versions(name) / str(version)) as attempt:
                fill(attempt)
                (attempt / RUN_MARKER).write_text(run)
        return self.files(name, version)

    def files(self, name: str, version: int) -> Path:
        return self._versions(name) / str(version)

    def holds(self, name: str, version: int, run: str) -> bool:
        folder = self._versions(name) / str(version)
        if folder.exists() and self.run_of(name, version) != run:
            raise PermanentError(
                f"{folder} holds another model under this version's number, and a server never reads a number twice. "
                "Use the registry that this folder was filled from, or an empty FRESHRANK_SERVING_FOLDER."
            )
        return folder.exists()

    def run_of(self, name: str, version: int) -> str | None:
        marker = self._versions(name) / str(version) / RUN_MARKER
        return marker.read_text() if marker.exists() else None

    def release_copies(self, name: str) -> dict[int, Release] | None:
        """Return None if there are none that can be read, as in a folder that release 0.1 filled."""
        with suppress(DamagedError):
            return ReleaseCopies.read(self._root / "releases" / f"{name}.json").releases
        return None

    def keep_release_copies(self, name: str, releases: dict[int, Release]) -> None:
        with self._guard():
            ReleaseCopies(releases=releases).write(self._root / "releases" / f"{name}.json")

    def other_pipelines(self, name: str) -> dict[str, str]:
        """Map the other models of this folder to the base path that `name` would have under the same mount."""
        models = self._read().model_config_list.config
        others = (model for model in models if model.name != name and model.base_path.endswith(f"/models/{model.name}"))
        return {
            model.name: model.base_path.removesuffix(model.name) + name
            for model in others
            if self._versions(model.name).is_dir()
        }

    def prune(self, name: str, kept: Collection[int]) -> None:
        for path in list(self._versions(name).glob("*")):
            if not (path.name.isdigit() and int(path.name) in kept):
                # Renamed first, so that no half-deleted version is ever seen under a number.
                with self._guard():
                    discarded = path.rename(path.with_name(f".discarded-{time.time_ns()}"))
                shutil.rmtree(discarded, ignore_errors=True)

    def entry(self, name: str) -> Entry:
        for model in self._read().model_config_list.config:
            if model.name == name:
                stable, challenger = (model.version_labels.get(label) for label in (STABLE, CHALLENGER))
                return Entry(
                    versions=frozenset(model.model_version_policy.specific.versions),
                    stable=stable,
                    challenger=None if challenger == stable else challenger,
                    base_path=None if model.base_path == self.base_path(name) else model.base_path,
                )
        return Entry()

    def configure(self, name: str, entry: Entry) -> None:
        labels = {STABLE: entry.stable, CHALLENGER: entry.challenger or entry.stable}
        with self._lock, self._guard():
            config, before = ModelServerConfig(), self._read().model_config_list.config
            present = next((dict(model.version_labels) for model in before if model.name == name), {})
            labels |= lenient_labels(present, entry.stable, partial(self.files, name))
            models = config.model_config_list.config
            models.extend(model for model in before if model.name != name)
            if entry.versions:
                model = models.add(
                    name=name, base_path=entry.base_path or self.base_path(name), model_platform="tensorflow"
                )
                model.model_version_policy.specific.versions.extend(sorted(entry.versions))
                model.version_labels.update({label: number for label, number in labels.items() if number})
            self._write(config)

    def base_path(self, name: str) -> str:
        return f"{self._as_mounted}/models/{name}"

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


@contextmanager
def model_server(settings: Settings) -> Iterator[str]:
    """Yield the URLs of the configured servers, or that of `freshrank serve`, or start one for this block."""
    if url := settings.serving_url or advertised_url(settings):
        yield url
        return
    config_file, log_file = ServingFolder(settings).config_file, settings.log_file("server")
    with socket.create_server((LOOPBACK, 0)) as listener, log_file.open("ab") as log:
        url = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        command = [sys.executable, "-P", "-m", "freshrank_jobs.server.main", str(config_file), str(listener.fileno())]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, pass_fds=[listener.fileno()], start_new_session=True
        )
    with process:
        try:
            yield url
        except FreshrankError:
            process.communicate()  # This ends a healthy server, with code 0.
            if process.returncode == 0:
                raise
            last_line = log_file.read_text(errors="replace").strip().rpartition("\n")[2]
            raise PermanentError(f"{last_line} (from {log_file})") from None


@contextmanager
def release_server(settings: Settings) -> Iterator[str]:
    """Do the same for one release. A process that has TensorFlow already serves itself, which saves seconds."""
    if "tensorflow" not in sys.modules or settings.serving_url or advertised_url(settings):
        with model_server(settings) as url:
            yield url
        return
    from freshrank_jobs.server.main import private_server

    with socket.create_server((LOOPBACK, 0)) as listener, private_server(ServingFolder(settings).config_file, listener):
        yield f"http://{LOOPBACK}:{listener.getsockname()[1]}"


@contextmanager
def advertised_listener(settings: Settings, port: int) -> Iterator[socket.socket]:
    """Listen on loopback, and publish the address to other commands for as long as the block lasts."""
    if url := advertised_url(settings):
        raise PermanentError(f"A model server for {settings.serving_folder} is already up, at {url}. Use that one.")
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise PermanentError(f"Cannot listen on port {port}: {error.strerror}. Pick another with --port.") from None
    with listener:
        with staged_file(settings.serving_folder / ".url") as attempt:
            attempt.write_text(f"http://{LOOPBACK}:{listener.getsockname()[1]}")
        with _running_lock(settings):
            yield listener


def _running_lock(settings: Settings) -> FileLock:
    return FileLock(settings.serving_folder / ".running")


def advertised_url(settings: Settings) -> str | None:
    try:
        with _running_lock(settings).acquire(timeout=0.2):
            return None
    except Timeout:
        return (settings.serving_folder / ".url").read_text()
