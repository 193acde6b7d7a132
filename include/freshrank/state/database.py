"""Connections to the state database, and transactions on one pipeline's rows."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import sqlalchemy as sa

from freshrank.errors import FreshrankError, InputError, LeaseLostError, error_summary
from freshrank.state import tables
from freshrank.state.migrations import migrate, revision_of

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
            if revision_of(connection) != tables.REVISION:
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

    def select(self, table: sa.Table, *columns: str) -> sa.Select[*tuple[Any, ...]]:
        """Start a query of this pipeline's rows: these columns, or all but `pipeline`."""
        chosen = [table.c[name] for name in columns] or [column for column in table.c if column.name != "pipeline"]
        return sa.select(*chosen).where(table.c.pipeline == self.pipeline)

    def rows(self, query: sa.Executable) -> Sequence[sa.Row[*tuple[Any, ...]]]:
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
        table = tables.pipelines
        lock = table.update().where(table.c.pipeline == self.pipeline).values(imported=table.c.imported)
        while not connection.execute(lock).rowcount:
            try:
                connection.execute(table.insert().values(pipeline=self.pipeline, imported=False))
                connection.commit()
            except sa.exc.IntegrityError:  # Another process has just added the row.
                connection.rollback()

    def _require_leases(self) -> None:
        ours = {token for *owner, token in held_leases.get() if owner == [self.engine, self.pipeline]}
        if ours and not ours <= {token for (token,) in self.rows(self.select(tables.leases, "token"))}:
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
