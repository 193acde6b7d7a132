"""A task whose work is done in a process of its own, so that Airflow's loads no framework."""

import os
import subprocess
from contextlib import suppress
from typing import Any

from airflow.sdk import BaseOperator

from freshrank.pipelines import Pipeline
from freshrank.preloaded import module_command
from freshrank.startup import PARENT


class ProcessOperator(BaseOperator):
    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pipeline = pipeline
        self._process: subprocess.Popen[str] | None = None

    def on_kill(self) -> None:
        if self._process:
            self._process.terminate()  # An override then puts the servers back.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
            self._process.kill()

    def run_module(self, module: str, arguments: list[str]) -> None:
        with subprocess.Popen(
            module_command(module, *arguments),
            env=os.environ | {PARENT: str(os.getpid())},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as self._process:
            try:
                for line in self._process.stdout or ():
                    self.log.info("%s", line.rstrip())
            except BaseException:
                self.on_kill()
                raise
        require_success(self._process.returncode)


def require_success(code: int) -> None:
    if code:
        raise ChildProcessError(f"it was killed by signal {-code}." if code < 0 else f"it exited with {code}.")
