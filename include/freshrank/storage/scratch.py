"""Folders under TMPDIR for what a process needs only while it runs."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

PREFIX = "freshrank-scratch-"


@contextmanager
def scratch() -> Iterator[Path]:
    """Yield a temporary folder. First remove those that killed processes have left, since they can be large."""
    for other in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError):  # It is in use, or has just gone.
            stat = other.lstat()
            if stat.st_uid == os.getuid() and stat.st_mtime < time.time() - 60:
                with FileLock(other / "lock", blocking=False):
                    shutil.rmtree(other)
    with tempfile.TemporaryDirectory(prefix=PREFIX) as name, FileLock(Path(name, "lock"), thread_local=False):
        Path(name, "files").mkdir()
        yield Path(name, "files")
