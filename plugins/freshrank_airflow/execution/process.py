"""Runs a command as a subprocess of the task."""

import os
import subprocess
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec

from freshrank.errors import InputError
from freshrank.pipelines import Pipeline
from freshrank.preloaded import module_command
from freshrank.stages.commands import Command, Ending
from freshrank.startup import PARENT, RESTORING_SECONDS


def require_full_install() -> None:
    if not find_spec("freshrank_jobs"):
        raise InputError(
            "This Airflow has freshrank-airflow, which runs no stage itself. Set FRESHRANK_PODS, or install freshrank."
        )


class Subprocess:
    """To stop a task, Airflow signals its whole process group, and kills the group five seconds later.

    Putting the model servers back can take longer. So a command that changes them has a group of its own, and is
    first asked to stop.
    """

    def __init__(self, pipeline: Pipeline, command: Command) -> None:
        require_full_install()
        self._command = command
        self._process = subprocess.Popen(
            module_command(command.module, *command.arguments_with(pipeline.file)),
            env=os.environ | {PARENT: str(os.getpid())},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=command.changes_servers,
        )

    def wait(self, say: Callable[[str], object]) -> Ending:
        last_line = ""
        with self._process:
            try:
                for line in self._process.stdout or ():
                    say(line.rstrip())
                    last_line = line.strip() or last_line
            except BaseException:
                self.stop()
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(RESTORING_SECONDS)
                self._process.kill()
                raise
        return Ending(exit_code=self._process.returncode, cause=last_line)

    def stop(self) -> None:
        if self._command.changes_servers:
            self._process.terminate()
        else:
            self._process.kill()
