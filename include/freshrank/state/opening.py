"""Opens a pipeline's state, and brings it up to date on first use."""

from pathlib import Path

import sqlalchemy as sa

from freshrank.errors import InputError, PermanentError
from freshrank.settings import Settings
from freshrank.state import tables
from freshrank.state.database import Database
from freshrank.state.json_import import has_json_state, import_json_state
from freshrank.state.reserve import keep_reserve
from freshrank.state.workspace import Workspace
from freshrank.storage.files import staged_file
from freshrank.storage.location import Remote

SQLITE_FILE = "state.db"
# This file stops a process that lacks FRESHRANK_DATABASE_URL from going on with the state that was left behind.
_MOVED = "state-moved"
_ROWS_A_COPY = 1000


def open_workspace(settings: Settings, name: str) -> Workspace:
    root, sqlite = settings.storage / name, settings.storage / SQLITE_FILE
    if not settings.database_url and (root / _MOVED).exists():
        raise InputError(
            f"The state of {name} has been moved to {(root / _MOVED).read_text(encoding='utf-8')}. "
            "Set FRESHRANK_DATABASE_URL to that database."
        )
    database = open_database(settings, name)
    bulk = Remote.parse(settings.bulk_storage) / name if settings.bulk_storage else None
    workspace, is_default = Workspace(database, root, bulk), database.address == str(sqlite)
    # A team that sets FRESHRANK_DATABASE_URL later on takes its history along.
    has_sqlite = not is_default and sqlite.exists()
    if has_sqlite or has_json_state(root):
        if not _is_imported(database):
            _import(workspace, Database.connect(sqlite_url(sqlite), name) if has_sqlite else None)
        if not is_default and not (root / _MOVED).exists() and _is_imported(database):
            with staged_file(root / _MOVED) as attempt:
                attempt.write_text(database.address, encoding="utf-8")
    return workspace


def open_database(settings: Settings, pipeline: str) -> Database:
    if settings.database_url:
        return Database.connect(settings.database_url.get_secret_value(), pipeline)
    if not (sqlite := settings.storage / SQLITE_FILE).exists():
        settings.storage.mkdir(parents=True, exist_ok=True)
        keep_reserve(settings.storage)
    return Database.connect(sqlite_url(sqlite), pipeline)


def sqlite_url(path: Path) -> str:
    return sa.URL.create("sqlite", database=str(path)).render_as_string()


def _is_imported(database: Database) -> bool:
    return any(imported for (imported,) in database.rows(database.select(tables.pipelines, "imported")))


def _import(workspace: Workspace, sqlite: Database | None) -> None:
    """Copy the earlier state in one transaction, and leave its files as they are."""
    database = workspace.database
    with database.transaction():
        if _is_imported(database):
            return
        if sqlite and (_is_imported(sqlite) or _has_rows(sqlite, tables.versions)):
            _require_unused(workspace, sqlite.address)
            _copy(sqlite, database)
        elif has_json_state(workspace.root):
            _require_unused(workspace, workspace.root)
            import_json_state(workspace)
        else:
            # This file has no version, so the history may still come from another machine's.
            is_unused = not (_has_rows(database, tables.documents) or _has_rows(database, tables.versions))
            if sqlite and is_unused and _has_rows(sqlite, tables.documents):
                _copy(sqlite, database)
            return
        database.update(tables.pipelines, imported=True)


def _has_rows(database: Database, table: sa.Table) -> bool:
    return bool(database.rows(database.select(table, "pipeline").limit(1)))


def _require_unused(workspace: Workspace, source: object) -> None:
    database = workspace.database
    if _has_rows(database, tables.versions):
        raise PermanentError(
            f"Both {source} and the database at {database.address} hold a history of {workspace.name}. To go on with "
            "the database's, point FRESHRANK_STORAGE at an empty folder. For the other, use an empty database."
        )


def _copy(source: Database, target: Database) -> None:
    for table in tables.metadata.sorted_tables:
        if table not in (tables.pipelines, tables.leases):
            target.delete(table)
            with source.engine.connect() as connection:
                for rows in connection.execute(source.select(table)).mappings().partitions(_ROWS_A_COPY):
                    target.insert(table, *map(dict, rows))
