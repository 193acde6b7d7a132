"""A small run is a dozen processes, which spend most of their time importing libraries and shutting down."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def start_lean() -> None:
    """For the first line of a process of ours."""
    # Imports make millions of objects that never die, and the collector would go through them again and again.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Spark puts a zip of PySpark first, which is compiled anew each time, even if it lies inside the installed copy.
    sys.path[:] = [entry for entry in sys.path if Path(entry).parts[-4:-1] != ("pyspark", "python", "lib")]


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
