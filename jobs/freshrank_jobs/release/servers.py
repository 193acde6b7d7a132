"""Finds the model server, or starts an embedded one."""

import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from freshrank.errors import FreshrankError, PermanentError
from freshrank.preloaded import module_command
from freshrank.settings import Settings
from freshrank.storage.files import staged_file
from freshrank_jobs.release.folder import ServingFolder

LOOPBACK = "127.0.0.1"


@contextmanager
def model_server(settings: Settings) -> Iterator[str]:
    """Yield the URLs of the configured servers, or that of `freshrank serve`, or start one for this block."""
    if url := settings.serving_url or _advertised(settings):
        yield url
        return
    config_file, log_file = ServingFolder(settings).config_file, settings.log_file("server")
    with socket.create_server((LOOPBACK, 0)) as listener, log_file.open("ab") as log:
        url = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        command = module_command("freshrank_jobs.server.main", str(config_file), str(listener.fileno()))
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
def advertised_listener(settings: Settings, port: int) -> Iterator[socket.socket]:
    """Listen on loopback, and publish the address to other commands for as long as the block lasts."""
    if url := _advertised(settings):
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


def _advertised(settings: Settings) -> str | None:
    try:
        with _running_lock(settings).acquire(timeout=0.2):
            return None
    except Timeout:
        return (settings.serving_folder / ".url").read_text()
