"""Opens everything that one pipeline has stored: its rows in the database, and its blobs."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import sqlalchemy as sa

from freshrank.errors import DamagedError, InputError
from freshrank.periods import Period
from freshrank.records.manifest import MANIFEST, Manifest
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.spec.loading import as_yaml
from freshrank.state.blobs import Blob, BlobStore
from freshrank.state.database import Database, is_held, lease
from freshrank.state.documents import Documents
from freshrank.storage.documents import Document, digest
from freshrank.storage.files import staged_file
from freshrank.storage.location import Location, Remote

SQLITE_FILE = "state.db"
# This file stops a process that lacks FRESHRANK_DATABASE_URL from going on with the state that was left behind.
_MOVED = "state-moved"
# Only release 0.1 made these folders, in which it kept its state as JSON files.
_JSON_FOLDERS = ("journal", "windows", "releases", "quarantine", "deadlines", "incidents", "checks", "claims")
# A file holds back this much disk space, so that housekeeping can write to SQLite when the disk is full.
RESERVE_BYTES = 2 << 20


@dataclass(frozen=True)
class Workspace:
    """Get one from `open_workspace`."""

    database: Database
    root: Path  # the pipeline's folder on the local disk
    bulk: Remote | None = None  # its folder on HDFS or S3, for new blobs

    @property
    def name(self) -> str:
        return self.database.pipeline

    @property
    def documents(self) -> Documents:
        return Documents(self.database)

    @property
    def blobs(self) -> BlobStore:
        return BlobStore(self.database, self.root, self.bulk)

    @property
    def records(self) -> "PublishedRecords":
        return PublishedRecords(self)

    @property
    def rejected(self) -> Location:
        """The folder in which unusable rows are kept."""
        return (self.bulk or self.root) / "rejected"

    def revision(self, day: Period, revision: str) -> Blob:
        """Return the blob with the records of one revision of a day."""
        return self.blobs[f"records/{day}/{revision}"]

    def manifest(self, day: Period, revision: str) -> Manifest:
        records = self.revision(day, revision)
        try:
            return Manifest.read(records.location / MANIFEST)
        except DamagedError as error:
            raise DamagedError(f"{error} Or delete {records} and run again, which extracts that day anew.") from None

    def transaction(self) -> AbstractContextManager[object]:
        return self.database.transaction()

    def lease(self, name: str, wait: bool = True) -> AbstractContextManager[str]:
        return lease(self.database, name, wait)

    def is_leased(self, name: str) -> bool:
        return is_held(self.database, name)


class PublishedRecords:
    """Finds the folder of each day's records, wherever it was published, and remembers it."""

    def __init__(self, workspace: Workspace) -> None:
        self._locate = cache(lambda day, revision: workspace.revision(day, revision).location)

    def joinpath(self, day: Period, revision: str, /) -> Location:
        return self._locate(day, revision)


def open_workspace(settings: Settings, name: str) -> Workspace:
    """Open a pipeline's state, and bring it up to date on first use."""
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
        from freshrank.state.upgrade import import_earlier_state  # It needs every kind of document.

        is_imported = import_earlier_state(workspace, sqlite if has_sqlite else None)
        if is_imported and not is_default and not (root / _MOVED).exists():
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


def has_json_state(root: Path) -> bool:
    return any((root / name).is_dir() for name in _JSON_FOLDERS)


def keep_reserve(storage: Path) -> None:
    """Write the reserve if it is missing and there is room for it."""
    if storage.is_dir() and not (storage / ".reserve").exists():
        with suppress(OSError), staged_file(storage / ".reserve") as attempt:
            attempt.write_bytes(os.urandom(RESERVE_BYTES))  # Zeros would take no space on a compressing disk.


@contextmanager
def using_reserve(storage: Path) -> Iterator[None]:
    """Free the reserve for the block, and write it again afterwards."""
    (storage / ".reserve").unlink(missing_ok=True)
    try:
        yield
    finally:
        keep_reserve(storage)


class SpecText(Document):
    """A spec with its paths filled in, for a process that does not see Airflow's DAG bundle, such as a pod.

    It is named by its digest, so an edit does not reach work that has begun.
    """

    KIND = "spec_text"

    yaml: str


class Catalog(Document):
    """The specs that Airflow last found, by their files, and what is wrong with the others."""

    KIND = "catalog"

    specs: dict[str, Spec]
    problems: list[str]


def store_spec(workspace: Workspace, spec: Spec) -> str:
    workspace.documents.put(name := digest(text := as_yaml(spec)), SpecText(yaml=text))
    return name


def stored_spec(workspace: Workspace, name: str) -> str:
    if (stored := workspace.documents.get(SpecText, name)) is None:
        raise InputError(
            f"Airflow's state database is not the one at {workspace.database.address}, which this process uses. "
            "Give both the same FRESHRANK_DATABASE_URL."
        )
    return stored.yaml
