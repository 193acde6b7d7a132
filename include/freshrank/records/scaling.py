"""Computes the moments of numeric features, and from those the scale at which the model takes them."""

import numpy as np
from numpy.typing import NDArray

from freshrank.records.moments import Moments


def moments_of(numbers: NDArray[np.float32]) -> Moments:
    """Compute the moments of raw values of shape [features, rows], in blocks that fit the processor's cache."""
    return Moments.merge(_of_block(numbers[:, start : start + 4096]) for start in range(0, numbers.shape[1] or 1, 4096))


def _of_block(numbers: NDArray[np.float32]) -> Moments:
    finite = np.isfinite(numbers)
    values = (numbers.view(np.int32) * finite).view(np.float32)  # This is far quicker than `np.where`.
    logs = np.copysign(np.log1p(np.abs(values)), values).astype(np.float64)
    squares = np.einsum("fr,fr->f", logs, logs)
    return Moments(count=np.count_nonzero(finite, 1).tolist(), total=logs.sum(1).tolist(), squares=squares.tolist())


def mean_and_deviation(moments: Moments) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return each feature's mean and standard deviation. A feature that never varies gets a deviation of 1."""
    count = np.maximum(moments.count, 1)
    mean = np.array(moments.total) / count
    deviation = np.sqrt(np.maximum(np.array(moments.squares) / count - mean**2, 0))
    return mean.astype(np.float32), np.where(deviation > 1e-6 * np.abs(mean), deviation, 1).astype(np.float32)
