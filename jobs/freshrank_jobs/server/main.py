"""Runs the server on a socket that the caller has bound."""

import gc
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn

from freshrank.errors import PermanentError
from freshrank.startup import hide_gpus, start_lean

if TYPE_CHECKING:
    from freshrank_jobs.server.manager import Manager

POLL_SECONDS = 0.05


def serve(config_file: Path, listener: socket.socket, beside: Callable[["Manager"], None] = lambda _: None) -> None:
    """Load every configured model, call `beside`, and then serve. Until then, connections wait in the queue."""
    hide_gpus()
    os.environ["TF_NUM_INTRAOP_THREADS"] = "1"  # A request's ops are too small to be worth splitting.
    from freshrank_jobs.server.manager import Manager
    from freshrank_jobs.server.rest import create_app
    from freshrank_jobs.server.servable import ServingError

    try:
        manager = Manager(config_file)
    except ServingError as error:
        raise _cannot_start(config_file, error) from None

    # Loading a version is mostly Python, and requests would wait out its turns and its garbage collections.
    sys.setswitchinterval(0.001)
    gc.freeze()
    beside(manager)
    threading.Thread(target=_poll, args=(manager, threading.Event()), daemon=True).start()
    uvicorn.Server(uvicorn.Config(create_app(manager), log_level="warning")).run([listener])


@contextmanager
def private_server(config_file: Path, listener: socket.socket) -> Iterator[None]:
    """Serve from threads of this process for as long as the block lasts."""
    from freshrank_jobs.server.manager import Manager
    from freshrank_jobs.server.rest import create_app
    from freshrank_jobs.server.servable import ServingError

    try:
        manager, done = Manager(config_file, is_private=True), threading.Event()
    except ServingError as error:
        raise _cannot_start(config_file, error) from None
    server = uvicorn.Server(uvicorn.Config(create_app(manager), log_config=None, log_level="warning", lifespan="off"))
    threading.Thread(target=_poll, args=(manager, done), daemon=True).start()
    threading.Thread(target=server.run, args=([listener.dup()],), daemon=True).start()
    try:
        yield
    finally:
        done.set()
        server.should_exit = True


def _poll(manager: "Manager", done: threading.Event) -> None:
    while not done.wait(POLL_SECONDS):
        manager.poll()


def _cannot_start(config_file: Path, error: Exception) -> PermanentError:
    return PermanentError(
        f"The model server cannot start: {error}. Empty that model's own folder under "
        f"{config_file.parent / 'models'}, and leave the rest as it is. "
        "Then run that pipeline's live day again, which deploys the model anew."
    )


def _exit_with_parent() -> None:
    """Exit when standard input closes, which it does however the parent process ends."""
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    start_lean()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        # The original stays open, so that waiting clients are not cut off before the cause of a failure is logged.
        serve(Path(sys.argv[1]), socket.socket(fileno=os.dup(int(sys.argv[2]))))
    except PermanentError as error:
        sys.exit(str(error))
