"""A file that holds back a little disk space, so that housekeeping can write to SQLite when the disk is full."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from freshrank.storage.files import staged_file

RESERVE_BYTES = 2 << 20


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
