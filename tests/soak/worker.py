"""A process that keeps TensorFlow and Spark loaded, and does at a simulated time whatever the soak sends it."""

import logging
import multiprocessing
import os
import signal
from contextlib import suppress
from itertools import count

import sqlalchemy as sa
import time_machine

from freshrank.errors import FreshrankError
from freshrank.state.tables import leases


class KilledError(Exception):
    pass


class Worker:
    def __init__(self, log):
        self._log, self._process = log, None

    def call(self, now, function, *arguments, killed_at_write=None):
        """With `killed_at_write`, the process and its Spark get SIGKILL before that write to the state."""
        if self._process is None:
            self._pipe, theirs = multiprocessing.Pipe()
            self._process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs, self._log))
            self._process.start()
            theirs.close()
        self._pipe.send((now, function, arguments, killed_at_write))
        try:
            result = self._pipe.recv()
        except EOFError:
            assert (self.stop(), bool(killed_at_write)) == (-signal.SIGKILL, True), self._log.read_text()[-3000:]
            raise KilledError from None
        if isinstance(result, Exception):
            raise result
        return result

    def stop(self):
        process, self._process = self._process, None
        if process:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        return process and process.exitcode


def _serve(pipe, log):
    from freshrank.settings import Settings
    from freshrank_jobs.spark import local_session

    os.setsid()
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("freshrank").setLevel(logging.INFO)
    local_session(Settings(home=log.parent), 0)
    while True:
        now, function, arguments, fatal = pipe.recv()

        def on_statement(connection, statement, *_, writes=count(1), fatal=fatal):  # noqa: B008
            is_ours = connection.engine.url.database == "state" and getattr(statement, "is_dml", False)
            if is_ours and statement.table is not leases and next(writes) == fatal:
                os.killpg(0, signal.SIGKILL)

        sa.event.listen(sa.Engine, "before_execute", on_statement)
        try:
            with time_machine.travel(now):
                pipe.send(function(*arguments))
        except (FreshrankError, OSError) as error:
            pipe.send(error)
        finally:
            sa.event.remove(sa.Engine, "before_execute", on_statement)
