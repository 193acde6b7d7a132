"""Stands in for `python -m MODULE ARGUMENTS`, and hands the work to a process that `freshrank run` has started early.

That process gets this one's open files, folder and environment, and ends if this one does. Its exit code is passed on.
"""

import json
import os
import signal
import socket
import sys
from pathlib import Path

from freshrank.startup import exit_with_parent

# While there is such a process, one of these variables names its socket.
PRELOADER, SPARK_STANDBY = "_FRESHRANK_PRELOADER", "_FRESHRANK_SPARK_STANDBY"


def module_command(module: str, *arguments: str, through: str = PRELOADER) -> list[str]:
    """Return the command line that runs a module, through the process that is standing by if there is one."""
    stand_in = ["freshrank.preloaded", os.environ[through]] if through in os.environ else []
    return [sys.executable, "-P", "-m", *stand_in, module, *arguments]


def main(address: str, *argv: str) -> None:
    exit_with_parent()
    # The listing has a descriptor of its own, which is closed again before it is looked at.
    files = [int(path.name) for path in list(Path("/proc/self/fd").iterdir()) if path.exists()]
    environment = {name: value for name, value in os.environ.items() if name not in (PRELOADER, SPARK_STANDBY)}
    request = {"argv": argv, "folder": str(Path.cwd()), "environment": environment, "files": files}
    with socket.socket(socket.AF_UNIX) as standby:
        try:
            standby.connect(address)
            socket.send_fds(standby, [b"\n"], files)
            standby.sendall(json.dumps(request).encode() + b"\n")
            code = int(standby.makefile().readline())
        except (OSError, ValueError):
            sys.exit("The process that was to run this has died. See standby.log in the logs of FRESHRANK_HOME.")
    if code < 0:
        signal.raise_signal(-code)
    sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
