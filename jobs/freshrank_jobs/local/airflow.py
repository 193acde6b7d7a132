"""Runs a pipeline's DAG through Airflow with no server, on a SQLite database under the freshrank home."""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from freshrank.errors import FreshrankError, InputError
from freshrank.links import dag_id
from freshrank.periods import Period
from freshrank.preloaded import SPARK_STANDBY

# DAG files that users copied from release 0.1 import GPU_POOL from here.
from freshrank.settings import GPU_POOL, Settings, shipped
from freshrank.storage.files import staged_file
from freshrank_jobs.local.standby import standing_by

USER = "admin"
LOCAL_SPARK = json.dumps({"conn_type": "spark", "host": "local[*]", "extra": {"deploy-mode": "client"}})
_AIRFLOW = "from freshrank.startup import start_lean; start_lean(); from airflow.__main__ import main; main()"


def airflow_command(*arguments: str) -> list[str]:
    return [sys.executable, "-P", "-c", _AIRFLOW, *arguments]


def attended_run(day: Period, full_retrain: bool) -> dict[str, object]:
    return {"day": day, "full_retrain": full_retrain, "attended": True}


class LocalAirflow:
    def __init__(self, settings: Settings, spec_file: Path, serving_url: str | None = None) -> None:
        if settings.pods:
            raise InputError(
                "This command runs the stages on this machine, and FRESHRANK_PODS asks for pods. "
                "Unset it, or trigger the DAG in the Airflow that starts them."
            )
        self._settings, self._home = settings, settings.home / "airflow"
        self._home.mkdir(parents=True, exist_ok=True)
        self._follow_move()
        self._slots = str(settings.train_slots)
        self._marker = self._home / f".ready-{version('apache-airflow')}"
        self.log_file = settings.log_file("airflow")
        # The user's own Airflow settings are left out: they could point these runs at a production database.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("AIRFLOW__", "AIRFLOW_CONFIG"))}
        self.environment = inherited | {
            "AIRFLOW_HOME": str(self._home),
            "AIRFLOW__CORE__DAGS_FOLDER": str(shipped("dags")),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__API__HOST": "127.0.0.1",
            "AIRFLOW__API_AUTH__JWT_SECRET": self._secret("jwt-secret", secrets.token_hex(32)),
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": f"{USER}:admin",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(self._home / "passwords.json"),
            "AIRFLOW__LOGGING__COLORED_CONSOLE_LOG": "false",
            "AIRFLOW_CONN_FRESHRANK_SPARK": os.environ.get("AIRFLOW_CONN_FRESHRANK_SPARK", LOCAL_SPARK),
            "FRESHRANK_HOME": str(settings.home),
            "FRESHRANK_PIPELINES": str(spec_file.resolve()),
            "FRESHRANK_SERVING_URL": serving_url or "",
            "FRESHRANK_AIRFLOW_URL": settings.airflow_url or "",
            "FRESHRANK_MLFLOW_URL": settings.mlflow_url or "",
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
        }

        self.password: str = json.loads(self._secret("passwords.json", json.dumps({USER: secrets.token_urlsafe(12)})))[
            USER
        ]

    def _follow_move(self) -> None:
        """Correct the absolute paths that Airflow wrote into its config file, if the home has been moved since."""
        config = self._home / "airflow.cfg"
        text = config.read_text(encoding="utf-8") if config.exists() else ""
        found = re.search(r"^sql_alchemy_conn = sqlite:///(/.*/airflow)/airflow\.db$", text, re.MULTILINE)
        if found and found[1] != str(self._home) and (self._home / "airflow.db").exists():
            with staged_file(config) as attempt:
                attempt.touch(0o600)
                attempt.write_text(text.replace(found[1], str(self._home)), encoding="utf-8")

    def _secret(self, name: str, fresh: str) -> str:
        """Return the secret in this file. If there is none, store `fresh` there, readable by this user only."""
        if not (self._home / name).exists():
            with staged_file(self._home / name) as attempt:
                attempt.touch(0o600)
                attempt.write_text(fresh)
        return (self._home / name).read_text()

    @property
    def is_ready(self) -> bool:
        return (
            self._marker.exists() and self._marker.read_text() == self._slots and (self._home / "airflow.db").exists()
        )

    def prepare(self) -> None:
        """Create or upgrade the database, once for each version of Airflow and number of workers."""
        with FileLock(self._home / ".lock"):
            if self.is_ready:
                return
            for arguments in (["db", "migrate"], ["pools", "set", GPU_POOL, self._slots, "One slot for each GPU"]):
                if self._call(airflow_command(*arguments)):
                    raise FreshrankError(f"`airflow {' '.join(arguments[:2])}` failed. See {self.log_file}.")
            self._marker.write_text(self._slots)

    def run_day(self, pipeline: str, day: Period, full_retrain: bool, tick: Callable[[], None]) -> None:
        """Run the DAG to its end. The journal tells how it went."""
        conf = json.dumps(attended_run(day, full_retrain))
        command = [sys.executable, "-P", "-m", "freshrank_airflow.attended", dag_id(pipeline), conf]
        is_local = self.environment.get(f"AIRFLOW_CONN_{self._settings.spark_conn_id.upper()}") == LOCAL_SPARK
        spark = ("freshrank_jobs.local.spark_standby", self.environment["FRESHRANK_PIPELINES"], day)
        with ExitStack() as stack:
            variables = stack.enter_context(standing_by(self._settings, SPARK_STANDBY, *spark)) if is_local else {}
            self._call(command, tick, variables)

    def _call(
        self, command: list[str], tick: Callable[[], None] = lambda: None, variables: Mapping[str, str] = {}
    ) -> int:
        with self.log_file.open("ab") as log:
            process = subprocess.Popen(
                command,
                env={**self.environment, **variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return process.wait(0.25)
                tick()
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
