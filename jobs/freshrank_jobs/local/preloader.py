"""Imports the frameworks once, while Airflow and Spark start, and then forks the server and each stage."""

import gc
import importlib
import os
import signal
import socket
from typing import NoReturn

from freshrank.clients.registry import configure_mlflow
from freshrank.startup import exit_with_parent, start_lean
from freshrank_jobs.local.standby import Caller

# Importing these must start no work of TensorFlow's or DuckDB's, because a fork has none of their threads.
MODULES = (
    "freshrank_jobs.training.learning",
    "freshrank_jobs.training.evaluating",
    "freshrank_jobs.training.live_scoring",
    "freshrank_jobs.server.rest",
    "freshrank_jobs.report.publishing",
    *(
        f"freshrank_jobs.stages.{name}"
        for name in ("check", "monitor", "plan", "train", "evaluate", "gate", "register", "deploy")
    ),
    "mlflow.pyfunc",
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.store.model_registry.sqlalchemy_store",
    "uvicorn",
)


def _serve(listener: socket.socket) -> NoReturn:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The keepers need no reaping.
    while True:
        with listener.accept()[0] as connection:
            if not os.fork():
                listener.close()
                _keep(Caller(connection))


def _keep(caller: Caller) -> NoReturn:
    """Fork the process that the caller asks for, and tell how it has ended, even if a signal ended it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (child := os.fork()):
        os._exit(caller.run())
    caller.when_gone(lambda: os.kill(child, signal.SIGKILL))
    caller.tell_and_exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


if __name__ == "__main__":
    start_lean()
    exit_with_parent()
    configure_mlflow()
    for name in MODULES:
        importlib.import_module(name)
    gc.freeze()  # Otherwise each fork's collector would write to every object, and so copy all pages.
    _serve(socket.socket(fileno=0))
