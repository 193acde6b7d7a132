"""Processes that `freshrank run` starts early, so that their long start is over when a task has work for them.

`freshrank.preloaded` is the side that asks. Each stage is still a process of its own.
"""

import fcntl
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NoReturn

from freshrank.settings import Settings
from freshrank.startup import PARENT

MOST_FILES = 16


@contextmanager
def standing_by(settings: Settings, variable: str, *command: str) -> Iterator[Mapping[str, str]]:
    """Run a module that listens on its standard input, and yield the variable that leads callers to it.

    Nothing is started except on Linux, where it is safe to fork after importing the frameworks.
    """
    if sys.platform != "linux":
        yield {}
        return
    # Only this user may enter the folder. It is not in TMPDIR, since a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="freshrank-", dir="/tmp") as folder:
        with socket.socket(socket.AF_UNIX) as listener, settings.log_file("standby").open("ab") as log:
            listener.bind(address := f"{folder}/socket")
            listener.listen()
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", *command],
                env=os.environ | {PARENT: str(os.getpid()), "FRESHRANK_HOME": str(settings.home)},
                stdin=listener.fileno(),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield {variable: address}
        finally:
            os.killpg(process.pid, signal.SIGTERM)
            process.wait()


class Caller:
    """A process that has asked for a module to be run in its place."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._files = connection, socket.recv_fds(connection, 1, MOST_FILES)[1]
        with connection.makefile() as lines:
            self._request = json.loads(lines.readline())

    def when_gone(self, act: Callable[[], object]) -> None:
        def watch() -> None:
            with suppress(OSError):
                self._connection.recv(1)
            act()

        threading.Thread(target=watch, daemon=True).start()

    def run(self, first: Callable[[], object] = lambda: None) -> int:
        """Take the caller's files, folder and environment. Call `first`, and return the module's exit code."""
        # The files are first moved out of the way, since one may have come under the number that another is to have.
        moved = [fcntl.fcntl(file, fcntl.F_DUPFD, max(self._request["files"]) + 1) for file in self._files]
        for file in self._files:
            os.close(file)
        for file, number in zip(moved, self._request["files"], strict=True):
            os.dup2(file, number)
            os.close(file)
        os.chdir(self._request["folder"])
        os.environ.update(self._request["environment"])
        sys.argv = self._request["argv"]
        try:
            first()
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        except SystemExit as ending:
            if isinstance(ending.code, int | None):
                return ending.code or 0
            print(ending.code, file=sys.stderr)
            return 1
        except BaseException:
            traceback.print_exc()
            return 1
        finally:
            sys.stdout.flush()
        return 0

    def tell_and_exit(self, code: int) -> NoReturn:
        """Exit without taking all modules apart, which would last half a second."""
        with suppress(OSError):
            self._connection.sendall(b"%d\n" % code)
        os._exit(0)
