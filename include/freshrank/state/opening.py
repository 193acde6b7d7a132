"""Opens a pipeline's state, and brings it up to date on first use."""

from pathlib import Path

import sqlalchemy as sa

from freshrank.errors import PermanentError
from freshrank.settings import Settings
from freshrank.state import tables
from freshrank.state.database import Database
from freshrank.state.json_import import has_json_state, import_json_state
from freshrank.state.reserve import keep_reserve
from freshrank.state.workspace import Workspace
from freshrank.storage.location import Remote

SQLITE_FILE = "state.db"
_ROWS_A_COPY = 1000


def open_workspace(settings: Settings, name: str) -> Workspace:
    database = open_database(settings, name)
    bulk = Remote.parse(settings.bulk_storage) / name if settings.bulk_storage else None
    workspace = Workspace(database, settings.storage / name, bulk)
    # A team that sets FRESHRANK_DATABASE_URL later on takes its history along.
    sqlite = settings.storage / SQLITE_FILE
    has_sqlite = database.address != str(sqlite) and sqlite.exists()
    if (has_sqlite or has_json_state(workspace.root)) and not _is_imported(database):
        _import(workspace, Database.connect(_sqlite_url(sqlite), name) if has_sqlite else None)
    return workspace


def open_database(settings: Settings, pipeline: str) -> Database:
    if settings.database_url:
        return Database.connect(settings.database_url.get_secret_value(), pipeline)
    if not (sqlite := settings.storage / SQLITE_FILE).exists():
        settings.storage.mkdir(parents=True, exist_ok=True)
        keep_reserve(settings.storage)
    return Database.connect(_sqlite_url(sqlite), pipeline)


def _sqlite_url(path: Path) -> str:
    return sa.URL.create("sqlite", database=str(path)).render_as_string()


def _is_imported(database: Database) -> bool:
    return any(imported for (imported,) in database.rows(database.select(tables.pipelines, "imported")))


def _import(workspace: Workspace, sqlite: Database | None) -> None:
    """Copy the earlier state in one transaction, and leave its files as they are."""
    database = workspace.database
    with database.transaction():
        if _is_imported(database):
            return
        if sqlite and sqlite.rows(sqlite.select(tables.pipelines)):
            _require_unused(workspace, sqlite.address)
            _copy(sqlite, database)
        elif has_json_state(workspace.root):
            _require_unused(workspace, workspace.root)
            import_json_state(workspace)
        database.update(tables.pipelines, imported=True)


def _require_unused(workspace: Workspace, source: object) -> None:
    database = workspace.database
    if database.rows(database.select(tables.versions, "number").limit(1)):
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
