"""Paths on HDFS or in an object store. A failing operation is retried for a while, then raises a retryable error."""

import errno
import logging
import posixpath
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal, Self, TypeVar

from tenacity import Retrying, retry_if_exception, wait_exponential

from freshrank.errors import FreshrankError, error_summary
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

    def matches(self) -> list[Self]:
        """List the files and folders that match this path as a glob."""
        found = [replace(self, path="/")]
        for part in PurePosixPath(self.path).parts[1:]:
            if re.search(r"[*?\[]", part):
                children = (replace(self, path=entry.path) for folder in found for entry in folder._entries(False))
                found = [child for child in children if fnmatchcase(child.name, part) and child not in found]
            else:
                found = [folder / part for folder in found]
        return found if re.search(r"[*?\[]", self.name) else [each for each in found if each.exists()]

    def files(self) -> dict[Self, Entry]:
        """List this file, or every file below this folder."""
        own = self._entry()
        entries = [] if own is None else self._entries(True) if own.is_folder else [own]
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
            with store.open(self.path) as theirs, target.open("wb") as ours:
                shutil.copyfileobj(theirs, ours, CHUNK_BYTES)

        target.parent.mkdir(parents=True, exist_ok=True)
        self._with_retries("download", copy)

    def upload(self, source: Path) -> None:
        """Upload a local file to this path. Callers never give one path two different contents."""

        def copy(store: Store) -> None:
            with source.open("rb") as ours, store.create(self.path) as theirs:
                shutil.copyfileobj(ours, theirs, CHUNK_BYTES)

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
