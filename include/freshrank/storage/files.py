"""Atomic writes, by which a reader sees a file or folder either complete or not at all, and scratch folders."""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

PREFIX = "freshrank-scratch-"


def attempt_path(target: Path) -> Path:
    """Return a hidden, unused path beside `target`. Housekeeping removes such paths if a killed process leaves them."""
    target.parent.mkdir(parents=True, exist_ok=True)
    return target.with_name(f".attempt-{uuid.uuid4().hex[:12]}-{target.name}")


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def staged_file(target: Path) -> Iterator[Path]:
    """Yield a path to write, which then replaces `target` in one step."""
    attempt = attempt_path(target)
    try:
        yield attempt
        _flush(attempt)
        attempt.replace(target)
    finally:
        attempt.unlink(missing_ok=True)


def flush_folder(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            _flush(path)


def publish_folder(attempt: Path, target: Path) -> None:
    """Rename `attempt` to `target`, unless another attempt has been published there first."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        attempt.rename(target)
    except OSError:
        if not target.is_dir():
            raise


@contextmanager
def attempt_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder beside `target`, and remove it afterwards unless it has been renamed."""
    attempt = attempt_path(target)
    attempt.mkdir()
    try:
        yield attempt
    finally:
        shutil.rmtree(attempt, ignore_errors=True)


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yield a folder to fill, which is then published as `target`."""
    with attempt_folder(target) as attempt:
        yield attempt
        flush_folder(attempt)
        publish_folder(attempt, target)


@contextmanager
def scratch() -> Iterator[Path]:
    """Yield a folder under TMPDIR. First remove those that killed processes have left, since they can be large."""
    for other in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError):  # It is in use, or has just gone.
            stat = other.lstat()
            if stat.st_uid == os.getuid() and stat.st_mtime < time.time() - 60:
                with FileLock(other / "lock", blocking=False):
                    shutil.rmtree(other)
    with tempfile.TemporaryDirectory(prefix=PREFIX) as name, FileLock(Path(name, "lock"), thread_local=False):
        Path(name, "files").mkdir()
        yield Path(name, "files")
