"""Connections to the state database, transactions on one pipeline's rows, and leases.

A lease is a lock for work that outlasts a transaction. Its holder renews it from a thread. Others take it over when it
has expired, or at once if they can see that its process has died. Every transaction checks the leases that its context
holds, so a holder that only stalled cannot write afterwards.
"""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import psutil
import sqlalchemy as sa

from freshrank.errors import FreshrankError, InputError, LeaseLostError, NewerFormatError, error_summary
from freshrank.state.tables import REVISION, REVISION_TABLE, leases, pipelines

# A server ends a transaction that has been idle for this long, so that a stalled process does not block its pipeline.
# SQLite waits this long for another process's transaction.
TIMEOUT_SECONDS = 60
CONNECT_SECONDS = 5
_DRIVERS = {"postgresql": "postgresql+psycopg2", "mysql": "mysql+pymysql"}
_SESSION_SETUP = {
    "postgresql": f"SET idle_in_transaction_session_timeout = '{TIMEOUT_SECONDS}s'",
    "mysql": f"SET SESSION wait_timeout = {TIMEOUT_SECONDS}",
}
# The leases that this context holds, as (engine, pipeline, token). Every write checks that they are still its own.
held_leases: ContextVar[frozenset[tuple[sa.Engine, str, str]]] = ContextVar("held_leases", default=frozenset())
LEASE_SECONDS = 60.0
POLL_SECONDS = 0.05
# Expiry is judged by the database's clock, because the hosts' clocks may disagree.
_NOW = {
    "sqlite": "(julianday('now') - 2440587.5) * 86400",
    "postgresql": "CAST(extract(epoch FROM clock_timestamp()) AS double precision)",
    "mysql": "CAST(unix_timestamp(now(6)) AS double)",
}
Row = sa.Row[*tuple[Any, ...]]
Query = sa.Select[*tuple[Any, ...]]


class _OpenTransactions(threading.local):
    def __init__(self) -> None:
        self.connections: dict[Database, sa.Connection] = {}


_open = _OpenTransactions()


@dataclass(frozen=True)
class Database:
    """One pipeline's rows. Reads see committed data, or the open transaction if this thread has one."""

    engine: sa.Engine
    pipeline: str

    @classmethod
    def connect(cls, url: str, pipeline: str) -> Self:
        """Open the database, and create or upgrade its tables if need be."""
        engine = _engine(url, os.getpid())  # Pooled connections do not survive a fork.
        with _translate_errors(engine), engine.connect() as connection:
            if revision_of(connection) != REVISION:
                connection.rollback()
                migrate(connection)
        return cls(engine, pipeline)

    @property
    def address(self) -> str:
        """The database's URL without its password, or the file's path."""
        return _address(self.engine)

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """Write atomically. One pipeline's transactions take turns, and a nested one is part of the outer one.

        Raises:
            LeaseLostError: if another process has taken over a lease that this context holds.
        """
        if connection := _open.connections.get(self):
            yield connection
            return
        with _translate_errors(self.engine), self.engine.connect() as connection:
            self._lock_pipeline(connection)
            _open.connections[self] = connection
            try:
                self._require_leases()
                yield connection
                connection.commit()
            finally:
                del _open.connections[self]

    def select(self, table: sa.Table, *columns: str) -> Query:
        """Start a query of this pipeline's rows: these columns, or all but `pipeline`."""
        chosen = [table.c[name] for name in columns] or [column for column in table.c if column.name != "pipeline"]
        return sa.select(*chosen).where(table.c.pipeline == self.pipeline)

    def rows(self, query: sa.Executable) -> Sequence[Row]:
        if connection := _open.connections.get(self):
            return connection.execute(query).all()
        with _translate_errors(self.engine), self.engine.connect() as connection:
            return connection.execute(query).all()

    def insert(self, table: sa.Table, *rows: Mapping[str, object]) -> None:
        with self.transaction() as connection:
            if rows:
                connection.execute(table.insert(), [{"pipeline": self.pipeline, **row} for row in rows])

    def update(self, table: sa.Table, *conditions: sa.ColumnElement[bool], **values: object) -> int:
        """Change the rows that match, and return how many did."""
        with self.transaction() as connection:
            statement = table.update().where(table.c.pipeline == self.pipeline, *conditions).values(values)
            return connection.execute(statement).rowcount

    def delete(self, table: sa.Table, *conditions: sa.ColumnElement[bool]) -> None:
        with self.transaction() as connection:
            connection.execute(table.delete().where(table.c.pipeline == self.pipeline, *conditions))

    def _lock_pipeline(self, connection: sa.Connection) -> None:
        lock = pipelines.update().where(pipelines.c.pipeline == self.pipeline).values(imported=pipelines.c.imported)
        while not connection.execute(lock).rowcount:
            try:
                connection.execute(pipelines.insert().values(pipeline=self.pipeline, imported=False))
                connection.commit()
            except sa.exc.IntegrityError:  # Another process has just added the row.
                connection.rollback()

    def _require_leases(self) -> None:
        tokens = {token for *owner, token in held_leases.get() if owner == [self.engine, self.pipeline]}
        if tokens and not tokens <= {token for (token,) in self.rows(self.select(leases, "token"))}:
            raise LeaseLostError("This process stalled, and another has taken over its work. Nothing more was written.")


