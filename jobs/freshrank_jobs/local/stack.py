"""Runs Airflow, MLflow and the model server on loopback, under supervisord, which starts each again when it dies."""

import shlex
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from xmlrpc.client import ServerProxy

import httpx
from filelock import FileLock
from supervisor.xmlrpc import SupervisorTransport

from freshrank.clients.registry import OFFLINE, Registry
from freshrank.errors import FreshrankError, PermanentError
from freshrank.operations.watchdog import airflow_problem
from freshrank.settings import LOOPBACK, Settings
from freshrank_jobs.local.airflow import LocalAirflow, airflow_command
from freshrank_jobs.local.services import Ports, Service, Stack, record_file, recorded_stack, stop

PATIENCE_SECONDS = 300
_TUNING = {
    "AIRFLOW__CORE__PARALLELISM": "6",
    "AIRFLOW__DAG_PROCESSOR__PARSING_PROCESSES": "1",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # It takes 14 processes and 3 GB.
}
# The scheduler starts tasks before the API server listens, and that server's first answer to a task takes seconds.
# Airflow's defaults would fail such a task after 4 to 15 s. With these it waits for two minutes.
WAITING_FOR_THE_API = {
    "AIRFLOW__WORKERS__EXECUTION_API_RETRIES": "60",
    "AIRFLOW__WORKERS__EXECUTION_API_RETRY_WAIT_MAX": "2",
    "AIRFLOW__WORKERS__EXECUTION_API_RETRY_WAIT_MIN": "2",
    "AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "30",
}
# When a service dies, this shell kills the workers that it leaves behind, which would keep its port from the next one.
_WITH_WORKERS = """sh -c '"$@"; kill -KILL 0' service"""

_CONFIG = """\
[supervisord]
nodaemon = true
silent = true
logfile = %(ENV__FRESHRANK_LOGS)s/supervisor.log
pidfile = %(here)s/pid

[unix_http_server]
file = %(here)s/socket
chmod = 0700

[rpcinterface:supervisor]
supervisor.rpcinterface_factory = supervisor.rpcinterface:make_main_rpcinterface
"""
_PROGRAM = """
[program:{name}]
command = {shell} %(ENV__FRESHRANK_COMMAND_{number})s
autorestart = true
startretries = 1000000
stopasgroup = true
redirect_stderr = true
stdout_logfile = %(ENV__FRESHRANK_LOGS)s/{name}.log
"""


def up(settings: Settings, ports: Ports, tell: Callable[[str], None]) -> Stack:
    """Start the stack. One that is running is left as it is, and one whose supervisor has died is started anew."""
    with FileLock(settings.home / ".stack-lock"):
        if (stack := recorded_stack(settings)) and stack.is_running:
            tell("It is up already. For other ports or settings, run `freshrank down` first.")
            return stack
        _stop(settings)
        unneeded = {"mlflow"} if settings.mlflow_store.startswith("http") else set()
        unneeded |= {"serving", "grpc"} if settings.serving_url else set()
        stack = Stack(ports=_claim(ports, unneeded), pipelines=settings.pipelines)
        try:
            return _start(settings, stack, unneeded, tell)
        except BaseException:
            _stop(settings)
            raise


def down(settings: Settings) -> bool:
    """Stop the stack, and return whether there was anything to stop."""
    with FileLock(settings.home / ".stack-lock"):
        return _stop(settings)


def _stop(settings: Settings) -> bool:
    if stack := recorded_stack(settings):
        stop(stack.processes)
        if stack.control_folder:
            shutil.rmtree(stack.control_folder, ignore_errors=True)
        record_file(settings).unlink()
    return stack is not None


def _claim(ports: Ports, unneeded: set[str]) -> Ports:
    """Check that each port is free, and pick a free one for each that is 0."""
    listeners: dict[str, socket.socket] = {}
    try:
        for name, port in ports:
            try:
                listeners[name] = socket.create_server((LOOPBACK, 0 if name in unneeded else port))
            except OSError as error:
                raise PermanentError(
                    f"Port {port} is not free ({error.strerror.partition(' (')[0] if error.strerror else error}). "
                    f"Stop what has it, or pick another with --{name}-port."
                ) from None
        return Ports(**{name: listener.getsockname()[1] for name, listener in listeners.items()})
    finally:
        for listener in listeners.values():
            listener.close()


