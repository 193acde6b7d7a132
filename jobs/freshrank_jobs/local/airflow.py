"""Runs a pipeline's DAG through this machine's Airflow: with no server, or by the scheduler of `freshrank up`."""

import json
import os
import re
import secrets
import select
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
from filelock import FileLock

from freshrank.errors import FreshrankError, InputError, error_summary
from freshrank.links import dag_id
from freshrank.periods import Period
from freshrank.settings import GPU_POOL, Settings, shipped
from freshrank.storage.files import staged_file

USER = "admin"
# Given a day, whether to start from nothing, and what to call while it waits.
RunDay = Callable[[Period, bool, Callable[[], None]], None]
LOCAL_SPARK = json.dumps({"conn_type": "spark", "host": "local[*]", "extra": {"deploy-mode": "client"}})
_AIRFLOW = "from freshrank.startup import start_lean; start_lean(); from airflow.__main__ import main; main()"


def airflow_command(*arguments: str) -> list[str]:
    return [sys.executable, "-P", "-c", _AIRFLOW, *arguments]


def attended_run(day: Period, full_retrain: bool) -> dict[str, object]:
    return {"day": day, "full_retrain": full_retrain, "attended": True}


class LocalAirflow:
    """An Airflow on a SQLite database under the freshrank home."""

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

        passwords = self._secret("passwords.json", json.dumps({USER: secrets.token_urlsafe(12)}))
        self.password: str = json.loads(passwords)[USER]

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
                with self._process(airflow_command(*arguments), stdout=None) as process:
                    if process.wait():
                        raise FreshrankError(f"`airflow {' '.join(arguments[:2])}` failed. See {self.log_file}.")
            self._marker.write_text(self._slots)

    @contextmanager
    def running(self, pipeline: str) -> Iterator[RunDay]:
        """Yield what runs the DAG for a day, to its end. The journal tells how that went."""
        command = [sys.executable, "-P", "-m", "freshrank_airflow.attended", dag_id(pipeline)]
        with self._process(command, stdout=subprocess.PIPE) as process:

            def run_day(day: Period, full_retrain: bool, tick: Callable[[], None]) -> None:
                assert process.stdin
                assert process.stdout
                with suppress(BrokenPipeError):
                    process.stdin.write(json.dumps(attended_run(day, full_retrain)).encode() + b"\n")
                while not select.select([process.stdout], [], [], 0.25)[0]:
                    tick()
                process.stdout.readline()

            yield run_day

    @contextmanager
    def _process(self, command: list[str], stdout: int | None) -> Iterator[subprocess.Popen[bytes]]:
        with (
            self.log_file.open("ab") as log,
            subprocess.Popen(
                command,
                bufsize=0,
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=stdout or log,
                stderr=log,
                start_new_session=True,
            ) as process,
        ):
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)


class Scheduler:
    """Submits runs to the scheduler, so that they wait their turn behind the others."""

    def __init__(self, url: str, password: str) -> None:
        self._http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self._login = {"username": USER, "password": password}

    def takes(self, pipeline: str) -> bool:
        """Say whether the scheduler would run this pipeline. It leaves the runs of a paused DAG queued."""
        dag = self.call("GET", f"/dags/{dag_id(pipeline)}")
        return bool(dag) and not (dag["is_paused"] or dag["is_stale"])

    def run_day(self, pipeline: str, day: Period, full_retrain: bool, tick: Callable[[], None]) -> None:
        runs = f"/dags/{dag_id(pipeline)}/dagRuns"
        begun = self.call("POST", runs, {"logical_date": None, "conf": attended_run(day, full_retrain)})
        run = f"{runs}/{quote(begun['dag_run_id'], safe='')}"
        try:
            while self.call("GET", run)["state"] in ("queued", "running"):
                tick()
                time.sleep(1)
        except KeyboardInterrupt:
            with suppress(FreshrankError):
                self.call("PATCH", run, {"state": "failed"})
            raise

    def call(self, method: str, path: str, body: object = None) -> Any:
        """Call Airflow's REST API. Return the reply's JSON, or None if the resource does not exist."""
        try:
            if "Authorization" not in self._http.headers:
                token = self._http.post("/auth/token", json=self._login).raise_for_status().json()["access_token"]
                self._http.headers["Authorization"] = f"Bearer {token}"
            reply = self._http.request(method, f"/api/v2{path}", json=body)
            return None if reply.status_code == httpx.codes.NOT_FOUND else reply.raise_for_status().json()
        except httpx.HTTPError as error:
            raise FreshrankError(
                f"Airflow failed: {error_summary(error)}. Run `freshrank up` or `freshrank down`."
            ) from None
