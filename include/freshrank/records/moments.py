"""Statistics of the numeric features, on the signed-log scale on which the model sees them."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from freshrank.storage import Value


class Moments(Value):
    """Sums over finite values, one for each numeric feature. They merge by addition."""

    count: list[float]
    total: list[float]
    squares: list[float]

    @classmethod
    def of(cls, numbers: NDArray[np.float32]) -> "Moments":
        """From raw values of shape [features, rows]."""
        finite = np.isfinite(numbers)
        values = np.where(finite, numbers, 0)
        logs = (np.sign(values) * np.log1p(np.abs(values))).astype(np.float64)
        return cls(count=finite.sum(1).tolist(), total=logs.sum(1).tolist(), squares=(logs**2).sum(1).tolist())

    @classmethod
    def merge(cls, parts: Iterable["Moments"]) -> "Moments":
        count, total, squares = np.sum([[part.count, part.total, part.squares] for part in parts], axis=0).tolist()
        return cls(count=count, total=total, squares=squares)

    def mean_and_deviation(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """A feature that never varies gets a deviation of 1."""
        count = np.maximum(self.count, 1)
        mean = np.array(self.total) / count
        deviation = np.sqrt(np.maximum(np.array(self.squares) / count - mean**2, 0))
        return mean.astype(np.float32), np.where(deviation > 1e-6 * np.abs(mean), deviation, 1).astype(np.float32)
