"""Paths on HDFS or in an object store. A failing operation is retried for a while, then raises a retryable error."""

import errno
import logging
import os
import posixpath
import re
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal, Self, TypeVar

from tenacity import Retrying, retry_if_exception, wait_exponential

from freshrank.errors import DamagedError, FreshrankError, InputError, error_summary
from freshrank.storage.files import scratch
from freshrank.storage.stores import Entry, Store, store

log = logging.getLogger("freshrank")
# The pauses between tries add up to this, which is enough for a DataNode to restart or a NameNode to fail over.
PATIENCE_SECONDS = 60
CHUNK_BYTES = 8 << 20
_URL = re.compile(
    r"(?=hdfs://[^@/]*(?:/|$)|(?:s3a?|gs)://[^@/]+(?:/|$)|abfss://[\w-]+@\w+\.)(\w+)://([\w.:@-]*)(/.*)?", re.DOTALL
)
_SETTINGS = {
    "hdfs": "HADOOP_CONF_DIR and HADOOP_USER_NAME",
    "s3": "the AWS_* variables",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "abfss": "the AZURE_* variables",
}
T = TypeVar("T")
TRANSFERS_AT_ONCE = 4


@dataclass(frozen=True, order=True)
class Remote:
    scheme: str
    authority: str
    path: str

    @classmethod
    def parse(cls, url: str) -> Self:
        if not (match := _URL.fullmatch(url)):
            raise ValueError(
                "write it as hdfs://NAMENODE:PORT/PATH, s3://BUCKET/PATH, gs://BUCKET/PATH or "
                "abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/PATH, with no user or password"
            )
        return cls(match[1].removesuffix("a"), match[2], posixpath.normpath("/" + (match[3] or "").lstrip("/")))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}{self.path}"

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parts(self) -> tuple[str, ...]:
        return PurePosixPath(str(self)).parts

    @property
    def parents(self) -> list[Self]:
        return [replace(self, path=str(parent)) for parent in PurePosixPath(self.path).parents]

    def exists(self) -> bool:
        return self._entry() is not None

    def children(self) -> dict[str, Entry]:
        return {posixpath.basename(entry.path): entry for entry in self._entries(False) if entry.path != self.path}

    def files(self) -> dict[Self, Entry]:
        """List this file, or every file below this folder."""
        top = self._entry()
        entries = [] if top is None else self._entries(True) if top.is_folder else [top]
        return {replace(self, path=entry.path): entry for entry in entries if not entry.is_folder}

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        """Open the file. Opening is retried, but reads from the stream are not."""
        return self._with_retries("open", lambda store: store.open(self.path))

    def read_bytes(self) -> bytes:
        def read(store: Store) -> bytes:
            with store.open(self.path) as file:
                return file.read()

        return self._with_retries("read", read)

    def download(self, target: Path) -> None:
        def copy(store: Store) -> None:
            with store.open(self.path) as remote, target.open("wb") as local:
                shutil.copyfileobj(remote, local, CHUNK_BYTES)

        target.parent.mkdir(parents=True, exist_ok=True)
        self._with_retries("download", copy)

    def upload(self, source: Path) -> None:
        """Upload a local file to this path. Callers never give one path two different contents."""

        def copy(store: Store) -> None:
            with source.open("rb") as local, store.create(self.path) as remote:
                shutil.copyfileobj(local, remote, CHUNK_BYTES)

        self._with_retries("write", copy)

    def remove_folder(self) -> None:
        self._with_retries("remove", lambda store: store.remove(self.path))

    def remove_file(self) -> None:
        self._with_retries("remove", lambda store: store.remove_file(self.path))

    def _entry(self) -> Entry | None:
        try:
            return self._with_retries("look for", lambda store: store.entry(self.path))
        except FileNotFoundError:
            return None

    def _entries(self, recursive: bool) -> list[Entry]:
        try:
            return self._with_retries("list", lambda store: store.entries(self.path, recursive))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _with_retries(self, verb: str, work: Callable[[Store], T]) -> T:
        retrying = Retrying(
            retry=retry_if_exception(_is_transient),
            stop=lambda state: state.idle_for >= PATIENCE_SECONDS,
            wait=wait_exponential(0.5, max=10),
            before_sleep=lambda _: log.warning("Could not %s %s. Trying again.", verb, self),
            reraise=True,
        )
        try:
            return retrying(lambda: work(store(self.scheme, self.authority)))
        except Exception as error:
            if not _is_transient(error):
                raise
            raise FreshrankError(
                f"Could not {verb} {self}: {error_summary(error)}. Check the server, {_SETTINGS[self.scheme]}."
            ) from None


def _is_transient(error: BaseException) -> bool:
    """Say whether a retry may help. It cannot if the path does not exist, or if the local disk is full."""
    lasting = isinstance(error, FileNotFoundError | NotADirectoryError) or getattr(error, "errno", 0) == errno.ENOSPC
    return isinstance(error, Exception) and not lasting


Location = Path | Remote


def is_url(text: str) -> bool:
    return "://" in text


def locate(text: str) -> Location:
    return Remote.parse(text) if is_url(text) else Path(text)


def children_of(folder: Location) -> dict[str, Entry]:
    """List a folder by name. What is not a folder has no children."""
    if isinstance(folder, Remote):
        return folder.children()
    try:
        with os.scandir(folder) as children:
            return {child.name: entry for child in children if (entry := _local_entry(child.path))}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except PermissionError:
        if folder.name == "lost+found" or folder.name.startswith("."):
            return {}
        raise InputError(f"Cannot list {folder}: permission is denied. Grant it, or leave that folder out.") from None


def files_under(root: Location) -> Iterator[tuple[Location, Entry]]:
    """Yield this file, or every file below this folder. A link is followed if it leads out of the folder."""
    if isinstance(root, Remote):
        yield from root.files().items()
        return
    left, real = [(root, _local_entry(str(root)))], root.resolve()
    while left:
        place, entry = left.pop()
        if entry and not entry.is_folder:
            yield place, entry
        elif place == root or not (place.is_symlink() and _overlap(place.resolve(), real)):
            left += [(place / name, child) for name, child in children_of(place).items()]


def _overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def _local_entry(path: str) -> Entry | None:
    with suppress(FileNotFoundError, NotADirectoryError):  # A writer's temporary file may be gone already.
        status = os.stat(path)  # noqa: PTH116
        return Entry(path, status.st_size, status.st_mtime_ns, stat.S_ISDIR(status.st_mode))
    return None


def upload_folder(folder: Path, place: Remote) -> dict[str, int]:
    """Upload every file below `folder`, and return the size of each by its relative name."""
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
        list(pool.map(lambda name: (place / name).upload(folder / name), sizes))
    return sizes


def download_files(place: Remote, sizes: Mapping[str, int], target: Path) -> None:
    """Download the named files into `target`, and check that each has its size."""

    def download(name: str) -> None:
        remote, local = place / name, target / name
        with suppress(FileNotFoundError):
            remote.download(local)
        if not local.exists() or local.stat().st_size != sizes[name]:
            raise DamagedError(f"{remote} is missing, or is not the size that was written. Restore it from a backup.")

    with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
        list(pool.map(download, sizes))


@contextmanager
def filling(place: Location) -> Iterator[Path]:
    """Yield a local folder whose files end up in `place`."""
    if isinstance(place, Path):
        yield place
        return
    with scratch() as folder:
        yield folder
        upload_folder(folder, place)
