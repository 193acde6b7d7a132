"""Blobs: the folders of large files that hold records, checkpoints and exports.

A blob's name is its location relative to the pipeline's storage, so the storage can be moved. On a local disk a blob
is published by renaming its folder. S3 has no rename, so in bulk storage each attempt claims a folder of its own, and
publishes it by a row in the database.
"""

import json
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import sqlalchemy as sa

from freshrank.errors import DamagedError, FreshrankError
from freshrank.state.database import Database, Row, starts_with
from freshrank.state.tables import remote_blobs
from freshrank.storage.files import attempt_folder, attempt_path, flush_folder, publish_folder, scratch
from freshrank.storage.location import Location, Remote, download_files, upload_folder


@dataclass(frozen=True)
class BlobStore:
    database: Database
    root: Path
    bulk: Remote | None  # where new blobs go, if not under `root`

    def __getitem__(self, name: str) -> "Blob":
        return Blob(self, name)

    def find(self, pattern: str) -> dict["Blob", float]:
        """Return the published blobs whose names match a glob, in order, each with the time that it was written."""
        written = {}
        for path in self.root.glob(pattern):
            name = path.relative_to(self.root)
            with suppress(FileNotFoundError):
                if not any(part.startswith(".") for part in name.parts):
                    written[name.as_posix()] = path.stat().st_mtime
        for row in self.claims(remote_blobs.c.sizes.is_not(None), starts_with(remote_blobs.c.name, _stem(pattern))):
            if PurePosixPath("/", row.name).match(f"/{pattern}"):
                written[row.name] = row.claimed
        return {self[name]: written[name] for name in sorted(written)}

    def sweep(self, oldest: float) -> list[Remote]:
        """Remove the remote folders that were claimed before `oldest` and are not published. No other is touched."""
        removed = []
        for row in self.claims(remote_blobs.c.sizes.is_(None), remote_blobs.c.claimed < oldest):
            removed.append(self.place_of(row))
            removed[-1].remove_folder()
            self.database.delete(remote_blobs, remote_blobs.c.location == row.location)
        return removed

    def claims(self, *conditions: sa.ColumnElement[bool]) -> Sequence[Row]:
        return self.database.rows(self.database.select(remote_blobs).where(*conditions))

    def is_at(self, place: Remote) -> sa.ColumnElement[bool]:
        return remote_blobs.c.location == str(place).removeprefix(f"{self.bulk}/")

    def abandon(self, place: Remote) -> None:
        """Remove a folder that was claimed, unless it has been published."""
        if self.claims(self.is_at(place), remote_blobs.c.sizes.is_(None)):
            place.remove_folder()
            self.database.delete(remote_blobs, self.is_at(place))

    def place_of(self, claim: Row) -> Remote:
        """Locate a claim under the bulk storage, or under the one it was written to if it has not been moved along."""
        original: Remote = Remote.parse(claim.written_under) / claim.location
        moved = self.bulk and self.bulk / claim.location
        return moved if moved and (moved == original or moved.exists()) else original


@dataclass(frozen=True)
class Blob:
    store: BlobStore
    name: str

    def __str__(self) -> str:
        return str(self.location)

    @property
    def folder(self) -> Path:
        """Where the blob is if it is on the local disk."""
        return self.store.root / self.name

    @property
    def location(self) -> Location:
        claim = self._published()
        return self.store.place_of(claim) if claim else self.folder

    def exists(self) -> bool:
        """Tell whether the blob is published and still there, which it may not be after a restore."""
        if claim := self._published():
            return (self.store.place_of(claim) / next(iter(json.loads(claim.sizes)), "")).exists()
        return self.folder.is_dir()

    def claim(self) -> Remote | None:
        """Reserve a new folder in bulk storage for an attempt at this blob. Return None if there is no bulk storage."""
        if (bulk := self.store.bulk) is None:
            return None
        location = f"{self.name}-{uuid.uuid4().hex[:12]}"
        row = {"location": location, "name": self.name, "written_under": str(bulk), "claimed": time.time()}
        self.store.database.insert(remote_blobs, row)
        return bulk / location

    def publish(self, folder: Path, place: Remote | None, check: Callable[[], None] = lambda: None) -> None:
        """Rename `folder` into place, or upload it to a `place` that was claimed under any name.

        If the blob exists already, that one stands. `check` runs in the transaction that publishes the blob, and may
        raise to prevent that.
        """
        database, sizes = self.store.database, upload_folder(folder, place) if place else None
        stale = None if self.exists() else self._published()
        with database.transaction():
            check()
            if stale:
                database.update(remote_blobs, remote_blobs.c.location == stale.location, sizes=None)
            if place is None:
                publish_folder(folder, self.folder)
            elif not self._published():
                claim = self.store.is_at(place)
                if not database.update(remote_blobs, claim, name=self.name, sizes=json.dumps(sizes)):
                    raise FreshrankError(f"Housekeeping gave up on {place} while it was written. Run the day again.")

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Yield a folder to fill, which is then published as this blob."""
        with scratch() if self.store.bulk else attempt_folder(self.folder) as folder:
            yield folder
            if not (place := self.claim()):
                flush_folder(folder)
            self.publish(folder, place)

    def publish_copy(self, source: Path) -> None:
        if place := self.claim():
            self.publish(source, place)
            return
        with self.staged() as attempt:
            shutil.copytree(source, attempt, dirs_exist_ok=True)

    def copy_to(self, target: Path, part: str = "") -> None:
        """Copy the blob's files into `target`, or only those of its subfolder `part`, if it has that."""
        if claim := self._published():
            sizes = {name: size for name, size in json.loads(claim.sizes).items() if name.startswith(part)}
            download_files(self.store.place_of(claim), sizes, target)
        elif not part or (self.folder / part).is_dir():
            try:
                shutil.copytree(self.folder / part, target / part, dirs_exist_ok=True)
            except FileNotFoundError:
                raise DamagedError(f"{self.folder} is missing. Restore it from a backup.") from None

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        """Yield a local folder in which the blob's files can be read."""
        if not self._published():
            yield self.folder
            return
        with scratch() as copy:
            self.copy_to(copy)
            yield copy

    def unpublish(self) -> Path | None:
        """Hide the blob in one step. The caller then removes the returned folder, and sweeps the store."""
        with self.store.database.transaction():
            published = remote_blobs.c.name == self.name, remote_blobs.c.sizes.is_not(None)
            self.store.database.update(remote_blobs, *published, sizes=None, claimed=0)
            return self.folder.rename(attempt_path(self.folder)) if self.folder.exists() else None

    def discard(self) -> None:
        if hidden := self.unpublish():
            shutil.rmtree(hidden)
        self.store.sweep(oldest=1)

    def _published(self) -> Row | None:
        return next(iter(self.store.claims(remote_blobs.c.name == self.name, remote_blobs.c.sizes.is_not(None))), None)


def _stem(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern)[0]
