"""The clients for HDFS and object stores. They are used directly, since fsspec takes an outage for absence."""

import os
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, BinaryIO, NamedTuple, Protocol, cast
from urllib.parse import urlsplit


class Entry(NamedTuple):
    path: str
    size: int
    modified_ns: int
    is_folder: bool


class Store(Protocol):
    """Paths begin with a slash. Each method raises FileNotFoundError for what is not there."""

    def entry(self, path: str) -> Entry: ...

    def entries(self, folder: str, recursive: bool) -> list[Entry]: ...

    def open(self, path: str) -> BinaryIO: ...

    def create(self, path: str) -> AbstractContextManager[BinaryIO]:
        """Open a file for writing. Others see it only once it is complete."""

    def remove(self, folder: str) -> None: ...

    def remove_file(self, path: str) -> None: ...


def store(scheme: str, authority: str) -> Store:
    return _connected(scheme, authority, os.getpid())  # A client's threads do not survive a fork.


@cache
def _connected(scheme: str, authority: str, process: int) -> Store:
    return Hdfs(authority) if scheme == "hdfs" else Bucket(scheme, authority)


class Hdfs:
    def __init__(self, namenode: str) -> None:
        from hdfs_native import Client

        # Its own pauses would add three minutes to each of our tries.
        quick = {"dfs.client.failover.sleep.base.millis": "50", "dfs.client.failover.sleep.max.millis": "200"}
        self._client = Client(f"hdfs://{namenode}" if namenode else None, quick)

    def entry(self, path: str) -> Entry:
        return self._entry(self._client.get_file_info(path))

    def entries(self, folder: str, recursive: bool) -> list[Entry]:
        return [self._entry(status) for status in self._client.list_status(folder, recursive)]

    def open(self, path: str) -> BinaryIO:
        return cast(BinaryIO, self._client.read(path))

    @contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        aside = _attempt_name(path)
        with self._client.create(aside) as file:
            yield cast(BinaryIO, file)
        try:
            self._client.rename(aside, path)
        except FileExistsError:  # A task's twin has written the same bytes, which someone may be reading.
            self._client.delete(aside)

    def remove(self, folder: str) -> None:
        self._client.delete(folder, recursive=True)

    def remove_file(self, path: str) -> None:
        self._client.delete(path)

    @staticmethod
    def _entry(status: Any) -> Entry:
        return Entry(status.path, status.length, status.modification_time * 1_000_000, status.isdir)


class Bucket:
    """A bucket on S3 or Google Cloud Storage, or a container on Azure."""

    def __init__(self, scheme: str, authority: str) -> None:
        from pyarrow import fs

        self._fs, (self._bucket, _, host) = fs, authority.partition("@")
        if scheme == "s3":
            endpoint = s3_endpoint()
            self._client = fs.S3FileSystem(region=region_of(authority, endpoint), endpoint_override=endpoint)
        elif scheme == "gs":
            emulator = urlsplit(os.environ.get("STORAGE_EMULATOR_HOST", ""))
            options = {"anonymous": True, "scheme": emulator.scheme, "endpoint_override": emulator.netloc}
            # Left alone, it would try for a quarter of an hour.
            self._client = fs.GcsFileSystem(
                retry_time_limit=timedelta(seconds=10), **options if emulator.netloc else {}
            )
        else:
            account, _, domain = host.partition(".")
            endpoint, names = os.environ.get("AZURE_STORAGE_ENDPOINT"), ("blob", "dfs")
            urls = {name: urlsplit(endpoint or f"https://.{name}.{domain.partition('.')[2]}") for name in names}
            self._client = fs.AzureFileSystem(
                account,
                account_key=os.environ.get("AZURE_STORAGE_ACCOUNT_KEY"),
                **{f"{name}_storage_authority": url.netloc for name, url in urls.items()},
                **{f"{name}_storage_scheme": url.scheme for name, url in urls.items()},
            )

    def entry(self, path: str) -> Entry:
        info = self._client.get_file_info(self._key(path))
        if info.type == self._fs.FileType.NotFound:
            raise FileNotFoundError(path)
        return self._entry(info)

    def entries(self, folder: str, recursive: bool) -> list[Entry]:
        if self._client.type_name != "s3" and not self.entry(folder).is_folder:
            raise NotADirectoryError(folder)
        if self._client.type_name == "gcs" and not recursive:
            # Arrow leaves out the folders that have no object of their own, which on GCS is most of them.
            start = folder.rstrip("/") + "/"
            below = ((entry, *entry.path.removeprefix(start).partition("/")) for entry in self.entries(folder, True))
            return list(
                {name: Entry(start + name, 0, 0, True) if rest else entry for entry, name, _, rest in below}.values()
            )
        selector = self._fs.FileSelector(self._key(folder), recursive=recursive)
        return [self._entry(info) for info in self._client.get_file_info(selector)]

    def open(self, path: str) -> BinaryIO:
        return cast(BinaryIO, self._client.open_input_file(self._key(path)))

    @contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        # Arrow cannot abort an upload, and completes a stream even when it is dropped. So the bytes go under a hidden
        # name, and the store gives them the real one only once they are all there.
        attempt = self._key(_attempt_name(path))
        try:
            with self._client.open_output_stream(attempt, compression=None) as file:
                yield cast(BinaryIO, file)
            self._client.copy_file(attempt, self._key(path))
        finally:
            with suppress(OSError):
                self._client.delete_file(attempt)

    def remove(self, folder: str) -> None:
        with suppress(FileNotFoundError):
            self._client.delete_dir(self._key(folder))

    def remove_file(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._client.delete_file(self._key(path))

    def _key(self, path: str) -> str:
        return (self._bucket + path).rstrip("/")

    def _entry(self, info: Any) -> Entry:
        return Entry(info.path.removeprefix(self._bucket), info.size or 0, info.mtime_ns or 0, not info.is_file)


def _attempt_name(path: str) -> str:
    folder, _, name = path.rpartition("/")
    return f"{folder}/.attempt-{uuid.uuid4().hex[:12]}-{name}"


def s3_endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or None


def region_of(bucket: str, endpoint: str | None) -> str:
    """Ask AWS where the bucket is, because logs and blobs may be in different regions."""
    from pyarrow import fs

    configured = os.environ.get("AWS_REGION")
    if endpoint:
        return configured or "us-east-1"
    try:
        return str(fs.resolve_s3_region(bucket))
    except OSError:
        if configured:  # A private network may reach only its own region.
            return configured
        raise
