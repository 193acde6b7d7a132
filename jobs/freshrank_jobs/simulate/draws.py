"""Random draws that the simulated workloads share."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from freshrank.periods import Period

CHUNK_ROWS = 250_000


def zipf(rng: np.random.Generator, values: int, count: int, exponent: float) -> NDArray[np.int64]:
    """Draw ranks from 0, each with a probability in proportion to 1 / (rank + 1) ** exponent."""
    cumulative = np.cumsum(np.arange(1, values + 1) ** -exponent)
    return np.asarray(np.searchsorted(cumulative, rng.random(count) * cumulative[-1]), np.int64)


def sigmoid(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(1 / (1 + np.exp(-logits)))


def chunk_times(rng: np.random.Generator, day: Period, rows: int) -> Iterator[tuple[NDArray[np.float64], pa.Array]]:
    """Yield a day's times in order, a chunk at a time, both as seconds since midnight and as timestamps."""
    for start in range(0, rows, CHUNK_ROWS):
        count = min(CHUNK_ROWS, rows - start)
        seconds = (start + np.sort(rng.random(count)) * count) / rows * 86_400
        stamps = np.datetime64(day, "ms") + (seconds * 1000).astype("timedelta64[ms]")
        yield seconds, pa.array(stamps, pa.timestamp("ms", "UTC"))
