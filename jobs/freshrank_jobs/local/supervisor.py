"""Runs the stack's services under supervisord, which starts each one again when it dies."""

import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xmlrpc.client import ServerProxy

from supervisor.xmlrpc import SupervisorTransport

from freshrank_jobs.local.processes import Service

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
