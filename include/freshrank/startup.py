"""Sets up a process: how it starts, where its output goes, and when it ends."""

import atexit
import ctypes
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

PARENT = "_FRESHRANK_PARENT"
# A release that is stopped waits up to a minute for the servers to go back.
RESTORING_SECONDS = 90
# With these variables, glibc keeps freed memory and asks for huge pages. Page faults would take a tenth of the time.
ALLOCATOR = {
    "MALLOC_MMAP_THRESHOLD_": str(1 << 28),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 29),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


def start_lean() -> None:
    """Make this process start and exit faster. Call it before importing a framework."""
    # Imports make millions of objects that never die, and the collector would go through them again and again.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Spark puts a zip of PySpark first, which is compiled anew each time, even if it lies inside the installed copy.
    # It also adds a jar that holds no Python, whose long index each task would read again.
    for entry in list(sys.path):
        if Path(entry).parts[-4:-1] == ("pyspark", "python", "lib") or Path(entry).match("pyspark/jars/*.jar"):
            sys.path.remove(entry)
            sys.path_importer_cache.pop(entry, None)


def keep_freed_memory() -> None:
    """Give this process's allocator the thresholds of ALLOCATOR, if it is glibc's."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for parameter, name in ((-1, "MALLOC_TRIM_THRESHOLD_"), (-3, "MALLOC_MMAP_THRESHOLD_")):
            mallopt(parameter, int(ALLOCATOR[name]))


def hide_gpus() -> None:
    """Keep this process and its children off the GPUs, which belong to whoever holds a slot of the pool."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def unwind_when_stopped() -> None:
    """Take a request to stop as Ctrl-C, so that what was begun is undone. Later requests must not cut that short."""
    requests = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN]

    def unwind(number: int, frame: object) -> None:
        for each in requests:
            signal.signal(each, lambda *_: None)
        raise KeyboardInterrupt

    for each in requests:
        signal.signal(each, unwind)


def exit_with_parent(grace_seconds: float = 0) -> None:
    """Exit when the parent process dies. An orphan would keep its GPU, and race the attempt that replaces it.

    With a grace period, the process is first asked to stop.
    """
    # A parent that names itself is missed even if it died while this process was starting.
    parent = int(os.environ.pop(PARENT, 0)) or os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        if grace_seconds:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(grace_seconds)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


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
