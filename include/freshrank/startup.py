"""A small run is a dozen processes, which spend most of their time importing libraries and shutting down."""

import atexit
import gc
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARENT = "_FRESHRANK_PARENT"


def start_lean() -> None:
    """For the first line of a process of ours."""
    # Imports make millions of objects that never die, and the collector would go through them again and again.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Spark puts a zip of PySpark first, which is compiled anew each time, even if it lies inside the installed copy.
    sys.path[:] = [entry for entry in sys.path if Path(entry).parts[-4:-1] != ("pyspark", "python", "lib")]


def exit_with_parent() -> None:
    """An orphan would keep its GPU, and race the attempt that takes its place."""
    # A parent that names itself is missed even if it died while this process was starting.
    parent = int(os.environ.pop(PARENT, 0)) or os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def hiding(*packages: str) -> Iterator[None]:
    """A library imported in this block finds these missing, and does without. Later imports find them."""
    hidden = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
