"""Records, checkpoints and exports on HDFS or S3.

S3 has no rename, so nothing is renamed there. Each attempt fills a place of its own, and is published in the storage
folder like anything else: as a folder that, in place of the files, says where they are.
"""

import shutil
import uuid
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from freshrank.errors import PermanentError
from freshrank.remote import Location, Remote
from freshrank.scratch import scratch
from freshrank.storage import Document, digest, staged_folder
from freshrank.workspace import Workspace

POINTER = "location.json"
TRANSFERS_AT_ONCE = 4


class Pointer(Document):
    url: str
    sizes: dict[str, int] = {}  # of each file, unless a manifest has them


class Claim(Document):
    """Stored before a place is filled, so that it can be cleared away. No other place is ever removed."""

    url: str
    target: str  # the folder that is to point at it, within the workspace


def files_of(folder: Path) -> Location:
    """Where a published folder's files are."""
    pointer = Pointer.read_if_present(folder / POINTER)
    return Remote.parse(pointer.url) if pointer else folder


def claim(workspace: Workspace, target: Path) -> Remote | None:
    """A new place for the files of `target`. None if they belong in the folder itself."""
    if workspace.bulk is None:
        return None
    within = target.relative_to(workspace.root).as_posix()
    place = workspace.bulk / f"{within}-{uuid.uuid4().hex[:12]}"
    Claim(url=str(place), target=within).write(_claim_file(workspace, place))
    return place


@contextmanager
def filling(place: Location) -> Iterator[Path]:
    """What is written to the yielded folder ends up in `place`."""
    if isinstance(place, Path):
        yield place
        return
    with scratch() as folder:
        yield folder
        _upload(folder, place)


@contextmanager
def staged(workspace: Workspace, target: Path, at_hand: Collection[str] = ()) -> Iterator[Path]:
    """Yield a folder to fill, which is then published as `target`."""
    with scratch() if workspace.bulk else staged_folder(target) as folder:
        yield folder
        if workspace.bulk:
            publish_copy(workspace, folder, target, at_hand)


def publish_copy(workspace: Workspace, source: Path, target: Path, at_hand: Collection[str] = ()) -> None:
    """The entries named in `at_hand` are in `target` itself, wherever the rest go."""
    place = claim(workspace, target)
    sizes = _upload(source, place) if place else {}
    with staged_folder(target) as attempt:
        for entry in source.iterdir():
            if place is None or entry.name in at_hand:
                (shutil.copytree if entry.is_dir() else shutil.copyfile)(entry, attempt / entry.name)
        if place:
            Pointer(url=str(place), sizes=sizes).write(attempt / POINTER)


def copy_out(folder: Path, target: Path) -> None:
    if not (pointer := Pointer.read_if_present(folder / POINTER)):
        shutil.copytree(folder, target, dirs_exist_ok=True)
        return

    def download(name: str) -> None:
        theirs, ours = Remote.parse(pointer.url) / name, target / name
        with suppress(FileNotFoundError):
            theirs.download(ours)
        if not ours.exists() or ours.stat().st_size != pointer.sizes[name]:
            raise PermanentError(f"{theirs} is missing, or is not the size that was written. Restore it.")

    with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
        list(pool.map(download, pointer.sizes))


@contextmanager
def on_disk(folder: Path) -> Iterator[Path]:
    """A published folder's files, to read."""
    if not (folder / POINTER).exists():
        yield folder
        return
    with scratch() as copy:
        copy_out(folder, copy)
        yield copy


def discard(workspace: Workspace, folder: Path) -> None:
    place = files_of(folder)
    shutil.rmtree(folder.rename(folder.with_name(f".attempt-{uuid.uuid4().hex[:12]}")))
    if isinstance(place, Remote):
        _remove(workspace, place)


def sweep(workspace: Workspace, oldest: float) -> list[Remote]:
    """Removes the places that were claimed before `oldest`, and that no published folder points at."""
    unused = []
    for path in workspace.claims.glob("[!.]*.json"):
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < oldest and (found := Claim.read_if_present(path)):
                place = Remote.parse(found.url)
                if files_of(workspace.root / found.target) != place:
                    unused.append(place)
    for place in unused:
        _remove(workspace, place)
    return unused


def _remove(workspace: Workspace, place: Remote) -> None:
    place.remove_folder()
    _claim_file(workspace, place).unlink(missing_ok=True)


def _claim_file(workspace: Workspace, place: Remote) -> Path:
    return workspace.claims / f"{digest(place)}.json"


def _upload(folder: Path, place: Remote) -> dict[str, int]:
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
    with ThreadPoolExecutor(TRANSFERS_AT_ONCE) as pool:
        list(pool.map(lambda name: (place / name).upload(folder / name), sizes))
    return sizes
