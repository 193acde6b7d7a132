"""Statistics of the numeric features, on the signed-log scale on which the model sees them."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from freshrank.storage.documents import Value


class Moments(Value):
    """Sums over finite values, one for each numeric feature. They merge by addition."""

    count: list[float]
    total: list[float]
    squares: list[float]

    @classmethod
    def of(cls, numbers: NDArray[np.float32]) -> "Moments":
        """Compute the moments of raw values of shape [features, rows]."""
        finite = np.isfinite(numbers)
        values = np.where(finite, numbers, 0)
        # `log1p` takes several times as long, and is needed only where adding 1 would round a value away.
        sizes = np.abs(values)
        logs = np.copysign(np.where(sizes < 1e-3, sizes, np.log(sizes + 1)), values).astype(np.float64)
        squares = np.einsum("fr,fr->f", logs, logs)
        return cls(count=np.count_nonzero(finite, 1).tolist(), total=logs.sum(1).tolist(), squares=squares.tolist())

    @classmethod
    def merge(cls, parts: Iterable["Moments"]) -> "Moments":
        count, total, squares = np.sum([[part.count, part.total, part.squares] for part in parts], axis=0).tolist()
        return cls(count=count, total=total, squares=squares)

    def mean_and_deviation(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return each feature's mean and standard deviation. A feature that never varies gets a deviation of 1."""
        count = np.maximum(self.count, 1)
        mean = np.array(self.total) / count
        deviation = np.sqrt(np.maximum(np.array(self.squares) / count - mean**2, 0))
        return mean.astype(np.float32), np.where(deviation > 1e-6 * np.abs(mean), deviation, 1).astype(np.float32)
