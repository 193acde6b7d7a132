"""Measures memory and GPU use from a thread of its own, while a stage works."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

SECONDS_BETWEEN_READINGS = 0.5


@contextmanager
def readings(gauge: Callable[[], float]) -> Iterator[list[float]]:
    """Yield a list of the gauge's readings, which grows while the block runs and has at least two at the end."""
    taken, done = [gauge()], threading.Event()

    def watch() -> None:
        while not done.wait(SECONDS_BETWEEN_READINGS):
            taken.append(gauge())

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield taken
    finally:
        done.set()
        thread.join()
        taken.append(gauge())


def resident_bytes() -> float:
    """Sum the memory of this process and its descendants, or under `spark-submit` of the parent JVM's."""
    root = psutil.Process()
    if (parent := root.parent()) and "PYSPARK_GATEWAY_PORT" in os.environ:
        root = parent
    total = 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def gpu_busy_share() -> float:
    """Return the utilisation of the first visible GPU, or NaN if the driver does not report it."""
    import pynvml

    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    try:
        pynvml.nvmlInit()
        try:
            by_index = first.isdecimal()
            gpu = pynvml.nvmlDeviceGetHandleByIndex(int(first)) if by_index else pynvml.nvmlDeviceGetHandleByUUID(first)
            return float(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return math.nan
