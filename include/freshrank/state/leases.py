"""Leases: locks in the database for work that outlasts a transaction.

A holder renews its lease from a thread. Others take the lease over when it has expired, or at once if they can see
that its process has died. Every transaction checks the leases that its context holds, so a holder that only stalled
cannot write afterwards.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import cache
from pathlib import Path

import psutil
import sqlalchemy as sa

from freshrank.errors import FreshrankError
from freshrank.state.database import Database, held_leases
from freshrank.state.tables import leases

LEASE_SECONDS = 60.0
POLL_SECONDS = 0.05
# Expiry is judged by the database's clock, because the hosts' clocks may disagree.
_NOW = {
    "sqlite": "(julianday('now') - 2440587.5) * 86400",
    "postgresql": "CAST(extract(epoch FROM clock_timestamp()) AS double precision)",
    "mysql": "CAST(unix_timestamp(now(6)) AS double)",
}


class LeaseBusyError(FreshrankError):
    """Another process holds the lease."""


@contextmanager
def lease(database: Database, name: str, wait: bool = True) -> Iterator[str]:
    """Hold the lease of this name for the block, and yield its token."""
    token, done = uuid.uuid4().hex, threading.Event()
    while not _acquire(database, name, token):
        if not wait:
            raise LeaseBusyError(f"Another process holds the lease {name} of {database.pipeline}.")
        time.sleep(POLL_SECONDS)

    def renew() -> None:
        while not done.wait(LEASE_SECONDS / 6):
            with suppress(FreshrankError):
                database.update(leases, leases.c.token == token, expires=_now(database) + LEASE_SECONDS)

    threading.Thread(target=renew, daemon=True).start()
    try:
        with fenced_by(database, token):
            yield token
    finally:
        done.set()
        with suppress(FreshrankError):  # The lease then expires by itself.
            Context().run(database.delete, leases, leases.c.token == token)


@contextmanager
def fenced_by(database: Database, token: str) -> Iterator[None]:
    """Let the block write only for as long as the lease with this token lasts. Another process may hold it."""
    entry = {(database.engine, database.pipeline, token)}
    held_leases.set(held_leases.get() | entry)
    try:
        yield
    finally:
        held_leases.set(held_leases.get() - entry)


def is_held(database: Database, name: str) -> bool:
    query = database.select(leases, "machine", "pid").where(leases.c.name == name, leases.c.expires > _now(database))
    return any(machine != _machine() or _is_running(pid) for machine, pid in database.rows(query))


def _acquire(database: Database, name: str, token: str) -> bool:
    if is_held(database, name):
        return False
    with database.transaction():
        if is_held(database, name):
            return False
        database.delete(leases, leases.c.name == name)
        ((now,),) = database.rows(sa.select(_now(database)))
        holder = {"token": token, "machine": _machine(), "pid": os.getpid()}
        database.insert(leases, {"name": name, "expires": now + LEASE_SECONDS, **holder})
    return True


def _now(database: Database) -> sa.ColumnElement[float]:
    return sa.literal_column(f"({_NOW[database.engine.dialect.name]})", sa.Double[float]())


@cache
def _machine() -> str:
    """Name the processes that can see each other's ids: those of one boot and one container."""
    boot, namespace = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/pid")
    return f"{boot.read_text().strip()} {namespace.readlink()}" if namespace.exists() else socket.gethostname()


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return bool(psutil.pid_exists(pid))