def starts_with(column: sa.ColumnElement[str], prefix: str) -> sa.ColumnElement[bool]:
    """Match ASCII names by their beginning, as a range that an index can serve."""
    return sa.and_(column >= prefix, column < prefix + "\x7f")


@cache
def _engine(text: str, process: int) -> sa.Engine:
    try:
        url = sa.make_url(text)
        url = url.set(drivername=_DRIVERS.get(url.drivername, url.drivername))
        if url.get_backend_name() == "sqlite":
            # There is no pool and no write-ahead log, so that the file works on a shared folder and can be restored.
            return sa.create_engine(url, poolclass=sa.NullPool, connect_args={"timeout": TIMEOUT_SECONDS})
        # A server that does not answer must not use up the time that a callback has to page in.
        url = url.set(query={"connect_timeout": str(CONNECT_SECONDS), **url.query})
        engine = sa.create_engine(url, pool_pre_ping=True, pool_size=1, isolation_level="READ COMMITTED")
    except ImportError as error:
        raise InputError(
            f"FRESHRANK_DATABASE_URL needs the driver {error.name}. Install freshrank[postgres] or freshrank[mysql]."
        ) from None
    except (sa.exc.ArgumentError, ValueError):
        raise InputError(
            "FRESHRANK_DATABASE_URL cannot be read. Write it as postgresql://USER:PASSWORD@HOST:PORT/NAME, "
            "and percent-encode any @ or / in the password."
        ) from None

    @sa.event.listens_for(engine, "connect")
    def set_up_session(connection: Any, _: object) -> None:
        with closing(connection.cursor()) as cursor:
            cursor.execute(_SESSION_SETUP[engine.dialect.name])
        connection.commit()

    return engine


def _address(engine: sa.Engine) -> str:
    url = engine.url
    return str(url.database) if engine.dialect.name == "sqlite" else url.set(query={}).render_as_string()


@contextmanager
def _translate_errors(engine: sa.Engine) -> Iterator[None]:
    try:
        yield
    except sa.exc.DBAPIError as error:
        remedy = (
            "Check that its disk has room, and restore it from a backup if it is damaged"
            if engine.dialect.name == "sqlite"
            else "Check FRESHRANK_DATABASE_URL and the server"
        )
        cause = error_summary(error.orig or error).rstrip(".")
        raise FreshrankError(f"The state database at {_address(engine)} failed: {cause}. {remedy}.") from None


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


def migrate(connection: sa.Connection) -> None:
    """Apply the missing revisions with Alembic. Several processes may call this at once, and it is safe to kill."""
    from alembic import command
    from alembic.config import Config
    from alembic.util import CommandError

    lock = {
        "sqlite": "BEGIN IMMEDIATE",
        "postgresql": "SELECT pg_advisory_xact_lock(hashtext('freshrank'))",
        "mysql": "SELECT GET_LOCK('freshrank', 600)",
    }
    connection.exec_driver_sql(lock[connection.dialect.name])
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "freshrank.state:migrations")
    try:
        command.upgrade(config, "head")
        connection.commit()
    except CommandError:
        raise NewerFormatError(
            f"The state database is at revision {revision_of(connection)}, and this freshrank knows revisions up to "
            f"{REVISION}. Upgrade freshrank."
        ) from None
    finally:
        connection.invalidate()  # Closing the connection releases MySQL's lock.


def revision_of(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(REVISION_TABLE):
        return None
    return connection.exec_driver_sql(f"SELECT version_num FROM {REVISION_TABLE}").scalar()
