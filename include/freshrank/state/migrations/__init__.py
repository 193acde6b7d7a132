"""Brings the database's tables to the newest revision, with Alembic."""

import sqlalchemy as sa

from freshrank.errors import NewerFormatError
from freshrank.state.tables import REVISION, REVISION_TABLE


def migrate(connection: sa.Connection) -> None:
    """Apply the missing revisions. Several processes may call this at once, and it is safe to kill."""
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
