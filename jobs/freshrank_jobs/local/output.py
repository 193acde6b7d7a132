"""Keeps the frameworks' output off the terminal."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


@contextmanager
def output_to(path: Path) -> Iterator[TextIO]:
    """Send standard output and error to a file, and yield a stream that still reaches the terminal.

    The descriptors themselves are redirected, because native code writes to them and a JVM inherits them.
    """
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with path.open("ab") as log:
            for descriptor in saved:
                os.dup2(log.fileno(), descriptor)
        with os.fdopen(saved[2], "w", closefd=False) as terminal:
            yield terminal
    finally:
        sys.stdout.flush()
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)