def _start(settings: Settings, stack: Stack, unneeded: set[str], tell: Callable[[str], None]) -> Stack:
    ports, airflow = stack.ports, LocalAirflow(settings, settings.pipelines, settings.serving_url)
    if not airflow.is_ready:
        tell("Setting up Airflow's database, which is done once")
        airflow.prepare()
    python = [sys.executable, "-P", "-m"]
    commands = {
        "api-server": airflow_command("api-server"),
        "scheduler": airflow_command("scheduler", "--skip-serve-logs"),
        "dag-processor": airflow_command("dag-processor"),
        "triggerer": airflow_command("triggerer", "--skip-serve-logs"),
    }
    addresses, pages = {"FRESHRANK_AIRFLOW_URL": settings.airflow_url or stack.url("airflow")}, []
    if "mlflow" not in unneeded:
        Registry(settings, "")  # Makes the tables, which the server and a first task must not do at once.
        commands["mlflow"] = [
            *python,
            "mlflow",
            "server",
            "--workers=1",
            f"--host={LOOPBACK}",
            f"--port={ports.mlflow}",
        ]
        addresses["FRESHRANK_MLFLOW_URL"] = settings.mlflow_url or stack.url("mlflow")
        pages.append(f"{stack.url('mlflow')}/health")
    if "serving" not in unneeded:
        commands["server"] = [
            *python,
            "freshrank_jobs.cli",
            "serve",
            f"--port={ports.serving}",
            f"--grpc-port={ports.grpc}",
        ]
        addresses["FRESHRANK_SERVING_URL"] = stack.url("serving")
        pages.append(f"{stack.url('serving')}/v1/models/any")
    environment = airflow.environment | OFFLINE | _TUNING | WAITING_FOR_THE_API | addresses
    environment |= {
        "AIRFLOW__API__PORT": str(ports.airflow),
        "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{stack.url('airflow')}/execution/",
        "MLFLOW_BACKEND_STORE_URI": settings.mlflow_store,
        "MLFLOW_ARTIFACTS_DESTINATION": str(settings.home / "mlflow/artifacts"),
    }
    tell(f"Starting {', '.join(commands)}. Their logs are in {airflow.log_file.parent}")
    folder = Path(tempfile.mkdtemp(prefix="freshrank-up-"))  # A socket's path must be short, and a home's may not be.
    supervisor = start_supervisor(folder, commands, environment, settings.log_file("supervisor"))
    stack = stack.model_copy(update={"services": list(commands), "processes": [supervisor], "control_folder": folder})
    stack.write(record_file(settings))
    _await(settings, stack, folder, pages)
    return stack


def _await(settings: Settings, stack: Stack, control_folder: Path, pages: list[str]) -> None:
    give_up = time.monotonic() + PATIENCE_SECONDS
    while problem := airflow_problem(stack.url("airflow")) or next(filter(None, map(_unreachable, pages)), None):
        died = [name for name, state in service_states(control_folder).items() if state["stop"] or state["spawnerr"]]
        for name in died if stack.is_running else ["supervisor"]:
            last_line = settings.log_file(name).read_text(errors="replace").strip().rpartition("\n")[2]
            raise FreshrankError(f"The {name} did not start: {last_line} (from {settings.log_file(name)})")
        if time.monotonic() > give_up:
            raise FreshrankError(f"{problem} See the logs in {settings.home / 'logs'}.")
        time.sleep(2)


def _unreachable(url: str) -> str | None:
    try:
        httpx.get(url, timeout=5, trust_env=False, verify=False)
    except httpx.HTTPError:
        return f"Nothing answers at {url}."
    return None


def start_supervisor(
    folder: Path, commands: Mapping[str, list[str]], environment: Mapping[str, str], log_file: Path
) -> Service:
    """Start supervisord with its config and socket in `folder`. The services log to files beside `log_file`."""
    # Paths reach the config through the environment, because its format has no way to quote them.
    variables = {
        f"_FRESHRANK_COMMAND_{number}": shlex.join(command) for number, command in enumerate(commands.values())
    }
    variables["_FRESHRANK_LOGS"] = str(log_file.parent)
    programs = (_PROGRAM.format(name=name, shell=_WITH_WORKERS, number=at) for at, name in enumerate(commands))
    (folder / "supervisord.conf").write_text(_CONFIG + "".join(programs), encoding="utf-8")
    command = [sys.executable, "-P", "-m", "supervisor.supervisord", "-c", str(folder / "supervisord.conf")]
    return Service.start(command, {**environment, **variables}, log_file)


def service_states(folder: Path) -> dict[str, dict[str, Any]]:
    """Ask supervisord about each service. Return nothing while it does not answer."""
    transport = SupervisorTransport(None, None, f"unix://{folder}/socket")
    try:
        found: Any = ServerProxy("http://localhost", transport).supervisor.getAllProcessInfo()
    except OSError:
        return {}
    finally:
        transport.close()
    return {state["name"]: state for state in found}
