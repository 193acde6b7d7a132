"""Everything that one pipeline has stored."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from freshrank.errors import DamagedError
from freshrank.periods import Period
from freshrank.records.manifest import MANIFEST, Manifest
from freshrank.state import leases
from freshrank.state.blobs import Blob, BlobStore
from freshrank.state.database import Database
from freshrank.state.documents import Documents
from freshrank.storage.location import Location, Remote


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
        return leases.lease(self.database, name, wait)

    def is_leased(self, name: str) -> bool:
        return leases.is_held(self.database, name)


class PublishedRecords:
    """Finds the folder of each day's records, wherever it was published, and remembers it."""

    def __init__(self, workspace: Workspace) -> None:
        self._locate = cache(lambda day, revision: workspace.revision(day, revision).location)

    def joinpath(self, day: Period, revision: str, /) -> Location:
        return self._locate(day, revision)
