"""Starts local Spark for one day's extraction while Airflow starts, and then runs that stage: `MODULE SPEC DAY`."""

import os
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from freshrank.clients.spark import jvm_bytes
from freshrank.settings import load_settings
from freshrank.spec.loading import load_spec
from freshrank.startup import exit_with_parent, start_lean
from freshrank.state.datasets import find_input_files, is_extracted
from freshrank.state.opening import open_workspace
from freshrank_jobs.extract.engine import Engine
from freshrank_jobs.local.spark_session import start_local_spark
from freshrank_jobs.local.standby import Caller
from freshrank_jobs.spark_session import session, spark_context


def main(spec_file: Path, day: str) -> None:
    settings, size = load_settings(), 0
    with suppress(Exception):  # The tasks will meet the same error, and report it.
        spec = load_spec(spec_file)
        workspace = open_workspace(settings, spec.name)
        size = jvm_bytes(spec.logs, (files := find_input_files(workspace, spec, day)).size)
        if not is_extracted(workspace, files):
            start_local_spark(settings, size)
            Engine(partial(spark_context, spec.name)).warm_up(files.size)
            if size:  # Most of a small job's time goes to loading the classes that any SQL needs.
                session(spec.name).range(0, 2, 1, 2).repartition("id").mapInArrow(
                    lambda rows: rows, "id long"
                ).collect()
    with socket.socket(fileno=os.dup(0)) as listener:
        caller = Caller(listener.accept()[0])
    caller.when_gone(lambda: os._exit(1))
    caller.tell_and_exit(caller.run(first=lambda: start_local_spark(settings, size)))


if __name__ == "__main__":
    start_lean()
    exit_with_parent()
    main(Path(sys.argv[1]), sys.argv[2])
