"""Runs the server on a socket that the caller has bound."""

import gc
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn

from freshrank.errors import PermanentError
from freshrank.startup import hide_gpus, start_lean

if TYPE_CHECKING:
    from freshrank_jobs.server.manager import Manager

POLL_SECONDS = 0.2


def serve(config_file: Path, listener: socket.socket, beside: Callable[["Manager"], None] = lambda _: None) -> None:
    """Load every configured model, call `beside`, and then serve. Until then, connections wait in the queue."""
    hide_gpus()
    from freshrank_jobs.server.manager import Manager
    from freshrank_jobs.server.rest import create_app
    from freshrank_jobs.server.servable import ServingError

    try:
        manager = Manager(config_file)
    except ServingError as error:
        raise PermanentError(
            f"The model server cannot start: {error}. Empty that model's own folder under "
            f"{config_file.parent / 'models'}, and leave the rest as it is. "
            "Then run that pipeline's live day again, which deploys the model anew."
        ) from None

    def poll() -> None:
        while True:
            time.sleep(POLL_SECONDS)
            manager.poll()

    # Loading a version is mostly Python, and requests would wait out its turns and its garbage collections.
    sys.setswitchinterval(0.001)
    gc.freeze()
    beside(manager)
    threading.Thread(target=poll, daemon=True).start()
    uvicorn.Server(uvicorn.Config(create_app(manager), log_level="warning")).run([listener])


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
