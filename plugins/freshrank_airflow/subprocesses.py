"""Runs a command in a process of its own. This imports no Airflow, so a warm process can start before Airflow does."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from typing import ClassVar, Self

from freshrank.commands import ENDED, Ending
from freshrank.errors import InputError
from freshrank.startup import ALLOCATOR, PARENT, RESTORING_SECONDS


def require_full_install() -> None:
    if not find_spec("freshrank_jobs"):
        raise InputError(
            "This Airflow has freshrank-airflow, which runs no stage itself. Set FRESHRANK_PODS, or install freshrank."
        )


class Subprocess:
    """To stop a task, Airflow signals its whole process group, and kills the group five seconds later.

    Putting the model servers back can take longer. So a process that may change them has a group of its own, and is
    first asked to stop.
    """

    # The runner that takes all the stages of `freshrank run`, and so imports the frameworks only once.
    warm: ClassVar["Subprocess | None"] = None

    def __init__(self, module: str, arguments: Sequence[str] = (), changes_servers: bool = True) -> None:
        require_full_install()
        self._changes_servers = changes_servers
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *arguments],
            env=ALLOCATOR | os.environ | {PARENT: str(os.getpid())},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=changes_servers,
        )

    def send(self, arguments: Sequence[str]) -> Self:
        """Give the warm runner its next command. If it has died, `wait` says how."""
        with suppress(BrokenPipeError):
            print(json.dumps(arguments), file=self._process.stdin, flush=True)
        return self

    def wait(self, say: Callable[[str], object]) -> Ending:
        last_line = ""
        try:
            for line in self._process.stdout or ():
                if ENDED in line:
                    return Ending(exit_code=int(line.partition(ENDED)[2]), cause=last_line)
                say(line.rstrip())
                last_line = line.strip() or last_line
        except BaseException:
            self.stop()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(RESTORING_SECONDS)
            self._process.kill()
            raise
        return Ending(exit_code=self._process.wait(), cause=last_line)

    def stop(self) -> None:
        if self._changes_servers:
            self._process.terminate()
        else:
            self._process.kill()
