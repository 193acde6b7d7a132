"""Copies folders between the local disk and HDFS or S3, a few files at a time."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from freshrank.errors import DamagedError
from freshrank.storage.location import Location, Remote
from freshrank.storage.scratch import scratch

TRANSFERS_AT_ONCE = 4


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
